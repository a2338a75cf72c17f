"""What rows may have in common, as hashes: clips, recordings and speakers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Hashes: TypeAlias = NDArray[np.uint64]
Indices: TypeAlias = NDArray[np.signedinteger[Any]]
Mask: TypeAlias = NDArray[np.bool_]

FILE_END = 2**31 - 1  # ms; the end of a clip that runs to the end of its file

_PER_ROW = ("keys", "speakers", "recordings")
_TYPES: dict[str, Any] = dict.fromkeys(["owners", "starts", "ends"], np.int32)  # others are hashes


def _no_hashes() -> Hashes:
    return np.empty(0, np.uint64)


def _no_indices() -> Indices:
    return np.empty(0, np.int32)


@dataclass(frozen=True, eq=False)
class Traces:
    """A run stores those of its training rows, so this is a stored format."""

    # One for each row. A name is 0 where the row gives none.
    keys: Hashes = field(default_factory=_no_hashes)  # `row_key`
    speakers: Hashes = field(default_factory=_no_hashes)
    recordings: Hashes = field(default_factory=_no_hashes)
    # One for each clip.
    owners: Indices = field(default_factory=_no_indices)  # its row
    files: Hashes = field(default_factory=_no_hashes)
    starts: Indices = field(default_factory=_no_indices)  # ms
    ends: Indices = field(default_factory=_no_indices)  # ms

    def __len__(self) -> int:
        return len(self.keys)

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> Traces:
        return cls(**{n: np.asarray(arrays[n], _TYPES.get(n, np.uint64)) for n in vars(cls())})

    @classmethod
    def joined(cls, parts: Sequence[Traces]) -> Traces:
        firsts = np.cumsum([0, *map(len, parts)])
        moved = (replace(p, owners=p.owners + at) for p, at in zip(parts, firsts, strict=False))
        columns = [vars(part) for part in (cls(), *moved)]
        return cls.of({name: np.concatenate([c[name] for c in columns]) for name in columns[0]})

    def where(self, rows: Mask) -> Traces:
        clips = rows[self.owners]
        kept = {n: each[rows if n in _PER_ROW else clips] for n, each in vars(self).items()}
        return Traces.of(kept | {"owners": (np.cumsum(rows) - 1)[kept["owners"]]})

    def share_clip(self, other: Traces) -> Mask:
        """For each row, whether some stretch of its media is in a row of `other` too."""
        ours, theirs = np.isin(self.files, other.files), np.isin(other.files, self.files)
        # With the files laid end to end, one sorted list of stretches serves them all.
        files = np.unique(self.files[ours])
        our_place = np.searchsorted(files, self.files[ours]) * FILE_END
        their_place = np.searchsorted(files, other.files[theirs]) * FILE_END
        order = np.argsort(starts := their_place + other.starts[theirs])
        reach = np.maximum.accumulate(np.append(0, (their_place + other.ends[theirs])[order]))
        earlier = np.searchsorted(starts[order], our_place + self.ends[ours])
        return self._rows(self.owners[ours][reach[earlier] > our_place + self.starts[ours]])

    def share_recording(self, other: Traces) -> Mask:
        in_file = self._rows(self.owners[np.isin(self.files, other.files)])
        return in_file | _share_name(self.recordings, other.recordings)

    def share_speaker(self, other: Traces) -> Mask:
        return _share_name(self.speakers, other.speakers)

    def with_speakers_of(self, other: Traces) -> Traces:
        """A row that names no speaker gets the one that `other` names for its file."""
        named = other.speakers[other.owners] != 0
        files, first = np.unique(other.files[named], return_index=True)
        found = (self.speakers[self.owners] == 0) & np.isin(self.files, files)
        owners = other.owners[named][first][np.searchsorted(files, self.files[found])]
        speakers = self.speakers.copy()
        speakers[self.owners[found]] = other.speakers[owners]
        return replace(self, speakers=speakers)

    def _rows(self, indices: Indices) -> Mask:
        return np.bincount(indices, minlength=len(self)) > 0


def _share_name(ours: Hashes, theirs: Hashes) -> Mask:
    return (ours != 0) & np.isin(ours, theirs)
