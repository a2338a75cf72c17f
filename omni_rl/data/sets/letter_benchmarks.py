"""The benchmarks that ask for a letter, each with its official rule and that rule's oddities."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from omni_rl.core.errors import BadRowError
from omni_rl.core.types import Kind, Media, Task
from omni_rl.data import choices
from omni_rl.data.choices import AnswerFormat, OptionLetters
from omni_rl.data.clips import read_clips
from omni_rl.data.sets.benchmarks import BenchmarkOptions
from omni_rl.data.sets.mcq import AnswerFormatOption, Layout
from omni_rl.data.tables.paths import find_file
from omni_rl.data.tables.rows import Row, Table, brief, column_key

_FOUR_OPTIONS = re.compile(r"\s*(A\..*?)(B\..*?)(C\..*?)(D\..*)", re.DOTALL)
_LETTERS = ("A", "B", "C", "D")


class _LetterOptions(BenchmarkOptions):
    prompt: str = "{question}\n{lettered}\nReply with the letter of the right option alone."

    own_rule = "choice"
    prediction_key = "response"

    def read_metadata(self, row: Row, used: Collection[str | None]) -> dict[str, object]:
        """Under the set's own spelling, also where a copy has another."""
        names = {column_key(name): name for name in self.breakdowns}
        cells = super().read_metadata(row, used).items()
        return {names.get(column_key(name), name): cell for name, cell in cells}


class MmsuOptions(_LetterOptions):
    """MMSU: 5,000 questions on what speech says and how it sounds."""

    path: str | None = "ddwang2000/MMSU"
    """A Hub id, a folder or a file."""
    option_letters: OptionLetters = "keep"

    breakdowns = ("category", "sub-category", "task_name")

    def official_verdict(self, task: Task, text: str) -> bool | None:
        """The first character, or else the last but one. So "Answer: B" counts as A."""
        text = text.strip().replace("\n", "")
        if text in ("", "None"):
            return False
        letter = next((each for each in (text[0], text[-2:-1]) if each in _LETTERS), None)
        return _is_gold(task, letter) if letter else None

    def read_metadata(self, row: Row, used: Collection[str | None]) -> dict[str, object]:
        # Its scorer reads the options and the answer from the predictions.
        return super().read_metadata(row, ["id", "audio"])


class _PictureOptions(_LetterOptions):
    pictures: bool = True
    """`false` gives the model the sound alone, which is not the benchmark's own setting."""


class DailyOmniOptions(_PictureOptions):
    """Daily-Omni: 1,197 questions on videos with sound. `data.path` is its qa.json."""

    answer_format: AnswerFormatOption = "letter"
    interleave: bool = False
    """Give the video's own sound track, interleaved with its frames, and not the WAV after them."""

    breakdowns = ("Type", "video_category", "video_duration")

    def official_verdict(self, task: Task, text: str) -> bool | None:
        """The letter alone, in either case."""
        return _is_gold(task, text.strip().upper())

    def audio_column(self, table: Table) -> str:
        return table.require("audio", self.columns.audio, ["video_id"])

    def option_columns(self, table: Table) -> tuple[str, ...]:
        own = None if self.columns.options else table.find("options", None, ["choice"])
        return (own,) if own else super().option_columns(table)

    def read_media(self, row: Row, layout: Layout) -> list[Media]:
        if not (name := row.text(layout.audio)):
            raise BadRowError(f"`{layout.audio}` is blank.")
        video, audio = (
            _file(row, f"{name}/{name}_{end}", ["Videos", "."])
            for end in ("video.mp4", "audio.wav")
        )
        if self.pictures and self.interleave:
            return [Media(video, "video", sound=True)]
        return [*[Media(video, "video")] * self.pictures, Media(audio)]

    def read_metadata(self, row: Row, used: Collection[str | None]) -> dict[str, object]:
        return {"video_id": row.text("video_id"), **super().read_metadata(row, used)}


class OmniBenchOptions(_PictureOptions):
    """OmniBench: 1,142 questions on an image and a clip. `data.path` is its JSON Lines file."""

    breakdowns = ("audio type", "task type")

    def official_verdict(self, task: Task, text: str) -> bool | None:
        return _is_gold(task, omnibench_letter(text, task.options))

    def id_column(self, table: Table) -> str | None:
        return table.find("id", self.columns.id, ["id", "index"])

    def option_cells(self, row: Row, columns: Sequence[str]) -> list[Any]:
        cell = row.get(columns[0])
        found = _FOUR_OPTIONS.fullmatch(cell) if isinstance(cell, str) else None
        return list(found.groups()) if found else super().option_cells(row, columns)

    def read_answer(self, answer: str, options: Sequence[str], answer_format: AnswerFormat) -> str:
        """An option's text, or in some rows its letter, or what the official parser finds."""
        found = choices.readings(answer, options)
        parsed = choices.readings(omnibench_letter(answer, options), options)
        gold = found.get(answer_format) or found.get("letter") or parsed.get("letter")
        if answer and not gold:
            raise BadRowError(f"the answer {brief(answer)!r} is not among the options.")
        return gold or ""

    def read_media(self, row: Row, layout: Layout) -> list[Media]:
        image = self.columns.image or ("image" if row.get("image") else "image_path")
        columns: dict[Kind, str] = {"image": image} if self.pictures else {}
        media = []
        for kind, column in (*columns.items(), ("audio", layout.audio)):
            if (cell := row.get(column)) is None:
                raise BadRowError(f"`{column}` is blank.")
            if isinstance(cell, str):
                cell = str(_file(row, cell, [f"mm_data/{kind}", f"../mm_data/{kind}", kind, "."]))
            media += read_clips(cell, row, kind)
        return media

    def read_metadata(self, row: Row, used: Collection[str | None]) -> dict[str, object]:
        kind = {"audio type": row.text("audio type").lower()} if row.get("audio type") else {}
        return super().read_metadata(row, used) | kind


def _file(row: Row, name: str, folders: Sequence[str]) -> Path:
    """In the first of `folders` that has it; if none has, where it should have been."""
    places = [find_file(str(Path(folder, name.strip())), row) for folder in folders]
    return next(filter(Path.is_file, places), places[0])


def omnibench_letter(text: str, choices: Sequence[str]) -> str:
    """The first of these forms that occurs: `(A)`, `A `, `A.`, or in a long reply an option's text.

    Of several letters the last wins, where a bare one is looked for only between spaces.
    """
    text = f" {text} "
    for found_as, placed_as in (("({})", "({})"), ("{} ", " {} "), ("{}.", " {} ")):
        if letters := [each for each in _LETTERS if found_as.format(each) in text]:
            return _last(letters, [*map(placed_as.format, letters)], text)
    options = dict(zip(_LETTERS, map(str.lower, choices), strict=False))
    said = {letter: option for letter, option in options.items() if option in text.lower()}
    if not said or len(text.split()) <= 5:
        return ""
    return _last([*said], [*said.values()], text.lower())


def _last(letters: Sequence[str], spellings: Sequence[str], text: str) -> str:
    places = [text.rfind(spelling) for spelling in spellings]
    return letters[places.index(max(places))]


def _is_gold(task: Task, letter: str) -> bool:
    return dict(zip(_LETTERS, task.options, strict=False)).get(letter) == task.answer
