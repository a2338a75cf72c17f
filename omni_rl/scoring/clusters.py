"""What is independent among a set's rows: its speakers, or else recordings, or else the rows."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

FEW = 10  # clusters; below this, their number is what makes an interval wide


class Voice(NamedTuple):
    """Where a row's sound comes from. A name is empty if it is not known."""

    speaker: str = ""
    recording: str = ""
    is_group: bool = False  # `speaker` names some other group, as from `data.group_by`


@dataclass(frozen=True)
class Clustering:
    unit: str  # `speakers`, `groups`, `recordings` or `rows`
    labels: Sequence[Hashable]  # each row's cluster
    only: str = ""  # `speaker`, `group` or `recording`, if all rows have the same one

    @classmethod
    def of(cls, voices: Sequence[Voice]) -> Clustering:
        recordings = [voice.recording or at for at, voice in enumerate(voices)]
        speakers = [
            (v.speaker,) if v.speaker else r for v, r in zip(voices, recordings, strict=True)
        ]
        is_named = any(voice.speaker for voice in voices)
        kind = "group" if any(voice.is_group for voice in voices) else "speaker"
        if is_named and len(set(speakers)) > 1:
            return cls(f"{kind}s", speakers)
        only, count = kind * is_named, len(set(recordings))
        if 1 < count < len(voices):
            return cls("recordings", recordings, only)
        return cls("rows", range(len(voices)), only or "recording" * (count < len(voices)))

    @property
    def count(self) -> int:
        return len(set(self.labels))


def caveat(unit: str, count: int, only: str = "") -> str:
    """Empty unless there is little to resample."""
    if only:
        return f"All rows have one {only}, so the intervals hold for that {only} only."
    if unit != "rows" and count < FEW:
        return f"The rows have only {count} {unit}, so the intervals are wide."
    return ""
