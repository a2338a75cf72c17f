"""Opening a user's text file, whatever program saved it."""

from __future__ import annotations

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TextIO

from omni_rl.core.errors import UserError

log = logging.getLogger(__name__)

MAX_ROW_CHARS = 32_000_000
_BLOCK_BYTES = 1 << 20
# UTF-32's marks come first, since one of them starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def suffix_of(path: Path) -> str:
    """`.csv` for `a.CSV` and for `a.csv.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path, name: str, encoding: str) -> Iterator[TextIO]:
    """A byte-order mark overrules `encoding`."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stored:
            encoding = _encoding_of(stored, encoding, path)
            stored.seek(0)
            with io.TextIOWrapper(stored, encoding, newline="") as file:
                yield file
    except UnicodeError as error:
        raise UserError(
            f"{name} is not in {encoding} ({error}). Save it as UTF-8, or name its encoding, "
            "as in data.encoding=cp1252 or data.encoding=gbk."
        ) from None
    except (OSError, EOFError, zlib.error) as error:  # the last two are a damaged gzip file's
        raise UserError(f"{name} cannot be read: {error}") from None


def read_lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise UserError(
                f"{name}, row {number}: longer than the limit of {MAX_ROW_CHARS:,} characters. "
                "Keep audio in files, or use Parquet."
            )
        # Files that were joined end to end have a byte-order mark on later lines too.
        yield line.removeprefix("\ufeff")


def numbered_lines(path: Path, name: str, encoding: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, without their line breaks. The file's first is number 1."""
    with open_text(path, name, encoding) as file:
        for number, line in enumerate(read_lines(file, name), 1):
            if line.strip():
                yield number, line.rstrip("\r\n")


def _encoding_of(stored: Any, given: str, path: Path) -> str:
    block = stored.read(_BLOCK_BYTES)
    if marked := next((name for mark, name in _MARKS.items() if block.startswith(mark)), None):
        return marked
    if codecs.lookup(given).name != "utf-8":
        return given
    while block and block.isascii():
        block = stored.read(_BLOCK_BYTES)
    block += stored.read(4)  # the rest of a character that the block's end divides
    # One accent in UTF-8 shows that the file is UTF-8, even if it is damaged elsewhere.
    if not block or not block.decode("utf-8", "ignore").isascii():
        return given
    # Western text has an accent here and there. Other scripts have whole words of such bytes.
    if re.search(rb"[\x80-\x9f\xa1-\xff]{4}", block):
        return given
    _warn_of_code_page(path.parent)
    return "cp1252"


@lru_cache(maxsize=64)
def _warn_of_code_page(folder: Path) -> None:
    """Once for a folder, since a corpus may have a text file for each clip."""
    log.warning(
        "Text in %s is not UTF-8, and is read as cp1252, as Excel saves it. If its accents are "
        "wrong, set data.encoding; data.encoding=cp1252 confirms it.",
        folder,
    )
