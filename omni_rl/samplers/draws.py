"""Drawing tokens from numbers that each request brings, so that its batch cannot change them."""

from __future__ import annotations

import torch
from torch import Tensor


def draw_tokens(logprobs: Tensor, uniforms: Tensor, greedy: Tensor) -> Tensor:
    """[N] by inverting the distribution function of `logprobs` [N, vocabulary] at `uniforms`."""
    # In fp64, so that rounding cannot give a token of probability 0 a slice.
    cumulative = logprobs.exp().cumsum(dim=1, dtype=torch.float64)
    drawn = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    # The clamp matters only for NaN, which the caller reports.
    drawn = drawn[:, 0].clamp(max=logprobs.shape[1] - 1)
    return torch.where(greedy, logprobs.argmax(dim=1), drawn)
