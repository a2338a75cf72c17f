"""What the readers of the layouts share: a corpus on disk, and a table made from its files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from omni_rl.core.errors import BadRowError
from omni_rl.data.tables.paths import is_audio
from omni_rl.data.tables.rows import Record, Table
from omni_rl.data.tables.spool import spool
from omni_rl.data.tables.tables import media_folders, walk
from omni_rl.data.tables.text_files import numbered_lines


@dataclass(frozen=True)
class Corpus:
    root: Path
    encoding: str
    media_root: Path | None

    def name(self, path: Path) -> str:
        """For messages."""
        return path.name if path == self.root else os.path.relpath(path, self.root)

    def lines(self, file: Path) -> Iterator[tuple[str, str]]:
        """Where each line stands, and the line. Blank ones are left out."""
        name = self.name(file)
        for number, line in numbered_lines(file, name, self.encoding):
            yield f"{name}, line {number}", line

    def table(self, path: Path, utterances: Iterable[Record], own: Path, *more: Path) -> Table:
        """Kept on disk, as a text table is. Paths start at `own`, the usual places, or `more`."""
        folders = media_folders(own, self.root, self.media_root)
        if not self.media_root:
            folders += more
        return spool(utterances, self.name(path), folders)


def split_key(line: str) -> tuple[str, str]:
    """A line's first word, and the rest, which may be empty."""
    key, *rest = line.strip().split(maxsplit=1)
    return key, "".join(rest)


def by_folder(root: Path) -> Iterator[tuple[Path, dict[str, list[Path]], list[Path]]]:
    """Each folder under `root`, its clips by their names without a suffix, and its other files."""
    for folder, files in groupby(walk(root), key=lambda file: file.parent):
        clips: dict[str, list[Path]] = {}
        others = []
        for file in files:
            if is_audio(file):
                clips.setdefault(file.stem, []).append(file)
            else:
                others.append(file)
        yield folder, clips, others


def several_files(files: Iterable[Path]) -> BadRowError:
    names = " and ".join(file.name for file in files)
    return BadRowError(f"{names} have the same id. Keep one.")
