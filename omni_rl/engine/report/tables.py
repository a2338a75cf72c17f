"""The tables that compare runs, as text for both the page and the terminal."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from omni_rl.engine.report.folders import Evaluation, Training
from omni_rl.engine.report.paired import paired_difference

MAX_ROWS = 60  # of a breakdown
_RECENT_STEPS = 10
_MISSING = "-"


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def summary_tables(runs: Sequence[Training | Evaluation]) -> list[Table]:
    evaluations = [run for run in runs if isinstance(run, Evaluation)]
    tables = [
        _training([run for run in runs if isinstance(run, Training)]),
        _evaluation(evaluations),
        _differences(evaluations),
    ]
    return [table for table in tables if table.rows or table.note]


def breakdown_tables(runs: Sequence[Evaluation]) -> Iterator[Table]:
    for column in dict.fromkeys(column for run in runs for column in run.scores.get("by", {})):
        found = [run.scores.get("by", {}).get(column, {}) for run in runs]
        values = list(dict.fromkeys(value for each in found for value in each))
        rows = [[value, *(_share(each.get(value)) for each in found)] for value in values]
        note = f"The first {MAX_ROWS} of {len(rows)}." if len(rows) > MAX_ROWS else ""
        yield Table(f"By {column}", [column, *(run.name for run in runs)], rows[:MAX_ROWS], note)


def options_table(runs: Sequence[Training | Evaluation]) -> Table:
    """All options of one run, or those that differ between several."""
    configs = [dict(_flatten(run.config)) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config if key != "id")
    rows = [[key, *(config.get(key, _MISSING) for config in configs)] for key in keys]
    header = ["option", *(run.name for run in runs)]
    if len(runs) == 1:
        return Table("Options", header, rows)
    return Table("Options that differ", header, [row for row in rows if len(set(row[1:])) > 1])


def _training(runs: Sequence[Training]) -> Table:
    rows = []
    for run in runs:
        for prefix in run.validation_sets or [""]:
            heard = run.curves.get(f"{prefix}/accuracy", {})
            last = max(heard, default=-1)
            name = f"{run.name} ({prefix[4:]})" if prefix[4:] else run.name
            accuracies = (
                heard.get(0),
                max(heard.values(), default=None),
                heard.get(last),
                run.curves.get(f"{prefix}/silent_accuracy", {}).get(last),
            )
            recent = (_recent(run, metric) for metric in ("reward/mean", "loss"))
            rows.append([name, f"{run.steps:,}", *recent, *map(_percent, accuracies)])
    header = ["run", "steps", "reward", "loss", "start", "best", "last", "silenced"]
    note = (
        f"Reward and loss are means of the last {_RECENT_STEPS} steps. Percentages are validation "
        "accuracy; silenced is the last validation without its sound."
    )
    return Table("Training", header, rows, note if rows else "")


def _evaluation(runs: Sequence[Evaluation]) -> Table:
    rows = []
    for run in runs:
        scores = run.scores
        interval = " to ".join(map(_percent, scores.get("interval") or [None]))
        silent = _percent(scores.get("silent_accuracy"))
        rows.append([run.name, scores.get("rule", _MISSING), _share(scores), interval, silent])
    return Table("Evaluation", ["run", "rule", "accuracy", "95% interval", "silenced"], rows)


def _differences(runs: Sequence[Evaluation]) -> Table:
    """Each evaluation against the first one of the same questions."""
    sets: dict[frozenset[tuple[str, str]], list[Evaluation]] = {}
    for run in runs:
        # Ids alone would pair two sets that both number their rows.
        questions = frozenset((key, str(run.predictions[key]["answer"])) for key in _verdicts(run))
        if questions:
            sets.setdefault(questions, []).append(run)
    rows = []
    for first, *others in sets.values():
        for other in others:
            paired = paired_difference(_verdicts(first), _verdicts(other))
            names = f"{other.name} minus {first.name}"
            rows.append([names, str(paired), str(paired.gained), str(paired.lost)])
    note = "Question by question. An interval that includes 0 does not show that either is better."
    if any("model_outputs" in row for run in runs for row in run.predictions.values()):
        note += " Only each question's first sample is compared."
    if not rows:
        note = "No two of these have predictions for the same questions." if len(runs) > 1 else ""
    return Table("Difference", ["runs", "paired difference", "gained", "lost"], rows, note)


def _verdicts(run: Evaluation) -> dict[str, bool]:
    """A row without a gold answer has no verdict."""
    rows = run.predictions.items()
    return {key: row["correct"] for key, row in rows if row.get("correct") is not None}


def _recent(run: Training, metric: str) -> str:
    values = list(run.curves.get(metric, {}).values())[-_RECENT_STEPS:]
    return f"{fmean(values):.3g}" if values else _MISSING


def _percent(share: float | None) -> str:
    return _MISSING if share is None else f"{share:.1%}"


def _share(score: Mapping[str, Any] | None) -> str:
    if score is None:
        return _MISSING
    return f"{_percent(score['accuracy'])} ({score['correct']:g}/{score['total']})"


def _flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield (
                f"{prefix}{key}",
                value if isinstance(value, str) else json.dumps(value, default=str),
            )
