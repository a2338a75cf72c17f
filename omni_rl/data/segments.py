"""The stretch of a recording that a row names."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omni_rl.core.errors import BadRowError, UserError
from omni_rl.core.types import Media
from omni_rl.data.tables.rows import Row, Table, brief, column_key, is_blank
from omni_rl.data.tables.tables import is_sheet

USUAL_COLUMNS = {
    "start": [
        "offset start start_time start_seconds start_sec start_s start_ts begin begin_time",
        "audio_start video_start clip_start segment_start",
    ],
    "end": [
        "end end_time end_seconds end_sec end_s end_ts",
        "audio_end video_end clip_end segment_end stop_time",
    ],
    "duration": ["duration"],
}
_ROLES = {
    column_key(name): role
    for role, ranks in USUAL_COLUMNS.items()
    for name in " ".join(ranks).split()
}
_OTHER_UNITS = re.compile(r"(offset|start|begin)(time)?(ms|samples?|frames?)")
_DECIMAL_COMMA = re.compile(r"0,\d+|\d+,(?!\d{3}$)\d+")  # in 1,250 it may mark thousands
ROUNDING = 0.1  # seconds by which a time may overshoot: times are rounded, and decoders differ
_LENGTH_ROUNDING = 1.0  # seconds; some manifests give a clip's length in whole seconds
_FILE_END = -1  # as an `end`, in Kaldi's convention


@dataclass(frozen=True)
class TimeColumns:
    start: str | None = None
    end: str | None = None
    duration: str | None = None
    advice: str = " To hear each clip whole, set data.segments=false."
    decimal_commas: bool = False  # a spreadsheet saves 1.5 as 1,5 in much of the world

    @classmethod
    def find(cls, table: Table, given: Mapping[str, str | None]) -> TimeColumns:
        """`given` has the columns that the user named, by role."""
        start, end, duration = (
            table.find(role, given.get(role), usual) for role, usual in USUAL_COLUMNS.items()
        )
        if start:
            return cls(start, end, duration, decimal_commas=is_sheet(table))
        if other := [name for name in table.columns if _OTHER_UNITS.fullmatch(column_key(name))]:
            raise UserError(
                f"{table.name} has times in `{other[0]}`. Give them in seconds, as `start` and "
                f"`end`.{cls.advice}"
            )
        if end:
            raise UserError(f"{table.missing('start')} It has `{end}`.{cls.advice}")
        # NeMo would cut a clip to its `duration`. Other tables only describe it, in any unit.
        is_nemo = not {"audio_filepath", "audio_filename"}.isdisjoint(table.columns)
        return cls(duration=duration if is_nemo else None, decimal_commas=is_sheet(table))

    def has_range(self, row: Row) -> bool:
        columns = (self.start, self.end, self.duration)
        return bool(self.start) and any(row.get(column) is not None for column in columns)

    def segment(self, clip: Media, row: Row) -> Media:
        """The row's stretch of `clip`. It is checked against the file's header, if that is here."""
        if not self.start:
            self._require_whole(clip, row)
            return clip
        if not self.has_range(row):
            return clip
        start, end = self._times(row)
        if start < 0 or (end is not None and end <= start):
            raise BadRowError(f"{_describe(start, end)} is empty or starts before 0.")
        if (length := _length(clip, max(start, (end or 0) - ROUNDING))) is None:
            return replace(clip, start=start, end=end)
        is_embedded = not isinstance(clip.source, Path)
        if is_embedded and end is not None and abs(end - start - length) <= ROUNDING:
            return clip  # Hub sets hold the segment itself, and say where it was cut from
        if start >= length or (end or 0) > length + ROUNDING:
            raise BadRowError(
                f"{_describe(start, end)} lies outside {clip}, which lasts {length:.2f} s. Times "
                f"are in seconds.{self.advice}"
            )
        return replace(clip, start=start, end=end)

    def _times(self, row: Row) -> tuple[float, float | None]:
        first, last, duration = map(row.get, (self.start, self.end, self.duration))
        # NeMo leaves out an `offset` of 0.
        is_left_out = self.start == "offset" and row.values.get("offset") is None
        start = 0.0 if is_left_out else self._seconds(first, self.start)
        if duration is not None and last is None:
            # Rounded, so that 0.1 + 0.2 is the same end as 0.3.
            return start, round(start + self._seconds(duration, self.duration), 9)
        if not self.end and not self.duration:
            return start, None
        end = self._seconds(last, self.end or self.duration)
        return start, None if end == _FILE_END else end

    def _seconds(self, cell: Any, column: str | None) -> float:
        if self.decimal_commas and _DECIMAL_COMMA.fullmatch(text := str(cell).strip()):
            cell = text.replace(",", ".")
        return read_seconds(cell, column)

    def _require_whole(self, clip: Media, row: Row) -> None:
        """A `duration` alone is the clip's rounded length, unless it is far too short for that."""
        if (cell := row.get(self.duration)) is None:
            return
        duration = self._seconds(cell, self.duration)
        if duration > 0 and (length := _length(clip) or 0) > duration + _LENGTH_ROUNDING:
            raise BadRowError(
                f"`{self.duration}` is {duration:g} s, but {clip} lasts {length:.2f} s. Add an "
                f"`offset` of 0 to hear only its start.{self.advice}"
            )


def is_time_column(name: str) -> bool:
    return column_key(name) in _ROLES or bool(_OTHER_UNITS.fullmatch(column_key(name)))


def own_segment(clip: Media, fields: Mapping[str, Any], cuts_to_duration: bool = False) -> Media:
    """The stretch that a clip's own keys name, as in {"audio": "a.wav", "offset": 2, "end": 3}.

    A `duration` alone only describes the clip, except in NeMo's turns: `cuts_to_duration`.
    """
    times: dict[str, Any] = {}
    for name, value in fields.items():
        if is_blank(value):
            continue
        if role := _ROLES.get(column_key(name)):
            times[name] = role
        elif _OTHER_UNITS.fullmatch(column_key(name)):
            raise BadRowError(f"`{name}` is not read. Give times in seconds, as `start` and `end`.")
    names = {role: name for name, role in times.items()}
    if len(names) < len(times):
        raise BadRowError(f"a clip has the times {', '.join(times)}. Give one start and one end.")
    if not names or clip.kind == "image":
        return clip
    row = Row({name: fields[name] for name in times}, "", ())
    is_cut = clip.start or clip.end is not None
    if names.keys() == {"duration"} and not cuts_to_duration:
        length = TimeColumns(duration=names["duration"], advice="")
        return clip if is_cut else length.segment(clip, row)
    if is_cut:
        raise BadRowError(f"{clip} has two time ranges. Keep one.")
    columns = TimeColumns(names.get("start", "offset"), names.get("end"), names.get("duration"), "")
    return columns.segment(clip, row)


def read_seconds(cell: Any, column: str | None) -> float:
    try:
        seconds = float(str(cell))
    except ValueError:
        seconds = math.nan
    if not math.isfinite(seconds):
        given = "blank" if cell is None else brief(repr(cell))
        raise BadRowError(f"`{column}` must be a number of seconds, such as 1.5, not {given}.")
    return seconds


def require_plain_path(entry: str, where: str) -> None:
    """Refuse what Kaldi, and manifests made from its folders, may have in place of a path."""
    if entry.endswith("|") or entry.startswith("|"):
        raise BadRowError(
            f"{where} is a command, which is never run: {brief(entry)} "
            "Write its output to a file, and give that file's path."
        )
    if re.search(r"\.\w+:\d+(\[.*\])?$", entry):
        raise BadRowError(
            f"{where} is an offset into an ark archive, which is not supported: {brief(entry)}. "
            "Write each recording to its own file."
        )


def _describe(start: float, end: float | None) -> str:
    return f"the segment from {start:g} s to {'the end' if end is None else f'{end:g} s'}"


def _length(clip: Media, at_least: float = 0.0) -> float | None:
    # Imported late, so that listing the options does not load the audio libraries.
    from omni_rl.media.audio import recording_seconds

    return recording_seconds(clip.source, at_least)
