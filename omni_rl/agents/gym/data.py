"""`data=gym`: NeMo Gym's rows. They are posted to Gym as they are."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from omni_rl.core.errors import BadRowError, UserError
from omni_rl.core.types import Media, Task
from omni_rl.data.clips import read_clips
from omni_rl.data.messages import read_messages
from omni_rl.data.table_data import RowParser, TableDataOptions
from omni_rl.data.tables.rows import Row, Table, is_blank

REQUEST = "responses_create_params"  # the key of a row's first request to the policy
_AUDIO_KEYS = ("audio_data", "audio_path", "audio_paths")


class GymOptions(TableDataOptions):
    """JSON Lines rows for `env=nemo_gym`, each with a `responses_create_params`."""

    headline_rule = "environment"

    def id_column(self, table: Table) -> str | None:
        return None  # Gym's ids are for its verifiers, and repeat across environments

    def row_parser(self, table: Table) -> RowParser:
        if REQUEST not in table.columns:
            raise UserError(f"{table.name} has no `{REQUEST}`, so these are not Gym's rows.")
        return _parse


def _parse(row: Row, task_id: str) -> Task:
    """The task's messages are the row's first request, without its tools."""
    request = row.get(REQUEST)
    if not isinstance(request, dict):
        raise BadRowError(f"`{REQUEST}` must be an object.")
    items = request.get("input")
    if isinstance(items, list):
        # Keep only chat messages; Gym replays tool calls itself. Some environments also write the
        # first user message, so a row without one gets a placeholder.
        items = [item for item in items if not isinstance(item, dict) or _is_chat_message(item)]
        if not any(isinstance(item, dict) and item["role"] == "user" for item in items):
            items.append({"role": "user", "content": "..."})
    messages = list(read_messages(items, row, {}))
    clips, request = _audio(request, row)
    last = max(index for index, message in enumerate(messages) if message.role == "user")
    messages[last] = replace(messages[last], parts=(*clips, *messages[last].parts))
    return Task(
        task_id, tuple(messages), metadata={**row.values, REQUEST: request}, origin=row.origin
    )


def _is_chat_message(item: dict[str, Any]) -> bool:
    return "role" in item and not is_blank(item.get("content") or None)


def _audio(request: dict[str, Any], row: Row) -> tuple[list[Media], dict[str, Any]]:
    """The row's clips, and its request with absolute paths, as Gym's servers run elsewhere."""
    metadata = request.get("metadata")
    if not isinstance(metadata, dict) or not (keys := [k for k in _AUDIO_KEYS if metadata.get(k)]):
        return [], request
    if len(keys) > 1:
        raise BadRowError(f"it has both {keys[0]} and {keys[1]}. Gym takes one.")
    clips = read_clips(metadata[keys[0]], row)
    paths = [str(clip) for clip in clips]
    found = {"audio_data": metadata[keys[0]], "audio_path": paths[0], "audio_paths": paths}
    return clips, {**request, "metadata": {**metadata, keys[0]: found[keys[0]]}}
