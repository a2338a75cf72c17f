"""The rows of a JSON or JSON Lines file."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TextIO

from omni_rl.core.errors import BadRowError, UserError
from omni_rl.data.tables.json_cells import parse_json
from omni_rl.data.tables.rows import Record, column_key
from omni_rl.data.tables.text_files import MAX_ROW_CHARS, read_lines

# A document is parsed whole. JSON Lines has neither limit.
MAX_JSON_CHARS = 256_000_000
MAX_JSON_ROWS = 2_000_000
_BLANKS = "\ufeff \t\r\n"


def json_records(file: TextIO, name: str, expected: Collection[str]) -> Iterator[Record]:
    """The content tells one document from lines: people give either one either suffix."""
    pieces = iter(lambda: file.readline(MAX_ROW_CHARS), "")
    filled = (piece for piece in pieces if piece.strip(_BLANKS))
    first = next(filled, "")
    is_cut, first = len(first) == MAX_ROW_CHARS, first.strip(_BLANKS)
    is_document = first.startswith("[") or first == "{"
    # An object that fills the file, or goes on past its first line, may hold the rows.
    may_hold_rows = first.startswith("{") and (
        is_cut or not first.endswith("}") or next(filled, None) is None
    )
    file.seek(0)
    if is_document or may_hold_rows:
        try:
            rows = _document_rows(file, name, expected)
        except BadRowError as error:
            if is_document:
                raise UserError(f"{name}: {error} Save it with one object a line.") from None
            file.seek(0)  # read as lines, it says which one is at fault
        else:
            too_long = BadRowError(f"over {MAX_ROW_CHARS:,} characters long.")
            for number, row in enumerate(rows, 1):
                origin, cells = _record(name, number, row)
                yield origin, too_long if len(json.dumps(row)) > MAX_ROW_CHARS else cells
            return
    for number, line in enumerate(read_lines(file, name), 1):
        try:
            if line.strip():
                yield _record(name, number, parse_json(line))
        except BadRowError as error:
            yield f"{name}, row {number}", error


def _record(name: str, number: int, row: Any) -> Record:
    cells = row if isinstance(row, dict) else BadRowError("a row must be a JSON object.")
    return f"{name}, row {number}", cells


def _document_rows(file: TextIO, name: str, expected: Collection[str]) -> list[Any]:
    if len(text := file.read(MAX_JSON_CHARS + 1)) > MAX_JSON_CHARS:
        raise BadRowError(f"it is over the limit of {MAX_JSON_CHARS:,} characters for JSON.")
    document = parse_json(text.lstrip(_BLANKS))
    rows = document if isinstance(document, list) else _unwrapped(document, expected)
    if rows is None:
        return [document]
    if len(rows) > MAX_JSON_ROWS:
        raise BadRowError(f"it is over the limit of {MAX_JSON_ROWS:,} rows for a JSON array.")
    if rows and not any(row and isinstance(row, dict) for row in rows):
        raise UserError(f"{name}, row 1: a row must be a JSON object with named columns.")
    return rows


def _unwrapped(document: dict[str, Any], expected: Collection[str]) -> list[Any] | None:
    """The rows of pandas' `to_json` in any orient that names the columns, or of {"data": [...]}."""
    keys = set(map(column_key, expected))

    def has_columns(names: Iterable[str]) -> bool:
        return not keys.isdisjoint(map(column_key, names))

    values = list(document.values())
    match document:
        case {"columns": list(names), "data": list(rows)} if all(
            isinstance(row, list) and len(row) == len(names) for row in rows
        ):
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    if values and all(isinstance(value, dict) and value for value in values):
        index = values[0].keys()
        is_square = len(values) > 1 and all(value.keys() == index for value in values)
        if is_square and (has_columns(document) or all(map(str.isdigit, index))):
            return [{column: cells[at] for column, cells in document.items()} for at in index]
        if has_columns(index) and not has_columns(document):
            return [row if at.isdigit() else _with_id(at, row) for at, row in document.items()]
    if has_columns(document):
        return None
    lists = [
        rows
        for key, rows in document.items()
        if isinstance(rows, list) and rows and isinstance(rows[0], dict)
        if key == "data" or has_columns(rows[0])
    ]
    return lists[0] if len(lists) == 1 else None


def _with_id(key: str, row: dict[str, Any]) -> dict[str, Any]:
    return row if "id" in map(column_key, row) else {"id": key, **row}
