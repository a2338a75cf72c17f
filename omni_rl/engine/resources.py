"""Refusing a run that cannot fit on this machine, before anything large is fetched."""

from __future__ import annotations

from typing import TYPE_CHECKING

import psutil

from omni_rl.core.errors import UserError
from omni_rl.engine.options import TrainOptions

if TYPE_CHECKING:
    from omni_rl.models.base import Model

# Trained parameters of the named models, so that they can be judged without asking the Hub.
_KNOWN_PARAMETERS = {
    "Qwen/Qwen2.5-3B-Instruct": 3.1e9,
    "Qwen/Qwen2.5-Omni-3B": 4.7e9,
    "Qwen/Qwen2.5-Omni-7B": 8.9e9,
    "Qwen/Qwen3-Omni-30B-A3B-Instruct": 31.7e9,
}
_INSTEAD = (
    "To run here instead:\n"
    "  omni-rl demo                          a tiny model learns on a CPU\n"
    "  omni-rl model=tiny_omni_moe data=...  the same job on a tiny model (or model=tiny_omni)\n"
    "  omni-rl recipe=lora_1gpu data=...     LoRA on the 3B model, on one GPU"
)


def check_resources(options: TrainOptions) -> None:
    """What can be judged from the options alone."""
    if parameters := _KNOWN_PARAMETERS.get(options.model.path or ""):
        _require_memory(options, parameters, parameters)


def check_memory(options: TrainOptions, model: Model) -> None:
    """The same from the model's config."""
    module = model.empty_module()
    parts = model.parts(module)
    frozen = [part for name in options.model.freeze for part in parts.get(name, ())]
    total = sum(parameter.numel() for parameter in module.parameters())
    trained = total - sum(p.numel() for part in frozen for p in part.parameters())
    _require_memory(options, total, trained)


def _require_memory(options: TrainOptions, parameters: float, trained: float) -> None:
    import torch

    on_gpu = options.model.device != "cpu" and torch.cuda.is_available()
    dtype = options.model.dtype
    width = 2 if dtype == "bfloat16" or (dtype == "auto" and on_gpu) else 4
    needed = parameters * width
    if not options.learner.lora.rank:
        # Gradients and Adam's two moments, and in bf16 the fp32 weights.
        needed += trained * (16 if width == 2 else 12)
        if "reference" in options.algo.needs or options.algo.kl_in_loss.coef:
            needed += parameters * width
    if on_gpu:
        available = torch.cuda.get_device_properties(0).total_memory
        here = f"this machine's GPU has {available / 1e9:.0f} GB"
    else:
        available = psutil.virtual_memory().total
        here = f"this machine has no GPU in use, and {available / 1e9:.0f} GB of memory"
    if needed > available:
        raise UserError(
            f"Training {options.model.path} ({parameters / 1e9:.1f} B parameters) needs about "
            f"{needed / 1e9:.0f} GB of GPU memory before activations, which is "
            f"{-(-needed // 80e9):.0f} or more 80 GB GPUs; {here}.\n{_INSTEAD}"
        )
