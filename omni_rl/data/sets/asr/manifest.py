"""Reading a row of utterances: from a NeMo manifest, any table, or another layout's table."""

from __future__ import annotations

from pathlib import Path

from omni_rl.core.errors import BadRowError, UserError
from omni_rl.core.types import Media
from omni_rl.data import segments
from omni_rl.data.clips import read_clips
from omni_rl.data.context import ContextColumns
from omni_rl.data.segments import require_plain_path
from omni_rl.data.sets import mcq
from omni_rl.data.tables.paths import find_file
from omni_rl.data.tables.rows import Row, Table, cell_text, column_key
from omni_rl.data.tables.text_files import numbered_lines
from omni_rl.data.tables.text_tables import is_sheet

# For each role, its usual column names by rank.
USUAL_COLUMNS = {
    "id": ["id", "utterance_id utt_id", "segment_id", "key", "audio_id"],
    "audio": [*mcq.USUAL_COLUMNS["audio"][:3], "wav_filename"],
    "text": ["text", "sentence transcription transcript", "normalized_text", "raw_text txt"],
    **segments.USUAL_COLUMNS,
    "language": ["lang", "locale", "language", "source_lang"],
}
TEXT_FILE = "text_filepath"


class AsrColumns(ContextColumns):
    """Columns whose names are not the usual ones."""

    id: str | None = None
    """Unique to each row. Without one, the id is the clip's path."""
    audio: str | None = None
    """A path, bytes, or an array with its rate."""
    text: str | None = None
    """The transcript."""
    language: str | None = None
    """The language that is spoken."""

    def find(self, table: Table, role: str) -> str | None:
        return table.find(role, getattr(self, role), USUAL_COLUMNS[role])


class Manifest:
    """The columns that one table uses, and what a row says in them."""

    def __init__(self, table: Table, columns: AsrColumns, encoding: str) -> None:
        self._audio = table.require("audio", columns.audio, USUAL_COLUMNS["audio"])
        self._texts = _text_columns(table, columns)
        self._language = columns.find(table, "language")
        self._encoding = encoding
        # In a spreadsheet, an empty transcript looks the same as one that was never filled in.
        self._is_sheet = is_sheet(table)
        self._has_target = {"source_lang", "target_lang"} <= set(table.columns)
        self.used_columns = [self._audio, self._language, *self._texts]

    def clip(self, row: Row) -> Media:
        if isinstance(cell := row.get(self._audio), str):
            require_plain_path(cell.strip(), f"`{self._audio}`")
        clips = read_clips(cell, row)
        if len(clips) != 1:
            raise BadRowError(f"`{self._audio}` must hold one clip, and holds {len(clips)}.")
        return clips[0]

    def path_id(self, row: Row, clip: Media) -> str | None:
        """The clip's path as the row has it, and a segment's start. None for embedded audio."""
        if not isinstance(clip.source, Path) or not isinstance(row.get(self._audio), str):
            return None
        path = row.text(self._audio)
        return f"{path}@{clip.start:.15g}" if clip.start else path

    def transcript(self, row: Row) -> str:
        """On one line, with single spaces. Empty for a clip with no speech."""
        if self._has_target and row.text("target_lang") not in ("", row.text("source_lang")):
            raise BadRowError(
                "`target_lang` is not `source_lang`, so its text is a translation. Use data=chat, "
                "or set data.ignore_columns=[target_lang] and ask for one in data.prompt."
            )
        for column in self._texts:
            if row.get(column) is not None:
                text = self._read_file(row) if column == TEXT_FILE else row.text(column)
                return " ".join(text.split())
            if column != TEXT_FILE and not self._is_sheet and _holds_text(row, column):
                return ""
        raise BadRowError(
            f"the transcript, `{self._texts[0]}`, is missing. "
            'For a clip with no speech, write "" in a JSON or Parquet table.'
        )

    def language(self, row: Row) -> str:
        return row.text(self._language)

    def _read_file(self, row: Row) -> str:
        file = find_file(row.text(TEXT_FILE), row)
        try:
            lines = [line for _, line in numbered_lines(file, file.name, self._encoding)]
        except UserError as error:
            raise BadRowError(str(error)) from None
        return cell_text(" ".join(lines), file.name)


def _text_columns(table: Table, columns: AsrColumns) -> list[str]:
    """Where a row may have its transcript. As in NeMo, the first that it fills counts."""
    found = columns.find(table, "text")
    if found and columns.text:
        return [found]
    keys = set(map(column_key, table.columns))
    later = [name for name in (TEXT_FILE, "normalized_text") if column_key(name) in keys]
    if found and column_key(found) != column_key("normalized_text"):
        return [found, *later]
    if not later:
        raise table.missing("text")
    return later


def _holds_text(row: Row, column: str) -> bool:
    """Tells an empty string from a null or an absent key, which `Row.get` does not."""
    key = column_key(column)
    return any(isinstance(cell, str) and column_key(n) == key for n, cell in row.values.items())
