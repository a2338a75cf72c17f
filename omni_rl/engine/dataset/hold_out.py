"""Choosing validation rows so that no clip is on both sides."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
_EXACT_FILL = 2048  # rows; subset sum fills this last part of a hold-out, to hit its size exactly


def first_equal(values: NDArray[np.uint64]) -> Indices:
    """For each value, where it first occurs."""
    if np.diff(np.sort(values)).all():  # a plain sort is far quicker, and mostly settles it
        return np.arange(len(values))
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def group_by_clip(count: int, owners: Indices, clips: NDArray[np.uint64]) -> Indices:
    """For each row, the first row of its family: the rows that share clips, directly or not."""
    first = np.arange(count)
    one, other = owners, owners[first_equal(clips)]
    # In each round, a family joins the earliest one that it shares a clip with.
    while (apart := first[one] != first[other]).any():
        one, other = first[one[apart]], first[other[apart]]
        np.minimum.at(first, np.maximum(one, other), np.minimum(one, other))
        while not np.array_equal(earlier := first[first], first):
            first = earlier
    return first


def hold_out(families: Indices, row_hashes: NDArray[np.uint64], wanted: int) -> Indices:
    """Whole families, lowest hash first, that add up to `wanted` rows or as near as they can."""
    counts = np.bincount(families)
    family, sizes = (np.cumsum(counts > 0) - 1)[families], counts[counts > 0]
    split_hashes = np.full(len(sizes), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(split_hashes, family, row_hashes)
    order = np.argsort(split_hashes)
    bulk = int(np.searchsorted(np.cumsum(sizes[order]), wanted - _EXACT_FILL, side="right"))
    taken, rest = order[:bulk], order[bulk:]
    fill = _subset_sum(sizes[rest], wanted - int(sizes[taken].sum()))
    chosen = np.concatenate([taken, rest[fill]]) if bulk or fill else [np.argmin(sizes)]
    return np.flatnonzero(np.isin(family, chosen))


def _subset_sum(sizes: Indices, target: int) -> list[int]:
    """The earliest positions whose sizes add up to `target`, or to the nearest total below it."""
    reachable = 1  # bit s is set once some of the sizes add up to s
    last_added: dict[int, int] = {}
    for position, size in enumerate(map(int, sizes)):
        new = (reachable << size) & ~reachable & ((2 << target) - 1)
        reachable |= new
        while new:
            last_added[total := new.bit_length() - 1] = position
            new ^= 1 << total
        if reachable >> target:
            break
    picked, total = [], reachable.bit_length() - 1
    while total:
        picked.append(last_added[total])
        total -= int(sizes[picked[-1]])
    return picked
