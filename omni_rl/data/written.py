"""The column in which `filter` and `pairs` keep what a row's messages and answer cannot say."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from omni_rl.core.errors import BadRowError
from omni_rl.core.options import DataOptions
from omni_rl.core.types import Task
from omni_rl.data.messages import map_media
from omni_rl.data.tables.json_cells import parse_cell
from omni_rl.data.tables.rows import Row
from omni_rl.data.tables.text_files import MAX_ROW_CHARS
from omni_rl.data.tool_calls import without_padding

COLUMN = "omni_rl"
_OWN_COLUMNS = (COLUMN, "chat_template_kwargs", "pair_id")  # a reader takes them for metadata


class Source(BaseModel):
    """What the row was in the set that it was taken from."""

    data: str | None = None  # the `data` choice whose rewards, metrics and rule judge it
    family: str = ""  # as `Task.family`
    video_sound: bool = True
    metadata: dict[str, Any] = {}  # that which a reader would act on if it were a column
    columns: dict[str, Any] = {}  # the set's own cells, for rewards that read columns

    @classmethod
    def of(cls, row: Row) -> Source:
        cell = without_padding(parse_cell(row.get(COLUMN), f"`{COLUMN}`"), row)
        try:
            return cls.model_validate(cell or {})
        except ValidationError:
            raise BadRowError(f"`{COLUMN}` is not as `filter` or `pairs` wrote it.") from None

    def restored(self, task: Task) -> Task:
        others = {name: cell for name, cell in task.metadata.items() if name not in _OWN_COLUMNS}
        if not self.video_sound:
            task = replace(task, messages=map_media(task.messages, partial(replace, sound=False)))
        family = self.family or task.family
        return replace(task, family=family, metadata=others | self.metadata, raw_row=self.columns)


def scored_as(given: str | None, path: str | None) -> str | None:
    """The `data` choice that judges the rows at `path`: `given`, or else the first row's source."""
    if given or not path:
        return given
    place = Path(path).expanduser()
    # The table's reader says what is wrong with the file.
    with suppress(OSError, ValueError, RecursionError):
        if place.is_dir():
            place = min(place.glob("*.jsonl"), key=lambda file: ("train" not in file.name, file))
        with place.open("rb") as file:
            match json.loads(file.readline(MAX_ROW_CHARS)) if place.suffix == ".jsonl" else None:
                case {"omni_rl": {"data": str(name)}}:
                    return name
    return None


@cache
def installed_set(name: str) -> type[DataOptions] | None:
    """The options of `data=name`."""
    return next((each.load() for each in entry_points(group="omni_rl.data", name=name)), None)
