"""`data=asr`: speech recognition, from a corpus in any usual layout."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from omni_rl.core.errors import UserError
from omni_rl.core.types import Message, Task
from omni_rl.data.context import ContextOptions
from omni_rl.data.sets.asr import common_voice, kaldi, layouts, lhotse
from omni_rl.data.sets.asr.corpus import Corpus
from omni_rl.data.sets.asr.manifest import TEXT_FILE, USUAL_COLUMNS, AsrColumns, Manifest
from omni_rl.data.table_data import RowParser
from omni_rl.data.tables.rows import Row, Table, column_key
from omni_rl.data.tables.tables import join_tables, read_table


class AsrOptions(ContextOptions):
    """Clips with transcripts: NeMo, Kaldi, Lhotse, Common Voice, LibriSpeech, .txt or a table."""

    columns: AsrColumns = AsrColumns()
    prompt: str = "Transcribe the speech. Reply with the transcript only."
    """The text after the audio. Whisper takes no text, and ignores it."""
    language: str | None = None
    """The language of rows that name none, as a code such as `de`."""

    def expected_columns(self) -> Collection[str]:
        usual = " ".join(rank for ranks in USUAL_COLUMNS.values() for rank in ranks).split()
        return [*usual, *(name for _, name in self.columns if name)]

    def id_column(self, table: Table) -> str | None:
        return self.columns.find(table, "id")

    def find_splits(self, path: str | None) -> tuple[Path, dict[str, list[Path]]]:
        found = self.locate(path)
        if found.is_dir():
            chosen = (self.train_split, self.validation_split)
            return found, layouts.find_splits(self._corpus(found), chosen, self._lists_clips)
        if found.name in kaldi.FILES and (found.parent / "wav.scp").is_file():
            return found.parent, {"train": [found.parent]}
        return found.parent, {"train": [found]}

    def open(self, files: list[Path], root: Path) -> Table:
        corpus = self._corpus(root)
        if lhotse.find(files):  # a split's cuts may be in files whose names differ in any way
            cuts = read_table(files, root, encoding=self.encoding, media_root=corpus.media_root)
            return lhotse.as_utterances(cuts)
        if not (tables := [table for file in files if (table := layouts.read_part(file, corpus))]):
            table = lhotse.as_utterances(super().open(files, root))
            if column_key(TEXT_FILE) in map(column_key, table.columns):
                table = replace(table, fingerprint="")  # its rows change with other files too
            return common_voice.as_utterances(table, corpus)
        if not any(table.length for table in tables):
            raise UserError(f"{files[0]} has no utterances.")
        return join_tables(tables)

    def row_parser(self, table: Table) -> RowParser:
        manifest = Manifest(table, self.columns, self.encoding)
        context = self.context(table)
        id_column = self.id_column(table)
        paths_are_ids = self.ids == "column" and not id_column

        def parse(row: Row, task_id: str) -> Task:
            clip = manifest.clip(row)
            transcript = manifest.transcript(row)
            language = manifest.language(row) or self.language
            spoken = {"language": language} if language else {}
            task = Task(
                id=task_id,
                messages=(Message("user", (clip, self.prompt)),),
                answer=transcript,
                demonstration=transcript,
                metadata=row.metadata([id_column, *manifest.used_columns]) | spoken,
                origin=row.origin,
                template=spoken,
            )
            task = context.apply(task, row)
            path_id = manifest.path_id(row, task.media[-1]) if paths_are_ids else None
            return replace(task, id=path_id) if path_id else task

        return parse

    def _corpus(self, root: Path) -> Corpus:
        return Corpus(root, self.encoding, self._media_root())

    def _lists_clips(self, file: Path) -> bool:
        names = [self.columns.audio or "", *" ".join(USUAL_COLUMNS["audio"]).split()]
        table = read_table([file], file.parent, encoding=self.encoding, expected=names)
        return not set(map(column_key, names)).isdisjoint(map(column_key, table.columns))
