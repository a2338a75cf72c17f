"""Keeping what took long to work out from a data set, in folders of bounded size."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from shutil import copyfileobj
from typing import IO
from zipfile import ZipFile

from omni_rl.core.files import cache_folder
from omni_rl.core.fingerprint import fingerprint
from omni_rl.core.version import __version__

log = logging.getLogger(__name__)

MAX_BYTES = 2_000_000_000  # of each folder


def write_cached(
    file: IO[bytes], write: Callable[[IO[bytes]], object], folder: str, identity: object
) -> None:
    """Fill an empty `file` by `write`, or with a copy of what that wrote for an equal `identity`.

    An entry is a zip file, whose checksum shows damage. Runs share it, and it may go at any time.
    """
    entry = cache_folder() / folder / fingerprint(__version__, identity)
    # zipfile raises errors of many types for a damaged header.
    with suppress(Exception), ZipFile(entry) as archive, archive.open("content") as kept:
        copyfileobj(kept, file)
        with suppress(OSError):
            os.utime(entry)  # so that it is the last to be evicted
        return
    file.seek(file.truncate(0))
    write(file)
    # A file that `identity` names may have changed during `write`.
    if file.tell() <= MAX_BYTES and fingerprint(__version__, identity) == entry.name:
        try:
            _save(file, entry)
        except OSError as error:
            _warn_of_failure(entry.parent, error.strerror)


def _save(file: IO[bytes], entry: Path) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    room = MAX_BYTES - file.tell()
    with suppress(FileNotFoundError):  # another run is evicting too
        for path in sorted(entry.parent.iterdir(), key=os.path.getmtime, reverse=True):
            if (room := room - path.stat().st_size) < 0:
                path.unlink()
    # Only its owner may read it, as the data may be private. Closing it finds its name gone.
    with suppress(FileNotFoundError), tempfile.NamedTemporaryFile(dir=entry.parent) as partial:
        with ZipFile(partial, "w") as archive, archive.open("content", "w") as content:
            file.seek(0)
            copyfileobj(file, content)
        Path(partial.name).replace(entry)


@cache
def _warn_of_failure(folder: Path, cause: str | None) -> None:
    """Once for a folder, since a table may have many shards."""
    log.warning("%s cannot be written (%s), so the next start will be as slow.", folder, cause)
