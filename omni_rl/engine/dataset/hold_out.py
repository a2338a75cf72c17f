"""Choosing validation rows so that no clip, recording or speaker is on both sides."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from omni_rl.engine.dataset.traces import Hashes, Indices, Mask, Traces

ENOUGH_SPEAKERS = 10  # with fewer, one speaker is much of the data, and a poor sample of voices
SPARE_SHARE = 0.25  # of a set's rows: the most that training gives up to keep the sides apart
_SMALL_SHARE = 0.05  # of a set's rows: what training gives up to validate on more speakers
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


def choose_rows(
    families: Indices, hashes: Hashes, traces: Traces, taken: Traces, wanted: int, seed: int
) -> Indices:
    """About `wanted` rows: whole speakers if there are enough, or else whole recordings.

    Rows that share something with `taken`, the validation rows of other sets, come first.
    """
    is_new = ~(traces.share_recording(taken) | traces.share_speaker(taken))
    rows = np.arange(len(traces))
    files = _tied(families, traces.owners, traces.files)
    recordings = _tied(files, rows, traces.recordings)
    speakers = _tied(recordings, rows, traces.speakers)
    most = min(max(2 * wanted, int(SPARE_SHARE * len(rows))), len(rows) - 1)
    if count_speakers(traces) >= ENOUGH_SPEAKERS and not np.array_equal(speakers, recordings):
        # By name, so that another table of the same people holds the same ones out.
        draws = np.where(traces.speakers != 0, _mixed(traces.speakers, seed), hashes)
        held = _whole_speakers(speakers, _last_if(is_new, draws), wanted, most)
        if len(held) >= wanted:
            return held
    hashes = _last_if(is_new, hashes)
    held = hold_out(recordings, hashes, wanted)
    return held if wanted / 2 <= len(held) <= most else hold_out(files, hashes, wanted)


def count_speakers(traces: Traces) -> int:
    return int(np.count_nonzero(np.unique(traces.speakers)))


def _tied(families: Indices, owners: Indices, names: Hashes) -> Indices:
    """`families`, joined wherever two rows have the same name. 0 is no name."""
    owners = np.concatenate([np.arange(len(families)), owners[names != 0]])
    ties = np.concatenate([families.astype(np.uint64), names[names != 0]])
    return group_by_clip(len(families), owners, ties)


def _mixed(hashes: Hashes, seed: int) -> Hashes:
    """In another order for each seed. A product with an odd number keeps them distinct."""
    return hashes * np.uint64((2 * seed + 1) * 0x9E3779B97F4A7C15 % 2**64)


def _last_if(is_late: Mask, hashes: Hashes) -> Hashes:
    return hashes >> np.uint64(1) | is_late.astype(np.uint64) << np.uint64(63)


def _whole_speakers(families: Indices, row_hashes: Hashes, wanted: int, most: int) -> Indices:
    """Whole families, lowest hash first, until they have `wanted` rows, but never over `most`."""
    family, sizes, order = _ranked(families, row_hashes)
    wanted = max(wanted, min(sizes[order[:ENOUGH_SPEAKERS]].sum(), int(_SMALL_SHARE * len(family))))
    chosen, total = [], 0
    for each in order:
        if total >= wanted:
            break
        if total + sizes[each] <= most:
            chosen.append(each)
            total += sizes[each]
    return np.flatnonzero(np.isin(family, chosen))


def _ranked(families: Indices, row_hashes: Hashes) -> tuple[Indices, Indices, Indices]:
    """Each row's family, numbered from 0; their sizes; and their order by lowest hash."""
    counts = np.bincount(families)
    family, sizes = (np.cumsum(counts > 0) - 1)[families], counts[counts > 0]
    split_hashes = np.full(len(sizes), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(split_hashes, family, row_hashes)
    return family, sizes, np.argsort(split_hashes)


def hold_out(families: Indices, row_hashes: NDArray[np.uint64], wanted: int) -> Indices:
    """Whole families, lowest hash first, that add up to `wanted` rows or as near as they can."""
    family, sizes, order = _ranked(families, row_hashes)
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
