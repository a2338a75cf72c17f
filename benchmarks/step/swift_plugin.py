"""Loaded by ms-swift in its own environment: the same reward as ours, and a clock."""

import json
import os
import time
import zlib

from swift.rewards import ORM, orms


class VariedReward(ORM):
    def __call__(self, completions, **others):
        # It is called once a step, so from one call to the next is one whole step.
        with open(os.environ["STEP_CLOCK"], "a") as clock:  # noqa: PTH123
            print(json.dumps(time.perf_counter()), file=clock)
        return [zlib.crc32(completion.encode()) % 100 / 100 for completion in completions]


orms["varied"] = VariedReward
