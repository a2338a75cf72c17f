"""Small file helpers, above all writes that a kill or a full disk cannot leave half done."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from omni_rl.core.errors import UserError


def cache_folder() -> Path:
    return (Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "omni_rl").expanduser()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}") from None


def read_optional(path: Path) -> dict[str, Any]:
    """A JSON file that a folder may lack."""
    return read_json(path) if path.is_file() else {}


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=2) + "\n")


@contextmanager
def atomic_folder(folder: Path, keep_as: Path | None = None) -> Iterator[Path]:
    """Yield a scratch folder that takes the place of `folder` once the block has succeeded.

    The old folder is deleted, or renamed `keep_as`.
    """
    partial = folder.with_name(f".{folder.name}.partial")
    finish_replacing(folder)  # in case an earlier process was killed between the two renames
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in partial.rglob("*"):
            flush(path)
        try:
            if folder.exists():
                folder.rename(keep_as or _set_aside(folder))
            partial.rename(folder)
            flush(folder.parent)
        finally:
            finish_replacing(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def replace_link(link: Path, sibling: Path) -> None:
    """The link is relative, so that their folder can move."""
    partial = link.with_name(f".{link.name}.partial")
    partial.unlink(missing_ok=True)
    partial.symlink_to(sibling.name, target_is_directory=True)
    if link.is_dir() and not link.is_symlink():  # a copy of the run has followed the link
        remove_folder(link)
    partial.replace(link)


def finish_replacing(folder: Path) -> None:
    """Delete the old folder if the new one is in place, and otherwise put the old one back."""
    if (old := _set_aside(folder)).exists():
        if folder.exists():
            remove_folder(old)
        else:
            old.rename(folder)


def _set_aside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


def locked(file: Path, if_taken: str) -> AbstractContextManager[Any]:
    """Take a lock, to hold for a block. `if_taken` is the error if another process has it."""
    try:
        return FileLock(file).acquire(blocking=False)
    except Timeout:
        raise UserError(if_taken) from None


def locked_run_folder(folder: Path) -> AbstractContextManager[Any]:
    """Make the folder, and keep other processes out of it for the block."""
    if folder.is_file():
        raise UserError(f"run.dir={folder} is a file. Give a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    advice = "Give this one its own run.dir."
    return locked(folder / ".lock", f"Another run is using {folder}. {advice}")


def remove_folder(folder: Path) -> None:
    """It is renamed first, so that a kill cannot leave half a folder under the real name."""
    doomed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    folder.rename(doomed)
    shutil.rmtree(doomed)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
