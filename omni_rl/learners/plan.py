"""Splits a batch across data-parallel ranks, and gathers what they compute."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from omni_rl.core.types import Example, Floats, Prompt
from omni_rl.learners.micro_batches import LossAccumulator, inseparable, micro_batches, per_example
from omni_rl.models.forward.head import TargetLogprobs
from omni_rl.models.forward.packing import by_prompt

Item = TypeVar("Item")


@dataclass(frozen=True)
class Pass:
    """One rank's forward pass."""

    indices: list[int]  # into the batch
    examples: list[Example]  # the examples at `indices`
    fillers: list[Example]  # dummies appended to the row, with no weight in the loss

    @property
    def row(self) -> list[Example]:
        return self.examples + self.fillers

    def loss(self, accumulator: LossAccumulator, scores: TargetLogprobs) -> Tensor:
        """Fillers get zero gradients, so every rank runs the same collectives."""
        if not self.examples:
            return scores.logprobs.sum() * 0.0
        count = sum(example.target_count for example in self.examples)
        entropy = None if scores.entropy is None else scores.entropy[:count]
        return accumulator.add(self.examples, TargetLogprobs(scores.logprobs[:count], entropy))

    def logprobs(self, scores: TargetLogprobs) -> dict[int, Floats]:
        """By index in the batch, without the fillers."""
        return dict(zip(self.indices, per_example(self.row, scores.logprobs), strict=False))


def plan_passes(
    examples: Sequence[Example],
    ranks: int,
    budget: int,
    match_media: bool = False,
    prompt_size: Callable[[Prompt], int] = len,
) -> list[list[Pass]]:
    """Each rank's passes, padded to equal counts: a rank that skips a collective hangs them all.

    Every rank computes the same plan. With `match_media`, fillers make all ranks run the same
    towers in each pass, as FSDP needs.
    """
    cuts = []
    for share in assign_to_ranks(examples, ranks, prompt_size):
        batches = micro_batches([examples[index] for index in share], budget, prompt_size)
        cuts.append([[share[place] for place in batch] for batch in batches])
    passes: list[list[Pass]] = [[] for _ in range(ranks)]
    for number in range(max(map(len, cuts))):
        batches = [cut[number] if number < len(cut) else [] for cut in cuts]
        members = [[examples[index] for index in batch] for batch in batches]
        media = [_shortest_media(each) if match_media else {} for each in members]
        # Longest first, so that dict(items) keeps the shortest item of each kind of media.
        items = sorted((i for each in media for i in each.items()), key=lambda i: -len(i[1]))
        for rank in range(ranks):
            lacking = [prompt for kind, prompt in dict(items).items() if kind not in media[rank]]
            if not lacking and not members[rank]:
                lacking = [Prompt((0,))]
            fillers = [Example("/filler", prompt, Prompt((0,)), (True,)) for prompt in lacking]
            passes[rank].append(Pass(batches[rank], members[rank], fillers))
    return passes


def assign_to_ranks(
    examples: Sequence[Example], ranks: int, prompt_size: Callable[[Prompt], int] = len
) -> list[list[int]]:
    """Each rank's indices, balanced by tokens. Groups are split only if ranks outnumber them."""

    def own_tokens(indices: Sequence[int]) -> int:
        return sum(len(examples[index].continuation) for index in indices)

    def tokens(indices: Sequence[int]) -> int:
        return prompt_size(examples[indices[0]].prompt) + own_tokens(indices)

    groups = by_prompt(examples)
    pieces = [inseparable(examples, group) for group in groups]
    counts = [1] * len(groups)  # the ranks that each group gets
    for _ in range(ranks - len(groups)):
        if divisible := [n for n, count in enumerate(counts) if count < len(pieces[n])]:
            counts[max(divisible, key=lambda n: tokens(groups[n]) / counts[n])] += 1
    parts = [
        part
        for group, count in zip(pieces, counts, strict=True)
        for part in _balance(group, list(map(own_tokens, group)), count)
    ]
    return _balance(parts, list(map(tokens, parts)), ranks)


def _balance(items: Sequence[list[int]], sizes: Sequence[int], count: int) -> list[list[int]]:
    """Greedy balancing: the largest item goes to the lightest bin. Bins keep the batch's order."""
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for number in sorted(range(len(items)), key=lambda number: -sizes[number]):
        lightest = loads.index(min(loads))
        bins[lightest] += items[number]
        loads[lightest] += sizes[number]
    return [sorted(indices) for indices in bins]


def _shortest_media(examples: Sequence[Example]) -> dict[frozenset[int], Prompt]:
    """The shortest media item of each kind, keyed by its token ids, which determine its towers."""
    items = [
        Prompt(segment.ids[span.offset : span.offset + span.length], (replace(span, offset=0),))
        for example in examples
        for segment in (example.prompt, example.continuation)
        for span in segment.spans
    ]
    return {frozenset(item.ids): item for item in sorted(items, key=len, reverse=True)}


def all_gather_objects(item: Item, group: dist.ProcessGroup | None = None) -> list[Item]:
    items: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(items, item, group)
    return items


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
