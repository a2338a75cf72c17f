"""`score`: judge a file of predictions, with no model, audio or torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from omni_rl.core.errors import BadRowError, UserError
from omni_rl.core.files import read_json
from omni_rl.core.options import DataOptions
from omni_rl.data.rows import Row, column_key
from omni_rl.data.tables import read_table
from omni_rl.engine.bad_rows import skip_or_raise
from omni_rl.engine.eval_options import ScoreOptions
from omni_rl.engine.eval_rows import select_rows
from omni_rl.engine.score_text import describe
from omni_rl.engine.scorecard import Answered, Reply, Scorecard, without_media, write_json

# `model_prediction` is the name in MMAU's README.
_OUTPUT_COLUMNS = ("model_output", "model_prediction", "answer_prediction")
Replies = tuple[Reply | None, ...]


def score(options: ScoreOptions) -> None:
    data, source = options.data, options.predictions
    predictions = _read_predictions(source)
    split, tasks = select_rows(data, options.eval.split, strict=False)
    rows, skipped, matched = [], 0, 0
    samples = max(len(replies) for replies, _ in predictions.values())
    for index in range(len(tasks)):
        try:
            task = tasks[index]
        except BadRowError as error:
            skip_or_raise(error, data)
            skipped += 1
            continue
        matched += task.id in predictions
        replies, silent = predictions.get(task.id, ((), ()))
        padding = (None,) * (samples - len(replies))
        rows.append(Answered(without_media(task), replies + padding, silent))
    if not matched:
        example = f" such as {rows[0].task.id!r}" if rows else ""
        raise UserError(
            f"No id in {source}, such as {next(iter(predictions))!r}, is among the ids{example} of "
            f"data={data.plugin}, split {split}. Check data.path and eval.split."
        )
    notes = {"predictions": str(source), "split": split, "skipped": skipped}
    notes["unmatched"] = len(predictions) - matched
    card = Scorecard(data, rows, options.eval.by, notes)
    summary = card.summary()
    folder = options.run.dir or _default_folder(data, source)
    _write(folder, source, card, summary)
    print(f"{describe(summary)}\nWrote {folder / 'eval.json'}")


def _default_folder(data: DataOptions, source: Path) -> Path:
    return Path("runs", f"score-{data.plugin}-{source.resolve().parent.name}-{source.stem}")


def _write(folder: Path, source: Path, card: Scorecard, summary: dict[str, Any]) -> None:
    """An earlier score is replaced. Replies that took a model to make never are."""
    target, earlier = folder / "predictions.json", folder / "eval.json"
    is_source = target.exists() and target.samefile(source)
    if target.exists() and not is_source:
        origin = read_json(earlier).get("predictions") if earlier.exists() else None
        if origin is None or Path(origin).resolve() == target.resolve():
            raise UserError(f"run.dir={folder} holds other predictions. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    write_json(earlier, summary)
    if not is_source:
        write_json(target, card.predictions())


def _read_predictions(path: Path) -> dict[str, tuple[Replies, Replies]]:
    """By id, the replies, and those given with the audio silenced."""
    if not path.is_file():
        raise UserError(f"predictions={path} is not a file.")
    table = read_table([path], path.parent, expected=["id", *_OUTPUT_COLUMNS])
    present = set(map(column_key, table.columns))
    column = next((name for name in _OUTPUT_COLUMNS if column_key(name) in present), None)
    if column is None or "id" not in present:
        raise UserError(
            f"Each row of {path} needs `id` and `model_output`. It has: {', '.join(table.columns)}."
        )
    predictions: dict[str, tuple[Replies, Replies]] = {}
    for index in range(table.length):
        row = table.read(index)
        try:
            if not (task_id := row.text("id")):
                raise BadRowError("`id` is blank.")
            if task_id in predictions:
                raise BadRowError(
                    f"a duplicate id, {task_id}. For several samples, make `model_output` a list."
                )
            replies = _replies(row, "model_outputs") or _replies(row, column)
            silent = _replies(row, "silent_outputs") or _replies(row, "silent_output")
            predictions[task_id] = replies or (None,), silent
        except BadRowError as error:
            raise UserError(f"{row.origin}: {error}") from None
    return predictions


def _replies(row: Row, column: str) -> Replies:
    """The text exactly as given, as an official scorer would see it. An empty one is a reply."""
    cell = row.values.get(column, row.get(column))
    outputs = cell if isinstance(cell, list) else [] if cell is None else [cell]
    if any(isinstance(output, list | dict) for output in outputs):
        raise BadRowError(f"`{column}` must be text, or a list of texts.")
    return tuple(None if output is None else Reply(str(output)) for output in outputs)
