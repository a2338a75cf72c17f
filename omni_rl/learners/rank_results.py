"""Computes one rank's losses and log-probabilities, and gathers them across ranks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from omni_rl.core.types import Floats
from omni_rl.learners.micro_batches import LossAccumulator, per_example
from omni_rl.learners.plan import Pass
from omni_rl.models.forward.head import TargetLogprobs

Item = TypeVar("Item")


def all_gather_objects(item: Item, group: dist.ProcessGroup | None = None) -> list[Item]:
    items: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(items, item, group)
    return items


def pass_loss(accumulator: LossAccumulator, current: Pass, scores: TargetLogprobs) -> Tensor:
    """The pass's loss. Fillers get zero gradients, so every rank runs the same collectives."""
    if not current.examples:
        return scores.logprobs.sum() * 0.0
    count = sum(example.target_count for example in current.examples)
    entropy = None if scores.entropy is None else scores.entropy[:count]
    return accumulator.add(current.examples, TargetLogprobs(scores.logprobs[:count], entropy))


def pass_logprobs(current: Pass, scores: TargetLogprobs) -> dict[int, Floats]:
    """{index in the batch: log-probabilities}, without the fillers."""
    return dict(zip(current.indices, per_example(current.row, scores.logprobs), strict=False))


def gather_logprobs(local: Mapping[int, Floats]) -> list[Floats]:
    found = {index: values for each in all_gather_objects(local) for index, values in each.items()}
    return [found[index] for index in range(len(found))]


def sum_over_ranks(local: Mapping[str, Tensor]) -> dict[str, float]:
    """Sum over ranks, in rank order. Not an all-reduce: a rank without examples has no keys."""
    sums: dict[str, float] = {}
    for each in all_gather_objects({name: float(value) for name, value in local.items()}):
        for name, value in each.items():
            sums[name] = sums.get(name, 0.0) + value
    return sums
