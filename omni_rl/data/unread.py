"""Noticing clips and pictures in a column that no reader asked for."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from omni_rl.core.errors import BadRowError, UserError
from omni_rl.core.types import Task
from omni_rl.data.clips import parse_clip_list
from omni_rl.data.tables.paths import AUDIO_SUFFIXES, PICTURE_SUFFIXES, find_file
from omni_rl.data.tables.rows import Row, column_key

_SUFFIXES = tuple(AUDIO_SUFFIXES | PICTURE_SUFFIXES)
_EMBEDDED = ("data:audio/", "data:image/", "data:video/")
# How WAV, FLAC, Ogg, MP3, WebM, PNG and JPEG files start.
_SIGNATURES = (b"RIFF", b"fLaC", b"OggS", b"ID3", b"\xff", b"\x1aE\xdf\xa3", b"\x89PNG")
_ITEMS = 8  # of a list, enough to tell what it holds


def media_cells(cell: Any) -> Iterator[str | bool]:
    """The name of each media file that a cell mentions, and True for each that it embeds."""
    match cell:
        case str() if cell.startswith(_EMBEDDED):
            yield True
        case str() if cell[-16:].rstrip().lower().endswith(_SUFFIXES):
            yield cell.strip()
        case str() if cell.startswith(("[", "{")) and any(s in cell.lower() for s in _SUFFIXES):
            with suppress(BadRowError):
                if not isinstance(value := parse_clip_list(cell, "the cell"), str):
                    yield from media_cells(value)
        case bytes() if cell.startswith(_SIGNATURES) or cell[4:8] == b"ftyp":
            yield True
        case {"bytes": bytes() | str()} | {"array": list(), "sampling_rate": _}:
            yield True
        case dict():
            for item in cell.values():
                yield from media_cells(item)
        case list():
            for item in cell[:_ITEMS]:
                yield from media_cells(item)


def require_no_unread_media(row: Row, task: Task, ignored: Collection[str]) -> None:
    """Stop the run, not only the row: the other rows of the table are very likely the same."""
    for column, cell in row.values.items():
        if (key := column_key(column)) in row.asked or key in map(column_key, ignored):
            continue
        if isinstance(cell, str) and "." not in cell and ":" not in cell:
            continue  # most cells are plain words
        if any(_is_lost(found, row, task) for found in media_cells(cell)):
            raise UserError(
                f"{row.origin}: `{column}` holds clips or pictures that the model would not get. "
                f"Name it with data.columns.audio={column} (or .image, .video), or list all of a "
                f"row's clips in one column. To leave it out, set data.ignore_columns=[{column}]."
            )


def _is_lost(found: str | bool, row: Row, task: Task) -> bool:
    """Beside a clip, another name is often that clip's, or the file's that it was cut from."""
    if not isinstance(found, str):
        return True
    if not task.media and Path(found).suffix.lower() in AUDIO_SUFFIXES:
        return True
    try:
        file = find_file(found, row)
        sources = [media.source for media in task.media]
        if not file.is_file():
            return False
        # A Hub set often keeps the path of the file that it embeds.
        return not any(
            file.samefile(source) if isinstance(source, Path) else _holds(file, source)
            for source in sources
        )
    except (BadRowError, OSError, ValueError):
        return False


def _holds(file: Path, source: Any) -> bool:
    return not isinstance(source, bytes) or file.stat().st_size == len(source)
