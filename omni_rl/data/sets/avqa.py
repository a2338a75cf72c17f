"""`data=avqa`: the audio of AVQA, with the options written into each question."""

from __future__ import annotations

import re

from omni_rl.core.errors import BadRowError
from omni_rl.data.choices import clean_options
from omni_rl.data.sets.mcq import AnswerFormatOption, Layout, McqOptions
from omni_rl.data.tables.rows import Row, Table


class AvqaOptions(McqOptions):
    """AVQA: questions on everyday sounds from video clips."""

    path: str | None = "gijs/avqa-processed"
    """A Hub id or a folder."""
    answer_format: AnswerFormatOption = "letter"
    scan_rows: bool = False
    """Read every row at the start. The rows hold the audio, so that reads about 40 GB."""

    reads_context = False

    def option_columns(self, table: Table) -> tuple[str, ...]:
        return ()

    def read_question(self, row: Row, layout: Layout) -> tuple[str, tuple[str, ...]]:
        stem, found, lines = row.text(layout.question).partition("\nChoices:\n")
        if not found:
            raise BadRowError(
                "the question has no `Choices:` line. For other layouts use data=mcq."
            )
        # The questions were written for video, and the model is given only the sound.
        question = stem.strip().replace("video", "audio")
        return question, clean_options(re.split(r"\n+(?=[A-Z]\.)", lines))
