"""Loaded by ms-swift in its own environment: the same reward as ours, and a clock.

The clock's file gets the first prompt's length, then the time of each step.
"""

import os
import time
import zlib

import torch
from swift.rewards import ORM, orms


def note(value):
    with open(os.environ["STEP_CLOCK"], "a") as clock:  # noqa: PTH123
        print(value, file=clock)


def note_prompt_length(module, inputs):
    if isinstance(module, torch.nn.Embedding):
        note(inputs[0].shape[-1])
        first_embedding.remove()


class VariedReward(ORM):
    def __call__(self, completions, **others):
        # It is called once a step, so from one call to the next is one whole step.
        note(time.perf_counter())
        return [zlib.crc32(completion.encode()) % 100 / 100 for completion in completions]


orms["varied"] = VariedReward
first_embedding = torch.nn.modules.module.register_module_forward_pre_hook(note_prompt_length)
