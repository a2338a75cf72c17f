"""`data=chat`: conversations with several clips a row, or none."""

from __future__ import annotations

from collections.abc import Collection

from omni_rl.core.answers import tagged_reply, tagged_span, without_thinking
from omni_rl.core.errors import BadRowError
from omni_rl.core.options import Options
from omni_rl.core.types import Message, Task
from omni_rl.data import choices, mcq
from omni_rl.data.messages import read_messages, read_reply, reply_text
from omni_rl.data.rows import Row, Table
from omni_rl.data.table_data import RowParser, TableDataOptions

USUAL_COLUMNS = {
    "id": mcq.USUAL_COLUMNS["id"],
    "messages": ["messages", "conversations conversation", "prompt", "query question"],
    "audio": ["audios audio", *mcq.USUAL_COLUMNS["audio"][1:2], "file_name"],
    "reply": ["completion response"],
    "answer": ["solution answer", "ground_truth"],
    "options": mcq.USUAL_COLUMNS["options"],
}
_UNREAD_MEDIA = ("image", "images", "video", "videos")


class ChatColumns(Options):
    """Columns whose names are not the usual ones."""

    id: str | None = None
    """Unique to each row. Without one, rows are numbered."""
    messages: str | None = None
    """A list of messages, or the user's text."""
    audio: str | None = None
    """The clips that the messages' <audio> tags stand for."""
    reply: str | None = None
    """The reply that SFT trains on, if it is not the last message."""
    answer: str | None = None
    """The gold answer. Without one, it is taken from the reply."""
    options: str | None = None
    """The options that the messages offer, for the official scoring rule."""


class ChatOptions(TableDataOptions):
    """Message rows as TRL and ms-swift write them."""

    columns: ChatColumns = ChatColumns()

    def expected_columns(self) -> Collection[str]:
        usual = [name for ranks in USUAL_COLUMNS.values() for name in " ".join(ranks).split()]
        return [*usual, *(name for _, name in self.columns if name)]

    def id_column(self, table: Table) -> str | None:
        return table.find("id", self.columns.id, USUAL_COLUMNS["id"])

    def row_parser(self, table: Table) -> RowParser:
        found = {role: table.find(role, name, USUAL_COLUMNS[role]) for role, name in self.columns}
        if not found["messages"]:
            raise table.missing("messages")

        def parse(row: Row, task_id: str) -> Task:
            if unread := [column for column in _UNREAD_MEDIA if row.get(column)]:
                raise BadRowError(f"it has `{unread[0]}`, and data=chat reads only audio and text.")
            messages = read_messages(row.get(found["messages"]), row, {"audio": found["audio"]})
            reply = read_reply(row.get(found["reply"]), row)
            if messages[-1].role == "assistant":
                if reply:
                    raise BadRowError(f"both the last message and `{found['reply']}` are replies.")
                messages, reply = messages[:-1], reply_text(messages[-1])
            if (system := row.text("system")) and messages[0].role != "system":
                messages = (Message("system", (system,)), *messages)
            options: tuple[str, ...] = ()
            if listed := row.get(found["options"]):
                options = choices.clean_options(choices.split_options(listed, "|"))
            answer = _gold(row.text(found["answer"]) or reply)
            return Task(
                id=task_id,
                messages=messages,
                answer=answer,
                options=options,
                demonstration=reply or (tagged_reply(answer) if answer else None),
                metadata=row.metadata([*found.values(), "system"]),
                origin=row.origin,
            )

        return parse


def _gold(text: str) -> str:
    span = tagged_span(text, "answer")
    return (without_thinking(text) if span is None else span).strip()
