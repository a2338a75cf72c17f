"""What the data sets of conversations share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

from omni_rl.core.types import Kind, Message, Task
from omni_rl.data.context import PICTURE_COLUMNS, ContextColumns, ContextOptions, ExtraColumns
from omni_rl.data.messages import map_media, parse_messages, read_messages
from omni_rl.data.sets import mcq
from omni_rl.data.tables.rows import Row, Table
from omni_rl.data.written import COLUMN, Source


class ConversationColumns(ContextColumns):
    """Columns whose names are not the usual ones."""

    id: str | None = None
    """Unique to each row. Without one, rows are numbered."""
    messages: str | None = None
    """A list of messages, or the user's text."""
    audio: str | None = None
    """The clips that the messages' <audio> tags stand for."""
    image: str | None = None
    """The same for <image>."""
    video: str | None = None
    """The same for <video>."""


class ConversationOptions(ContextOptions):
    columns: ConversationColumns = ConversationColumns()
    video_sound: bool = True
    """A video brings its sound track, if it has one."""

    usual_columns = {
        "id": mcq.USUAL_COLUMNS["id"],
        "messages": [
            "messages",
            "conversations conversation",
            "prompt",
            "query question",
            "context instruction",
            "input",
        ],
        "audio": ["audios audio", *mcq.USUAL_COLUMNS["audio"][1:2], "file_name"],
        "image": PICTURE_COLUMNS["image"],
        "video": PICTURE_COLUMNS["video"],
    }

    def find_columns(self, table: Table) -> dict[str, str | None]:
        return {role: self.find_column(table, role) for role in self.usual_columns}

    def conversation(
        self, cell: Any, row: Row, found: Mapping[str, str | None], context: ExtraColumns
    ) -> tuple[Message, ...]:
        """The messages in `cell`, with the row's media."""
        if _has_media_tags(earlier := context.history(row)):
            turns = parse_messages(cell)
            turns = turns if isinstance(turns, list) else [{"role": "user", "content": cell}]
            cell = earlier + turns
        columns = {kind: found[kind] for kind in get_args(Kind)}
        messages = read_messages(cell, row, columns, self.trains_every_turn)
        sound = self.video_sound
        return map_media(messages, lambda m: replace(m, sound=sound) if m.kind == "video" else m)

    def with_context(self, task: Task, row: Row, context: ExtraColumns) -> Task:
        task = context.apply(task, row, with_history=not _has_media_tags(context.history(row)))
        return Source.of(row).restored(task) if context.has(COLUMN) else task


def _has_media_tags(history: list[Any]) -> bool:
    """Whether earlier turns take some of the row's clips, and so must be read with the others."""
    return bool(history) and any(f"<{kind}>" in str(history) for kind in get_args(Kind))
