"""Laying examples out as rows: each group's prompt once, then its continuations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_rl.core.types import NO_ROUTE, Example, MediaSpan, Prompt
from omni_rl.models.base import Model
from omni_rl.models.forward.attention import PackedLayout
from omni_rl.models.forward.routing import Routing


@dataclass(frozen=True)
class PackedRow:
    """T tokens for one pass of the decoder."""

    ids: Tensor  # [T]
    positions: Tensor  # [3, T]
    spans: tuple[MediaSpan, ...] = ()  # offsets count from the start of the row
    routing: Routing | None = None  # in a mixture of experts, to record or to replay them


@dataclass(frozen=True)
class Targets:
    """The N tokens to score, in the order of the examples."""

    predictors: Tensor  # [N], the row index whose hidden state predicts each target
    ids: Tensor  # [N]
    temperatures: Tensor  # [N]
    sampled: Tensor  # [N], true where the sampler's banned tokens apply


@dataclass(frozen=True)
class PackedBatch:
    row: PackedRow
    layout: PackedLayout
    targets: Targets
    is_tempered: bool = True  # false if every temperature is 1


def by_prompt(examples: Sequence[Example]) -> list[list[int]]:
    """Example indices grouped by (group, prompt), in order of first appearance."""
    groups: dict[tuple[str, Prompt], list[int]] = {}
    for index, example in enumerate(examples):
        groups.setdefault((example.group, example.prompt), []).append(index)
    return list(groups.values())


def make_row(
    model: Model, segments: Sequence[tuple[Prompt, float]], device: torch.device
) -> PackedRow:
    """Concatenate (segment, position of its first token) pairs into a row."""
    ids: list[int] = []
    spans: list[MediaSpan] = []
    for segment, _ in segments:
        spans += [replace(span, offset=span.offset + len(ids)) for span in segment.spans]
        ids += segment.ids
    positions = np.hstack([model.positions(segment, start)[0] for segment, start in segments])
    return PackedRow(
        torch.from_numpy(np.array(ids)).to(device),
        torch.from_numpy(positions).to(device),
        tuple(spans),
    )


def pack(
    model: Model,
    examples: Sequence[Example],
    device: torch.device,
    multiple: int = 1,
    replay: bool = True,
) -> PackedBatch:
    """Pack all of `examples` into one row, padded to a multiple of `multiple` tokens.

    With `replay`, the row's tokens go to the experts in the examples' `routes`.
    """
    segments: list[tuple[Prompt, float]] = []
    groups: list[tuple[int, list[int]]] = []
    predictors = {}
    routes: dict[int, NDArray[np.int16]] = {}  # by the row index of their first token
    length = 0
    for members in by_prompt(examples):
        prompt = examples[members[0]].prompt
        _, start = model.positions(prompt)
        segments.append((prompt, 0.0))
        groups.append((len(prompt), []))
        prompt_start, length = length, length + len(prompt)
        prompt_end = length - 1
        for index in members:
            example = examples[index]
            # Drop the last token, which predicts nothing. The prompt's last state predicts the
            # first.
            inputs = replace(example.continuation, ids=example.continuation.ids[:-1])
            places = np.append(prompt_end, length + np.arange(len(inputs)))
            predictors[index] = places[np.array(example.mask)]
            if replay and example.routes:
                routes.setdefault(prompt_start, example.routes.prompt)
                if len(inputs):
                    routes[length] = example.routes.continuation
            segments.append((inputs, start))
            groups[-1][1].append(len(inputs))
            length += len(inputs)
    if filler := -length % multiple:
        segments.append((Prompt((model.chat.end_of_turn,) * filler), 0.0))
        groups.append((filler, []))

    counts = [example.target_count for example in examples]
    columns = (
        np.concatenate([predictors[index] for index in range(len(examples))]),
        np.concatenate([np.array(e.continuation.ids)[np.array(e.mask)] for e in examples]),
        np.repeat([e.temperature or 1.0 for e in examples], counts).astype(np.float32),
        np.repeat([e.temperature is not None for e in examples], counts),
    )
    targets = Targets(*(torch.from_numpy(column).to(device) for column in columns))
    row = make_row(model, segments, device)
    if routes:
        row = replace(row, routing=_routing(routes, len(row.ids), device))
    is_tempered = bool((columns[2] != 1).any())
    return PackedBatch(row, PackedLayout(groups, device), targets, is_tempered)


def _routing(routes: Mapping[int, NDArray[np.int16]], tokens: int, device: torch.device) -> Routing:
    given = np.full((tokens, *next(iter(routes.values())).shape[1:]), NO_ROUTE, np.int16)
    for start, piece in routes.items():
        given[start : start + len(piece)] = piece
    return Routing(torch.from_numpy(given).to(device))
