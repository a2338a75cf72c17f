"""Folding adapters into the weights that they adapt, without rounding them away."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from omni_rl.core.options import LoraOptions

_PERIOD = 1 << 16
_STRIDE = 40503  # the period over the golden ratio, which spreads any run of thresholds evenly


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def adapted_name(name: str) -> str:
    """The name of the weight that a LoRA tensor adapts. Other names are returned unchanged."""
    return name.replace(".lora_A.", ".").replace(".lora_B.", ".")


def with_adapter(
    name: str, weight: Tensor, adapters: Mapping[str, Tensor], lora: LoraOptions
) -> Tensor:
    """`weight` plus its adapter, in fp32; or `weight` itself if it has none."""
    down, up = (f"{name.removesuffix('.weight')}.lora_{half}.weight" for half in "AB")
    if down not in adapters:
        return weight
    change = adapters[up].float() @ adapters[down].float() * (lora.alpha / lora.rank)
    return weight.float() + change.to(weight.device)


def merged(name: str, weight: Tensor, adapters: Mapping[str, Tensor], lora: LoraOptions) -> Tensor:
    """`with_adapter`, in the dtype of `weight`."""
    return dithered(name, with_adapter(name, weight, adapters, lora), weight.dtype)


def dithered(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Stochastic rounding: each value goes up or down, so that the errors cancel.

    A base model's weights lie on its dtype's grid, so rounding to the nearest would undo every
    change of less than half a step. The thresholds follow from `name` and each value's place, so
    all ranks, devices and steps agree on them.
    """
    nearest = values.to(dtype)
    if values.dtype == dtype or dtype == torch.float32:
        return nearest
    error = values.float() - nearest
    other = nearest.nextafter(torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
    places = torch.arange(_PERIOD, device=values.device) * _STRIDE + zlib.crc32(name.encode())
    cycle = (places % _PERIOD + 0.5) / _PERIOD
    thresholds = cycle.repeat(-(-values.numel() // _PERIOD))[: values.numel()].view(values.shape)
    return torch.where(error / (other.float() - nearest) > thresholds, other, nearest)
