"""Reading the file of replies that `score` judges."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from omni_rl.core.errors import BadRowError, UserError
from omni_rl.data.tables.json_cells import parse_cell
from omni_rl.data.tables.rows import Row, column_key
from omni_rl.data.tables.tables import read_table
from omni_rl.data.tables.text_files import EncodingError
from omni_rl.engine.evaluate.replies import Reply
from omni_rl.engine.evaluate.scorer import CONTROLS, HEARD, Replies

# The others are the names that MMAU's README, MMAR and MMSU use.
_OUTPUT_COLUMNS = ("model_output", "model_prediction", "answer_prediction", "response")


def read_predictions(path: Path, encoding: str = "utf-8") -> dict[str, dict[str, Replies]]:
    """By id, the replies to the row as it is, and to each control."""
    if not path.is_file():
        raise UserError(f"predictions={path} is not a file.")
    try:
        table = read_table(
            [path], path.parent, encoding=encoding, expected=["id", *_OUTPUT_COLUMNS]
        )
    except EncodingError as error:
        raise EncodingError(error.cause, "predictions_encoding") from None
    present = set(map(column_key, table.columns))
    column = next((name for name in _OUTPUT_COLUMNS if column_key(name) in present), None)
    if column is None or "id" not in present:
        raise UserError(
            f"Each row of {path} needs `id` and `model_output`. It has: {', '.join(table.columns)}."
        )
    predictions: dict[str, dict[str, Replies]] = {}
    for index in range(table.length):
        row = table.read(index)
        try:
            if not (task_id := row.text("id")):
                raise BadRowError("`id` is blank.")
            if task_id in predictions:
                raise BadRowError(
                    f"a duplicate id, {task_id}. For several samples, make `model_output` a list."
                )
            heard = _restored(_replies(row, "model_outputs", column), _list(row, "episodes"))
            predictions[task_id] = {HEARD: heard or (None,)}
            for way in CONTROLS:
                replies = _replies(row, f"{way}_outputs", f"{way}_output")
                predictions[task_id][way] = _restored(replies, _list(row, f"{way}_episodes"))
        except BadRowError as error:
            raise UserError(f"{row.origin}: {error}") from None
    return predictions


def _list(row: Row, column: str) -> Any:
    """A CSV file holds a list as its text."""
    return parse_cell(row.get(column) or None, f"`{column}`")


def _replies(row: Row, several: str, column: str) -> Replies:
    """From the column `several`, or else `column`. An empty text is a reply; null is none."""
    cell = _list(row, several) or row.values.get(column, row.get(column))
    outputs = cell if isinstance(cell, list) else [] if cell is None else [cell]
    if any(isinstance(output, list | dict) for output in outputs):
        raise BadRowError(f"`{column}` must be text, or a list of texts.")
    return tuple(None if output is None else Reply.from_response(str(output)) for output in outputs)


def _restored(replies: Replies, episodes: Any) -> Replies:
    """With the thoughts and verdicts that `eval` wrote beside them, unless they were edited."""
    if not isinstance(episodes, list) or len(episodes) != len(replies):
        return replies
    restored = list(replies)
    for sample, (reply, episode) in enumerate(zip(replies, episodes, strict=True)):
        match episode:
            case {"response": str(text), "verdict": verdict, "truncated": bool(truncated)}:
                whole = Reply.from_response(text)
                if reply and whole.output == reply.output:
                    restored[sample] = replace(whole, verdict=verdict, truncated=truncated)
    return tuple(restored)
