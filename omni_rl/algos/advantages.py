"""A group's rewards to advantages, in float64."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from omni_rl.core.types import Floats

Baseline = Literal["mean", "leave_one_out"]

_EPSILON = 1e-6  # added to a deviation; a smaller one is rounding residue, and counts as none
_LARGEST = 50.0  # a reply that stands apart from near-equal others would otherwise have no bound


def group_advantages(rewards: Sequence[float], baseline: Baseline, normalize: bool) -> Floats:
    """Each reward less its baseline, over the unbiased deviation of the baseline's rewards.

    Where those rewards are all equal there is nothing to divide by, and the difference stands.
    """
    values = np.array(rewards, dtype=np.float64)
    count = len(values)
    if values.min() == values.max():
        return np.zeros(count)
    peers = np.tile(values, (count, 1))  # [sample, the rewards behind its baseline]
    if baseline == "leave_one_out":
        peers = peers[~np.eye(count, dtype=bool)].reshape(count, count - 1)
    advantages = values - peers.mean(axis=1)
    if not normalize or peers.shape[1] < 2:
        return advantages
    deviation = peers.std(axis=1, ddof=1)
    scores = advantages / np.where(deviation > _EPSILON, deviation + _EPSILON, 1.0)
    if baseline == "mean":
        return scores  # which are below the root of the group's size
    return scores.clip(-_LARGEST, _LARGEST)
