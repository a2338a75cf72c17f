"""The folders that exports go to. One that a later run may have started from is never lost."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from omni_rl.core.errors import UserError
from omni_rl.core.files import finish_replacing, read_json

EXPORT_MARKER = "omni_rl_export.json"  # marks a folder as an export, and lists its own files


def read_marker(folder: Path) -> Mapping[str, Any]:
    """Empty unless `folder` is an export."""
    return read_json(folder / EXPORT_MARKER) if (folder / EXPORT_MARKER).is_file() else {}


def added_files(to: Path) -> list[Path]:
    """Files that the user put in an earlier export, which are kept. Refuses any other folder."""
    if blocker := next((parent for parent in to.parents if parent.is_file()), None):
        raise UserError(f"{blocker} is a file, so {to} cannot be made.")
    finish_replacing(to)
    if not to.exists() or (to.is_dir() and not any(to.iterdir())):
        return []
    if not (marker := read_marker(to)):
        raise UserError(f"{to} exists and is not an earlier export. Give a new folder as `to`.")
    return [path for path in to.iterdir() if path.name not in {EXPORT_MARKER, *marker["files"]}]


def lasting_name(export: Path) -> Path:
    """`model-STEP` for a run's `model`: a link to it, until the folder moves there."""
    step = read_marker(export)["step"]
    names = (export.with_name(f"{export.name}-{step}" + f".{n}" * bool(n)) for n in count())
    return next(name for name in names if name.is_symlink() or not name.exists())


def earlier_exports(export: Path) -> Iterator[Path]:
    """Those that once had the name of `export`."""
    found = sorted(export.parent.glob(f"{export.name}-[0-9]*")) if read_marker(export) else []
    return (each for each in found if not each.is_symlink() and read_marker(each))
