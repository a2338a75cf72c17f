"""Qwen's RMS norm in two GPU kernels instead of eight. Decoding is bound by their number."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def fuse_norms(decoder: Any) -> None:
    """Only for decoding: the policy and the reference must round alike, with gradients or not."""
    for norm in decoder.modules():
        if type(norm).__name__.endswith("RMSNorm"):
            norm.forward = partial(_normalize, norm, norm.forward)


def _normalize(norm: Any, stock: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    if not torch.is_inference_mode_enabled():
        return stock(states)
    # The weight is applied apart, since transformers rounds to bf16 before it.
    return norm.weight * F.rms_norm(states, states.shape[-1:], eps=norm.variance_epsilon)
