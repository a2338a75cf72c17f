"""From judged replies to eval.json and predictions.json."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

from omni_rl.core.answers import is_correct, is_correct_official, tagged_span, without_thinking
from omni_rl.core.errors import UserError, did_you_mean
from omni_rl.core.files import write_atomically
from omni_rl.core.options import DataOptions
from omni_rl.core.types import Task

FORMAT_VERSION = 1
RULES: Mapping[str, Callable[[Task, str], bool]] = {
    "official": is_correct_official,
    "exact_alnum": is_correct,
}
USUAL_BREAKDOWNS = (
    "task",
    "difficulty",
    "sub-category",
    "category",
    "modality",
    "question_type",
    "source_dataset",
    "label",
)
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Reply:
    output: str  # the text that is judged
    reasoning: str | None = None
    truncated: bool = False
    verdict: bool | None = None  # the environment's own, for a task with no gold answer
    reward: float | None = None  # the environment's own
    metrics: Mapping[str, float] = field(default_factory=dict)  # the episode's counts

    @classmethod
    def from_response(cls, response: str) -> Reply:
        """The think block is set aside: it names wrong options, which the official rule fails."""
        return cls(without_thinking(response), tagged_span(response, "think"))


@dataclass(frozen=True)
class Answered:
    """A question and its replies. None stands for a reply that is missing."""

    task: Task
    replies: tuple[Reply | None, ...]
    silent: tuple[Reply | None, ...] = ()  # with the audio silenced

    @property
    def is_scored(self) -> bool:
        return bool(self.task.answer) or any(r and r.verdict is not None for r in self.replies)

    def verdicts(self, rule: str, silent: bool = False) -> list[bool]:
        def judge(reply: Reply) -> bool:
            if not self.task.answer or (rule == "environment" and reply.verdict is not None):
                return bool(reply.verdict)
            return RULES.get(rule, is_correct)(self.task, reply.output)

        return [r is not None and judge(r) for r in (self.silent if silent else self.replies)]


@dataclass(frozen=True)
class Scorecard:
    data: DataOptions
    rows: Sequence[Answered]
    by: Sequence[str] | None = None
    notes: Mapping[str, Any] = field(default_factory=dict)  # further entries of eval.json

    def summary(self) -> dict[str, Any]:
        """The content of eval.json."""
        rule = self.data.headline_rule
        # Where only the environment can judge, a row whose episodes all failed is still wrong.
        scored = [row for row in self.rows if row.is_scored or rule == "environment"]
        silenced = [row for row in scored if row.silent]
        replies = [reply for row in self.rows for reply in row.replies]
        rewards = [reply.reward for reply in replies if reply and reply.reward is not None]
        return {
            "format_version": FORMAT_VERSION,
            "data": self.data.plugin,
            **self.notes,
            "rule": rule,
            **_tally(scored, rule),
            "silent_accuracy": _tally(silenced, rule, silent=True)["accuracy"],
            "pass_at_k": _pass_at_ks([row.verdicts(rule) for row in scored]),
            "rules": {name: _tally(scored, name) for name in dict.fromkeys([*RULES, rule])},
            "by": {column: _breakdown(scored, column, rule) for column in self._columns()},
            "reward": fmean(rewards) if rewards else None,
            "metrics": _means([reply.metrics for reply in replies if reply]),
            "missing": replies.count(None) + sum(row.silent.count(None) for row in self.rows),
            "truncated": sum(reply.truncated for reply in replies if reply),
            "unscored": len(self.rows) - len(scored),
        }

    def predictions(self) -> list[dict[str, Any]]:
        """The content of predictions.json."""
        return [self._prediction(row) for row in self.rows]

    def _prediction(self, row: Answered) -> dict[str, Any]:
        task, rule = row.task, self.data.headline_rule
        # Empty rather than absent: MMAU's scorer would leave the row out of its denominator.
        first = row.replies[0] or Reply("")
        asked = next((m.text for m in reversed(task.messages) if m.role == "user"), "")
        entry = {"id": task.id, "question": asked, **task.metadata}
        entry |= {"id": task.id, "choices": list(task.options), "answer": task.answer}
        entry |= dict.fromkeys(["model_output", self.data.prediction_key], first.output)
        if first.reasoning is not None:
            entry["model_reasoning"] = first.reasoning
        entry["correct"] = row.verdicts(rule)[0] if row.is_scored else None
        if len(row.replies) > 1:
            entry["model_outputs"] = [reply and reply.output for reply in row.replies]
            entry["correct_samples"] = sum(row.verdicts(rule))
        if row.silent:
            entry["silent_output"] = row.silent[0] and row.silent[0].output
            entry["silent_correct"] = row.verdicts(rule, silent=True)[0] if row.is_scored else None
        if len(row.silent) > 1:
            entry["silent_outputs"] = [reply and reply.output for reply in row.silent]
        return entry

    def _columns(self) -> Sequence[str]:
        known = {column for row in self.rows for column in row.task.metadata}
        if self.by is None:
            return [column for column in USUAL_BREAKDOWNS if column in known]
        if unknown := [column for column in self.by if column not in known]:
            hint = did_you_mean(unknown[0], known) if known else "The rows have no other columns."
            raise UserError(f"eval.by names {unknown[0]}, which no row has. {hint}")
        return self.by


def without_media(task: Task) -> Task:
    """What scoring needs of a task, so that a whole set can stay in memory."""
    return replace(task, messages=tuple(replace(m, parts=(m.text,)) for m in task.messages))


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=2) + "\n")


def wilson_interval(correct: float, total: int) -> tuple[float, float]:
    """The 95% Wilson score interval, which holds near 0 and 1 and for few rows."""
    centre = (correct + _Z**2 / 2) / (total + _Z**2)
    half = _Z * math.sqrt(correct * (total - correct) / total + _Z**2 / 4) / (total + _Z**2)
    return centre - half if correct else 0.0, centre + half if correct < total else 1.0


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def _tally(rows: Sequence[Answered], rule: str, silent: bool = False) -> dict[str, Any]:
    """A question with several samples counts once, as the share of them that is correct."""
    correct = math.fsum(fmean(row.verdicts(rule, silent)) for row in rows)
    return {
        "accuracy": correct / len(rows) if rows else None,
        "correct": int(correct) if correct.is_integer() else correct,
        "total": len(rows),
        "interval": list(wilson_interval(correct, len(rows))) if rows else None,
    }


def _means(episodes: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = sorted({name for metrics in episodes for name in metrics})
    return {name: fmean(each[name] for each in episodes if name in each) for name in names}


def _pass_at_ks(verdicts: Sequence[Sequence[bool]]) -> dict[str, float]:
    if not verdicts:
        return {}
    most = min(map(len, verdicts))
    ks = sorted({most, *(2**power for power in range(most.bit_length()))})
    return {str(k): fmean(pass_at_k(len(v), sum(v), k) for v in verdicts) for k in ks}


def _breakdown(rows: Sequence[Answered], column: str, rule: str) -> dict[str, Any]:
    groups = defaultdict(list)
    for row in rows:
        value = row.task.metadata.get(column)
        names = value if isinstance(value, list) else ["(none)" if value is None else value]
        groups[", ".join(map(str, names))].append(row)
    return {name: _tally(groups[name], rule) for name in sorted(groups)}
