"""Splits a batch across data-parallel ranks. Every rank computes the same plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from omni_rl.core.types import Example, Prompt
from omni_rl.learners.micro_batches import inseparable, micro_batches
from omni_rl.models.forward.packing import by_prompt


@dataclass(frozen=True)
class Pass:
    """One rank's forward pass."""

    indices: list[int]  # into the batch
    examples: list[Example]  # the examples at `indices`
    fillers: list[Example]  # dummies appended to the row, with no weight in the loss

    @property
    def row(self) -> list[Example]:
        return self.examples + self.fillers


def plan_passes(
    examples: Sequence[Example],
    ranks: int,
    budget: int,
    match_media: bool = False,
    prompt_size: Callable[[Prompt], int] = len,
) -> list[list[Pass]]:
    """Each rank's passes, padded to equal counts: a rank that skips a collective hangs them all.

    With `match_media`, fillers make all ranks run the same towers in each pass, as FSDP needs.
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
            passes[rank].append(Pass(batches[rank], members[rank], list(map(_filler, lacking))))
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
    items = sorted(_media_alone(examples), key=len, reverse=True)
    return {frozenset(item.ids): item for item in items}


def _media_alone(examples: Sequence[Example]) -> Iterator[Prompt]:
    for example in examples:
        for segment in (example.prompt, example.continuation):
            for span in segment.spans:
                ids = segment.ids[span.offset : span.offset + span.length]
                yield Prompt(ids, (replace(span, offset=0),))


def _filler(prompt: Prompt) -> Example:
    return Example("/filler", prompt, Prompt((0,)), (True,))
