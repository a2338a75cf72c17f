"""CSV, TSV, JSON, JSON Lines and Excel files as tables. A large one's records are kept."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from omni_rl.core.fingerprint import fingerprint
from omni_rl.data.tables.cache import MAX_BYTES, CacheEntry
from omni_rl.data.tables.json_tables import json_records
from omni_rl.data.tables.rows import Record, Table
from omni_rl.data.tables.sheets import UnquotedError, csv_records, excel_records
from omni_rl.data.tables.spool import Spool, spool
from omni_rl.data.tables.text_files import open_text, suffix_of

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv", ".txt")
EXCEL_SUFFIXES = (".xlsx", ".xlsm")
LARGE_BYTES = 1_000_000  # a smaller file is read in a moment


def read_text_table(
    path: Path, name: str, folders: tuple[Path, ...], encoding: str, expected: Collection[str]
) -> Table:
    """`expected` are column names that tell the header from a title, and rows from a wrapper."""
    checksum = _checksum(path)

    def table(records: Iterable[Record], quoted: bool = True) -> Table:
        """`records` is not read if a kept copy will do."""
        if not checksum:
            return spool(records, name, folders)
        entry = CacheEntry("tables", checksum, name, encoding, sorted(expected), quoted, _readers())
        if (stored := entry.load(Spool.unpack)) is None:
            stored = Spool.of(records)
            if fingerprint(path) == checksum:  # or the checksum may be of other content
                entry.save(stored.pack, stored.size)
        return replace(stored.table(name, folders), fingerprint=checksum)

    if suffix_of(path) in EXCEL_SUFFIXES:
        return table(excel_records(path, name, expected))
    with open_text(path, name, encoding) as file:
        if suffix_of(path) in JSON_SUFFIXES:
            return table(json_records(file, name, expected))
        try:
            return table(csv_records(file, name, expected))
        except UnquotedError:
            file.seek(0)
            return table(csv_records(file, name, expected, quoted=False), quoted=False)


def is_sheet(table: Table) -> bool:
    """Whether it is from a CSV, TSV or Excel file, in which every cell is text."""
    return suffix_of(Path(table.name)) in CSV_SUFFIXES + EXCEL_SUFFIXES


def is_gzipped(path: Path) -> bool:
    """Whether it is a table in a gzip file."""
    return path.suffix.lower() == ".gz" and suffix_of(path) in (*JSON_SUFFIXES, ".csv", ".tsv")


def _checksum(path: Path) -> str:
    """Empty unless the file is of a size to keep."""
    with suppress(OSError):  # its reader says what is wrong
        if LARGE_BYTES <= path.stat().st_size <= MAX_BYTES:
            return fingerprint(path)
    return ""


def _readers() -> str:
    """In a checkout, the code that makes the records can change under one version number."""
    return fingerprint(sorted(Path(__file__).parent.glob("*.py")))
