"""Reading conversations as TRL, ms-swift, ShareGPT and the OpenAI API write them."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from omni_rl.core.errors import BadRowError
from omni_rl.core.types import Kind, Media, Message, Role
from omni_rl.data.clips import decode_base64, read_clip, read_clips
from omni_rl.data.json_cells import parse_json
from omni_rl.data.rows import Row, brief, cell_text

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
    "tool_response": "tool",
}


def read_messages(cell: Any, row: Row, media: Mapping[Kind, str | None]) -> tuple[Message, ...]:
    """The conversation in `cell`: a list of messages, or one user's text.

    `media` has the kinds that are allowed, each with the column of its clips, if any. Those clips
    fill the `<audio>` tags and empty audio parts in order. With none to fill, they go in front of
    the first user message.
    """
    if isinstance(cell := listed(cell), str):
        cell = [{"role": "user", "content": cell}]
    if not isinstance(cell, list) or not cell:
        raise BadRowError(f"the messages must be a list, not {brief(repr(cell))}.")
    given = {kind: read_clips(row.get(column), row, kind) for kind, column in media.items()}
    waiting = {kind: deque(clips) for kind, clips in given.items()}
    messages = [_message(item, row, waiting) for item in cell]
    first_user = next((i for i, message in enumerate(messages) if message.role == "user"), None)
    if first_user is None:
        raise BadRowError("the conversation has no user message.")
    for kind, left in waiting.items():
        placed = [clip for message in messages for clip in message.media if clip.kind == kind]
        if left and not placed:
            first = messages[first_user]
            messages[first_user] = replace(first, parts=(*left, *first.parts))
        elif left and placed != given[kind]:  # a column may repeat what the parts hold
            raise BadRowError(
                f"`{media[kind]}` has {len(given[kind])} clips, but the messages have a place "
                f"for {len(given[kind]) - len(left)}."
            )
    return tuple(messages)


def listed(cell: Any) -> Any:
    """Messages that a text cell holds as JSON, as in a CSV file. Other JSON is text."""
    keys = r'"(role|content|from|value|rank|completion)"'
    is_json = isinstance(cell, str) and re.match(rf"\s*\[\s*\{{\s*{keys}", cell, re.IGNORECASE)
    return parse_json(cell) if is_json else cell


def read_reply(cell: Any, row: Row) -> str:
    """The text of a reply given as a string, a message, or a list of one message."""
    if isinstance(cell := listed(cell), list) and len(cell) == 1:
        cell = cell[0]
    if not isinstance(cell, dict):
        return cell_text(cell, "the reply", strip=False)
    return reply_text(_message(cell, row, {}))


def reply_text(message: Message) -> str:
    if message.role != "assistant" or message.media:
        raise BadRowError("the reply must be an assistant message of text alone.")
    return message.text


def _message(item: Any, row: Row, waiting: Mapping[Kind, deque[Media]]) -> Message:
    if not isinstance(item, dict):
        raise BadRowError(f"a message needs a role and content, not {brief(repr(item))}.")
    fields = Row(item, row.origin, row.folders)
    name = fields.text("role") or fields.text("from")
    if (role := _ROLES.get(name.lower())) is None:
        raise BadRowError(f"the role {brief(name)!r} is not system, user, assistant or tool.")
    if fields.get("tool_calls"):
        raise BadRowError("`tool_calls` is not read. Write the call into the message's text.")
    content = fields.get("content")
    content = fields.get("value") if content is None else content
    if content is None or content == []:
        if role == "system":
            return Message(role, ("",))
        raise BadRowError(f"a message from the {role} has no content.")
    items = content if isinstance(content, list) else [content]
    return Message(role, tuple(part for item in items for part in _parts(item, row, waiting)))


def _parts(item: Any, row: Row, waiting: Mapping[Kind, deque[Media]]) -> Sequence[str | Media]:
    if not isinstance(item, dict):
        return _split_tags(cell_text(item, "a message", strip=False), waiting)
    fields = Row(item, row.origin, row.folders)
    part_type = fields.text("type").lower()
    if part_type in ("text", "input_text", "output_text"):
        text = item.get("text", fields.get("text"))  # `get` alone takes a line break for blank
        if text is None:
            raise BadRowError("a part of type 'text' has no `text`.")
        return [cell_text(text, "a text part", strip=False)]
    name = part_type.removeprefix("input_").removesuffix("_url")
    if (kind := next((kind for kind in waiting if kind == name), None)) is None:
        raise BadRowError(f"a part of type {brief(part_type)!r} cannot be used here.")
    for key in (part_type, kind, f"{kind}_url", "path", "url"):
        match fields.get(key):
            case None:
                continue
            case {"data": str(encoded)}:
                return [Media(decode_base64(encoded), kind)]
            case source:
                return [read_clip(source, row, kind)]
    return [_next_clip(kind, waiting)]


def _split_tags(text: str, waiting: Mapping[Kind, deque[Media]]) -> list[str | Media]:
    tags = {f"<{kind}>": kind for kind in waiting}
    if "image" in waiting:
        text = re.sub(r"<image_\d+>", "<image>", text)  # as MMPR numbers them
    pieces = re.split(f"({'|'.join(tags)})", text) if tags else [text]
    return [_next_clip(tags[p], waiting) if p in tags else p for p in pieces if p]


def _next_clip(kind: Kind, waiting: Mapping[Kind, deque[Media]]) -> Media:
    if not waiting[kind]:
        raise BadRowError(
            f"the messages have more places for {kind} than the row has clips. "
            f"If the clips' column has an unusual name, set data.columns.{kind}."
        )
    return waiting[kind].popleft()
