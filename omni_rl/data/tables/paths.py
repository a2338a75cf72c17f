"""Finding the file that a cell names, even if the table was written on another machine."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import Any

from omni_rl.core.errors import BadRowError
from omni_rl.data.tables.rows import Row, Table, brief

AUDIO_SUFFIXES = {".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au"}
AUDIO_SUFFIXES |= {".m4a", ".aac", ".wma", ".webm", ".mp4", ".amr", ".mka", ".w64", ".rf64"}
AUDIO_SUFFIXES |= {".sph", ".caf"}
PICTURE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".gif"}
PICTURE_SUFFIXES |= {".mp4", ".webm", ".mov", ".mkv", ".avi", ".mpg", ".mpeg", ".flv", ".ogv"}
_MAX_PATH_CHARS = 4096
_ENOUGH_ROWS = 1000  # to learn where a table's Windows paths now start


def is_audio(file: Path) -> bool:
    return file.suffix.lower() in AUDIO_SUFFIXES


def find_file(name: str, row: Row) -> Path:
    """The file that `name` means; if there is none, the place where it should have been."""
    if len(name) > _MAX_PATH_CHARS:
        raise BadRowError(f"{brief(name)} is too long to be a path.")
    name = name.removeprefix("file://")
    if "://" in name and re.match(r"\w{2,}://", name):
        raise BadRowError(f"{brief(name)} is a URL. Download it and give the file's path.")
    # Nearly every file is in the first place, which is tried before the search is set up.
    text = str(likeliest := row.folders[0] / name)
    if os.path.isfile(text):  # noqa: PTH113 (Path's raises for too long a name)
        return Path(os.path.normpath(text)) if ".." in text else likeliest
    found = _existing(_spellings(name, row), row.folders)
    return Path(os.path.normpath(found or row.folders[0] / name.replace("\\", "/")))


def windows_prefix(table: Table) -> PureWindowsPath | None:
    """The folder on another machine that stands for the table's own, or for `data.media_root`."""
    rows = islice(table.good_rows(lambda row: row), _ENOUGH_ROWS)
    return _prefix((path, row.folders) for row in rows for path in _windows_paths([row.values]))


def _spellings(name: str, row: Row) -> Iterator[str]:
    yield name
    if name.startswith("~"):
        yield os.path.expanduser(name)  # noqa: PTH111 (Path's raises for an unknown user)
    windows = PureWindowsPath(name)
    if not windows.drive:
        yield from _accented(windows.as_posix() if "\\" in name else name)
        return
    # One prefix serves the whole table, or a missing dog\1.wav could find another 1.wav.
    prefix = row.windows_prefix() or _prefix([(windows, row.folders)])
    if prefix and windows.is_relative_to(prefix):
        yield from _accented(windows.relative_to(prefix).as_posix())


def _prefix(paths: Iterable[tuple[PureWindowsPath, Sequence[Path]]]) -> PureWindowsPath | None:
    """The shortest prefix without which some of the paths are found."""
    found: dict[PureWindowsPath, set[str]] = defaultdict(set)
    sure = set()
    for path, folders in paths:
        for prefix in reversed(path.parents):
            ending = path.relative_to(prefix)
            if file := _existing(_accented(ending.as_posix()), folders):
                found[prefix].add(file)
                # A bare name such as 1.wav is found by chance too easily. It needs a second file,
                # a folder of the same name, or a folder that the user chose.
                is_named = len(folders) == 1 or Path(file).parent.name == prefix.name
                if len(ending.parts) > 1 or len(found[prefix]) > 1 or is_named:
                    sure.add(prefix)
                break
    return min(sure, key=lambda each: (len(each.parts), -len(found[each]), each), default=None)


def _windows_paths(values: Iterable[Any]) -> Iterator[PureWindowsPath]:
    for value in values:
        if isinstance(value, list | dict):
            yield from _windows_paths(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, str) and re.fullmatch(r"([A-Za-z]:|\\)[\\/].{1,400}", value.strip()):
            yield PureWindowsPath(value.strip())


def _existing(names: Iterable[str], folders: Sequence[Path]) -> str | None:
    candidates = (os.path.join(folder, name) for name in names for folder in folders)  # noqa: PTH118
    return next(filter(os.path.isfile, candidates), None)


def _accented(name: str) -> Iterable[str]:
    """macOS stores an accent apart from its letter."""
    return dict.fromkeys(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
