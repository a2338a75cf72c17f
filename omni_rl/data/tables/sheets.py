"""The rows of a CSV, TSV or Excel file: a header, and cells of text under it."""

from __future__ import annotations

import csv
import logging
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from omni_rl.core.errors import BadRowError, UserError
from omni_rl.data.tables.paths import is_audio
from omni_rl.data.tables.rows import Record, brief, column_key
from omni_rl.data.tables.text_files import EncodingError, read_lines

log = logging.getLogger(__name__)

MAX_EXCEL_BYTES = 1_000_000_000  # unpacked
_HEADER_LINES = 20  # title rows may stand above the header
_EXCEL_ROWS = 1_048_576  # the most that a sheet can have
_HEAD_COLUMNS = "Give every column a heading."


class UnquotedError(Exception):
    """A TSV file's quotes are part of its text, as in `"Hi" she said`."""


class MergedRowsError(BadRowError):
    """Rows that stray quotes have merged. The header still names the table's columns."""

    def __init__(self, message: str, header: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.columns = dict.fromkeys(filter(None, header))


def csv_records(
    file: TextIO, name: str, expected: Collection[str], quoted: bool = True
) -> Iterator[Record]:
    lines = read_lines(file, name)
    head = list(islice(lines, _HEADER_LINES))
    if not any(line.strip() for line in head):
        return
    try:
        start, delimiter = _find_header(head, expected)
    except csv.Error as error:
        raise UserError(f"{name} is not a CSV file: {error}.") from None
    body: Iterable[str] = chain(head[start:], lines)
    if quoted:
        # A strict reader refuses even a space after a closing quote, which people do type.
        spaced = re.compile(rf'(?<!")((?:"")*+") +(?=[{delimiter}\r\n]|$)')
        body = (spaced.sub(r"\1", line) if '" ' in line else line for line in body)
    reader = csv.reader(
        body,
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
        quotechar='"' if quoted else None,
    )
    number, lines_read = start, 0
    try:
        header = _header(next(reader), name)
        advice = f"Put quotes round a cell with {delimiter!r}."
        number, lines_read = number + 1, reader.line_num
        for cells in reader:
            number += 1
            if reader.line_num > lines_read + 1 and (merged := _merged(header, cells, delimiter)):
                yield f"{name}, row {number}", merged
            elif any(cell.strip() for cell in cells):
                yield f"{name}, row {number}", _record(header, cells, advice)
            lines_read = reader.line_num
    except csv.Error as error:
        is_within_line = reader.line_num == lines_read + 1 and "expected after" in str(error)
        if delimiter == "\t" and is_within_line:
            log.warning(
                "%s, row %d has text after a closing quote, so every quote in the file is read as "
                "part of its text.",
                name,
                number + 1,
            )
            raise UnquotedError from None
        raise UserError(
            f"{name}, row {number + 1}: {error}. Is a quote left open? A cell that starts with a "
            'quote must end with one, and have any others doubled: """Hi"" she said".'
        ) from None


def excel_records(path: Path, name: str, expected: Collection[str]) -> Iterator[Record]:
    """The visible sheet with the most expected names. A formula gives its last saved result."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_EXCEL_BYTES:
                raise UserError(f"{name} unpacks to over {MAX_EXCEL_BYTES:,} bytes. Save as CSV.")
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            sheet, start = _find_sheet(book, name, expected)
            rows = islice(enumerate(_sheet_rows(sheet), 1), start, None)
            header = _header(next(rows, (0, []))[1], name)
            for number, cells in rows:
                if any(cell.strip() for cell in cells):
                    yield f"{name}, row {number}", _record(header, cells, _HEAD_COLUMNS)
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise UserError(f"{name} is damaged, or is not an Excel workbook: {error}") from None


def _find_sheet(book: Any, name: str, expected: Collection[str]) -> tuple[Any, int]:
    """A sheet, and the index of its header row."""
    headers = [
        (_known(cells, expected), sheet, index)
        for sheet in book.worksheets
        if sheet.sheet_state == "visible"
        for index, cells in enumerate(islice(_sheet_rows(sheet), _HEADER_LINES))
        if any(cells)
    ]
    if not headers:
        raise UserError(f"{name} has no rows.")
    most, sheet, index = max(headers, key=lambda header: header[0])
    if len(titles := dict.fromkeys(s.title for known, s, _ in headers if known == most)) > 1:
        raise UserError(
            f"{name}: the table could be in the sheet {' or '.join(titles)}. "
            "Save each as its own file, or hide the others."
        )
    return sheet, index


def _sheet_rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs declare a wrong size
    return ([*map(_shown, row)] for row in islice(sheet.iter_rows(), _EXCEL_ROWS))


def _shown(cell: Any) -> str:
    """The text that a user typed to get this cell."""
    match cell.value:
        case None:
            return ""
        case bool(value):
            return str(value)
        case int(number) | float(number) if cell.number_format.endswith("%"):
            return f"{number * 100:.15g}%"
        case float(number):
            return f"{number:.15g}"
        case datetime() as moment:
            return str(moment).removesuffix(" 00:00:00")
    return str(cell.value)


def _record(header: list[str], cells: list[str], advice: str) -> dict[str, str] | BadRowError:
    if any(cell.strip() for cell in cells[len(header) :]):
        return BadRowError(f"{len(cells)} cells under {len(header)} headings. {advice}")
    # In a spreadsheet, nobody can see a space at the end of a cell.
    padded = chain((cell.rstrip(" ") for cell in cells), [""] * len(header))
    return {column: cell for column, cell in zip(header, padded, strict=False) if column}


def _merged(header: list[str], cells: list[str], delimiter: str) -> BadRowError | None:
    """Two stray quotes make valid CSV, in which one cell holds whole rows and so a clip's name."""
    for cell in cells:
        pieces = re.split(f"[{delimiter}\r\n]", cell)
        is_long = cell.count(delimiter) >= sum(map(bool, header)) - 1 and re.search("[\r\n]", cell)
        if is_long and any(is_audio(Path(piece.strip())) for piece in pieces):
            return MergedRowsError(
                f"a cell runs on into the next rows: {brief(repr(cell))}. Is a quote left open?",
                header,
            )
    return None


def _find_header(head: list[str], expected: Collection[str]) -> tuple[int, str]:
    """The line and delimiter that give the most expected names; failing that, the first line."""

    def merit(choice: tuple[int, str]) -> tuple[int, int, int]:
        index, delimiter = choice
        cells = next(csv.reader([head[index]], delimiter=delimiter, skipinitialspace=True))
        return _known(cells, expected), -index, len(cells)

    return max(((i, d) for i, line in enumerate(head) if line.strip() for d in ",;\t|"), key=merit)


def _known(cells: Sequence[str], expected: Collection[str]) -> int:
    return len(set(map(column_key, expected)) & set(map(column_key, cells)))


def _header(cells: Sequence[str], name: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    if any("\0" in column for column in header):
        raise EncodingError(f"{name} has null bytes in its header, as UTF-16 would.")
    seen = set()
    for column in header:
        if (key := column_key(column)) and key in seen:
            raise UserError(f"{name} has two columns named {column}. Rename one.")
        seen.add(key)
    return header
