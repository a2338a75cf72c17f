"""A fixed example whose log-probabilities tell whether an export is the model that was trained."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from omni_rl.core.types import SAMPLE_RATE, Example, Floats, Media, Message, Prompt, Waveform
from omni_rl.models.base import Model
from omni_rl.models.forward.network import repeated_layers, skeleton
from omni_rl.models.forward.packing import pack
from omni_rl.models.weights.weight_names import read_unsharded

# Checkpoints store the probe's log-probabilities, so it must stay as it is.
_SECONDS = 0.5
_QUESTION = "What do you hear?"
_REPLY = "I hear a short tone that starts low and then goes up, and there is no one speaking."


def probe_example(model: Model) -> Example:
    """It is made of no row, so that a checkpoint needs no data set and holds no recording."""
    seconds = np.arange(int(_SECONDS * SAMPLE_RATE)) / SAMPLE_RATE
    sweep = 0.3 * np.sin(2 * np.pi * (200 + 1500 * seconds) * seconds)
    clip = Media(Waveform(sweep.astype(np.float32), SAMPLE_RATE))
    parts = (clip, _QUESTION) if "audio" in model.placeholders else (_QUESTION,)
    prompt = model.render([model.as_exported(Message("user", parts))], {"language": "en"})
    ids = model.chat.reply_ids(_REPLY)[: model.context_length - len(prompt)]
    return Example("probe", prompt, Prompt(ids), (True,) * len(ids))


@torch.no_grad()
def exported_logprobs(base: Model, folder: Path) -> Floats:
    """The probe's, by the files in `folder` alone, at the precision that their config names.

    It runs on the CPU, and holds one layer at a time.
    """
    here = {"path": str(folder), "device": "cpu", "dtype": "float32"}
    model = type(base)(base.options.model_copy(update=here), folder)
    stored = model.config.dtype or model.files.main_dtype(model.name_prefix)
    network = skeleton(model, torch.float32)
    names = {parameter: name for name, parameter in network.module.named_parameters()}

    def fill(parameters: list[nn.Parameter], *_: Any) -> None:
        for each in parameters:
            each.data = read_unsharded(model, names[each], each, model.files).to(stored).float()

    def empty(parameters: list[nn.Parameter], *_: Any) -> None:
        for each in parameters:
            each.data = torch.zeros(()).expand(each.shape)

    others = set(names)
    for layer in repeated_layers(network):
        others -= set(own := list(layer.parameters()))
        layer.register_forward_pre_hook(partial(fill, own))
        layer.register_forward_hook(partial(empty, own))
    fill(list(others))
    for name, buffer in network.module.state_dict(keep_vars=True).items():
        if not isinstance(buffer, nn.Parameter):
            buffer.copy_(read_unsharded(model, name, buffer, model.files))
    return network(pack(model, [probe_example(model)], network.device)).logprobs.numpy()
