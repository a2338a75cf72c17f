"""A table's records as JSON in a temporary file, from which any one row can be read."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import weakref
from array import array
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self
from zipfile import ZipFile

from omni_rl.core.errors import BadRowError
from omni_rl.data.tables.json_cells import parse_json
from omni_rl.data.tables.rows import Record, Row, Table
from omni_rl.data.tables.sheets import MergedRowsError

_FAULT = "\0fault"  # the key under which a record holds its fault
_BLOCK_BYTES = 1 << 20


class Spool:
    """It takes 12 bytes a row of memory. Later edits to the table's file do not reach it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=_BLOCK_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends, self._numbers = array("Q", [0]), array("I")
        self._columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, records: Iterable[Record]) -> Self:
        self, end = cls(), 0
        header: tuple[str, ...] = ()
        # From every row: in a mixed file, those with audio may come last.
        columns: dict[str, None] = {}
        for number, text in records:
            if isinstance(text, str):
                stored = text.encode()
                with suppress(BadRowError):  # it is reported when it is used
                    columns |= dict.fromkeys(_parse_object(text))
            else:
                stored = json.dumps({_FAULT: str(text)}).encode()
                header = text.columns if isinstance(text, MergedRowsError) else header
            end += self._file.write(stored)
            self._ends.append(end)
            self._numbers.append(number)
        self._file.flush()
        self._columns = header or tuple(columns)
        return self

    @classmethod
    def unpack(cls, archive: ZipFile) -> Self:
        """The records are copied, so that the archive may be deleted while a run reads them."""
        self = cls()
        with archive.open("records") as records:
            shutil.copyfileobj(records, self._file, _BLOCK_BYTES)
        self._file.flush()
        self._ends = array("Q", archive.read("ends"))
        self._numbers = array("I", archive.read("numbers"))
        self._columns = tuple(json.loads(archive.read("columns")))
        return self

    def pack(self, archive: ZipFile) -> None:
        self._file.seek(0)
        with archive.open("records", "w", force_zip64=True) as records:
            shutil.copyfileobj(self._file, records, _BLOCK_BYTES)
        archive.writestr("ends", self._ends.tobytes())
        archive.writestr("numbers", self._numbers.tobytes())
        archive.writestr("columns", json.dumps(self._columns))

    @property
    def size(self) -> int:
        """In bytes."""
        return self._ends[-1] + 12 * len(self._numbers)

    def table(self, name: str, folders: tuple[Path, ...]) -> Table:
        def read(index: int) -> Row:
            origin, start = f"{name}, row {self._numbers[index]}", self._ends[index]
            stored = os.pread(self._file.fileno(), self._ends[index + 1] - start, start)
            try:
                return Row(_parse_object(stored.decode()), origin, folders)
            except BadRowError as error:
                raise BadRowError(f"{origin}: {error}") from None

        if self._numbers and not self._columns:
            read(0)  # no row is good, and the first says why
        return Table(name, self._columns, len(self._numbers), read)


def spool(records: Iterable[Record], name: str, folders: tuple[Path, ...]) -> Table:
    return Spool.of(records).table(name, folders)


def with_columns(table: Table) -> Table:
    """The same table, with the columns that its rows have."""
    columns = tuple(dict.fromkeys(column for row in table.good_rows() for column in row.values))
    if table.length and not columns:
        table.read(0)  # no row is good, and the first says why
    return replace(table, columns=columns)


def _parse_object(text: str) -> dict[str, Any]:
    values = parse_json(text)
    if not isinstance(values, dict):
        raise BadRowError("a row must be a JSON object.")
    if _FAULT in values:
        raise BadRowError(values[_FAULT])
    return values
