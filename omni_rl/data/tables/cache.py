"""Keeping what took long to work out from a data set, in folders of bounded size."""

from __future__ import annotations

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar
from zipfile import ZipFile

from omni_rl.core.files import cache_folder
from omni_rl.core.version import __version__

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_BYTES = 2_000_000_000  # of each folder


class CacheEntry:
    """A zip file, since its checksums show damage. Runs may share it, and it may go at any time."""

    def __init__(self, folder: str, *identity: object) -> None:
        """`identity` is all that the content depends on."""
        name = hashlib.sha256(repr((__version__, identity)).encode()).hexdigest()[:32]
        self._path = cache_folder() / folder / name

    def load(self, read: Callable[[ZipFile], T]) -> T | None:
        """None if the entry is missing or damaged."""
        try:
            with ZipFile(self._path) as archive:
                content = read(archive)
        except Exception:  # zipfile raises errors of many types for a damaged header
            return None
        with suppress(OSError):
            os.utime(self._path)  # so that it is the last to be evicted
        return content

    def save(self, write: Callable[[ZipFile], None], size: int) -> None:
        """`size` is about how many bytes `write` writes. Too large an entry is not kept."""
        if size > MAX_BYTES:
            return
        folder = self._path.parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _evict(folder, MAX_BYTES - size)
            # Only its owner may read it, as the data may be private.
            descriptor, partial = tempfile.mkstemp(".partial", dir=folder)
            try:
                with os.fdopen(descriptor, "wb") as file, ZipFile(file, "w") as archive:
                    write(archive)
                Path(partial).replace(self._path)
            finally:
                Path(partial).unlink(missing_ok=True)
        except OSError as error:
            _warn_of_failure(folder, error.strerror)


@cache
def _warn_of_failure(folder: Path, cause: str | None) -> None:
    """Once for a folder, since a table may have many shards."""
    log.warning("%s cannot be written (%s), so the next start will be as slow.", folder, cause)


def _evict(folder: Path, room: int) -> None:
    """Delete the files that were used longest ago, until the others fit in `room` bytes."""
    stats = {}
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # another run may be evicting too
            stats[path] = path.stat()
    for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns, reverse=True):
        room -= stats[path].st_size
        if room < 0:
            path.unlink(missing_ok=True)
