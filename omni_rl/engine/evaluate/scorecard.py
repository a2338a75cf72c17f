"""From scored rows to the files of an evaluation: eval.json, predictions.json and the rest."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import fsum
from pathlib import Path
from statistics import fmean
from typing import Any

from omni_rl.core.errors import UserError, did_you_mean
from omni_rl.core.files import write_atomically, write_json
from omni_rl.core.options import DataOptions
from omni_rl.core.types import Task
from omni_rl.engine.evaluate.replies import Reply, as_trajectory, digest
from omni_rl.engine.evaluate.scorer import EvalRow, MetricScorer, Replies, Score, clustering
from omni_rl.engine.evaluate.worst import worst_replies
from omni_rl.engine.report.folders import PAIRING_FILE
from omni_rl.engine.report.samples import MAX_MISTAKES
from omni_rl.engine.rollout.episodes import means
from omni_rl.engine.upgrade import FORMAT_VERSION
from omni_rl.metrics.accuracy import Accuracy
from omni_rl.scoring.statistics import pass_at_k, share_interval

USUAL_BREAKDOWNS = (
    *("task", "difficulty", "sub-category", "category", "modality", "question_type"),
    *("source_dataset", "label", "language", "speaker"),
)


@dataclass(frozen=True)
class Scorecard:
    data: DataOptions
    scorer: MetricScorer
    rows: Sequence[EvalRow]
    by: Sequence[str] | None = None
    notes: Mapping[str, Any] = field(default_factory=dict)  # further entries of eval.json

    def write(self, folder: Path, read: Callable[[int], Task], predictions: bool = True) -> None:
        """`read` gives the task of a row's index, with its media."""
        files = {
            "predictions.json": [self._prediction(row) for row in self.rows],
            "worst.json": {"replies": worst_replies(self.rows, self.scorer, read, MAX_MISTAKES)},
            "eval.json": self.summary,
        }
        # Without indentation, which would give each number a line.
        write_atomically(folder / PAIRING_FILE, json.dumps(self._pairing()))
        for name, content in files.items():
            if predictions or name != "predictions.json":
                write_json(folder / name, content)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of eval.json."""
        scored = [row for row in self.rows if "accuracy" in row.counts]
        replies = [reply for row in self.rows for reply in row.replies]
        rewards = [reply.reward for reply in replies if reply and reply.reward is not None]
        judged = [row for row in self.rows if _is_judged(row)]
        by_text = ("official", getattr(self.data, "own_rule", "exact_alnum"))
        rules = {name: Accuracy.of(self.data, name) for name in by_text}
        rules[self._rule] = self._accuracy
        clusters = clustering([row for row in self.rows if row.counts])
        return {
            "format_version": FORMAT_VERSION,
            "data": self.data.plugin,
            **self.notes,
            "scores": {name: self._entry(name) for name in self.scorer.chosen},
            "resampled": {"unit": clusters.unit, "count": clusters.count, "only": clusters.only},
            "rule": self._rule,
            **_tally(scored, self._accuracy),
            "silent_accuracy": self._scores["accuracy"].silent if scored else None,
            "chance": chance([row.task for row in scored]),
            "pass_at_k": _pass_at_ks(
                [_verdicts(r.task, r.replies, self._accuracy) for r in scored]
            ),
            "rules": {name: _tally(judged, rule) for name, rule in rules.items()},
            "by": {column: self._breakdown(column) for column in self._columns()},
            "reward": fmean(rewards) if rewards else None,
            "metrics": means([reply.metrics for reply in replies if reply]),
            "missing": replies.count(None) + sum(row.silent.count(None) for row in self.rows),
            "truncated": sum(reply.truncated for reply in replies if reply),
            "no_option": sum(self._names_no_option(r.task, x) for r in judged for x in r.replies),
            "unscored": len(self.rows) - len(judged),
            "malformed": len(judged) - len(scored),
            "malformed_replies": sum(
                self._accuracy.verdict(row.task, as_trajectory(row.task, reply)) is None
                for row in judged
                if row.task.answer
                for reply in row.replies
            ),
        }

    @cached_property
    def _scores(self) -> dict[str, Score]:
        return self.scorer.scores(self.rows)

    @property
    def _chosen_scores(self) -> list[str]:
        return [name for name in self.scorer.chosen if name in self._scores]

    @property
    def _accuracy(self) -> Accuracy:
        return Accuracy.of(self.data)

    @cached_property
    def _rule(self) -> str:
        """An environment that departs from `exact_alnum` has the last word."""
        replies = (reply for row in self.rows if row.task.answer for reply in row.replies)
        departs = any(reply and reply.verdict is not None for reply in replies)
        rule = self.data.headline_rule
        return "environment" if departs and rule == "exact_alnum" else rule

    def _names_no_option(self, task: Task, reply: Reply | None) -> bool:
        return reply is not None and self._has_options(task) and not self._named(task, reply)

    def _has_options(self, task: Task) -> bool:
        return bool(task.options and task.answer) and self._rule != "environment"

    def _named(self, task: Task, reply: Reply | None) -> str | None:
        """The option that would have to be the gold for the reply to be right."""
        golds = (task, *(replace(task, answer=each, references=()) for each in task.options))
        rules = [self._accuracy]
        if "choice" in (*self.scorer.chosen, getattr(self.data, "own_rule", None)):
            rules.append(Accuracy.of(self.data, "choice"))
        named = (g.answer for rule in rules for g in golds if _verdicts(g, (reply,), rule)[0])
        return next(named, None)

    def _entry(self, name: str) -> dict[str, Any]:
        score, options = self._scores.get(name), self.scorer.chosen[name]
        return {
            "value": score and score.value,
            "interval": score and list(score.interval),
            "silent": score and score.silent,
            "rows": score.rows if score else 0,
            "failed": sum(name in row.failed_metrics for row in self.rows),
            "higher_is_better": getattr(options, "higher_is_better", True),
            "percent": getattr(options, "percent", False),
        }

    def _pairing(self) -> dict[str, Any]:
        """What the report needs to compare this evaluation with another."""
        scores = {}
        for name in self._chosen_scores:
            options = self.scorer.chosen[name].model_dump_json(
                exclude={"timeout", "on_error", "weight", "percent", "higher_is_better"}
            )
            score = self._scores[name]
            scores[name] = {
                "options": digest(options),
                "is_ratio": score.is_ratio,
                "terms": score.terms,
            }
        return {"voices": {row.task.id: row.voice for row in self.rows}, "scores": scores}

    def _prediction(self, row: EvalRow) -> dict[str, Any]:
        task, is_scored = row.task, _is_judged(row)
        heard, silent = (
            _verdicts(task, each, self._accuracy) for each in (row.replies, row.silent)
        )
        # Empty rather than absent: MMAU's scorer would leave the row out of its denominator.
        first = row.replies[0] or Reply("")
        asked = next((m.text for m in reversed(task.messages) if m.role == "user"), "")
        entry = {"id": task.id, "question": asked, **task.metadata}
        entry |= {"id": task.id, "choices": list(task.options), "answer": task.answer}
        entry |= dict.fromkeys(["model_output", self.data.prediction_key], first.output)
        if first.reasoning is not None:
            entry["model_reasoning"] = first.reasoning
        entry["correct"] = heard[0] if is_scored else None
        if self._has_options(task):
            entry["named_option"] = self._named(task, row.replies[0])
        entry["scores"] = {name: self.scorer.value(name, [row]) for name in self.scorer.chosen}
        if len(row.replies) > 1:
            entry["model_outputs"] = [reply and reply.output for reply in row.replies]
            entry["correct_samples"] = sum(heard)
        if row.silent:
            entry["silent_output"] = row.silent[0] and row.silent[0].output
            entry["silent_correct"] = silent[0] if is_scored else None
        if len(row.silent) > 1:
            entry["silent_outputs"] = [reply and reply.output for reply in row.silent]
        return entry | _episodes("episodes", row.replies) | _episodes("silent_episodes", row.silent)

    def _columns(self) -> Sequence[str]:
        known = {column for row in self.rows for column in row.task.metadata}
        if self.by is None:
            usual = dict.fromkeys([*getattr(self.data, "breakdowns", ()), *USUAL_BREAKDOWNS])
            return [column for column in usual if column in known]
        if unknown := [column for column in self.by if column not in known]:
            hint = did_you_mean(unknown[0], known) if known else "The rows have no other columns."
            raise UserError(f"eval.by names {unknown[0]}, which no row has. {hint}")
        return self.by

    def _breakdown(self, column: str) -> dict[str, Any]:
        groups = defaultdict(list)
        for row in (row for row in self.rows if row.counts):
            value = row.task.metadata.get(column)
            names = value if isinstance(value, list) else ["(none)" if value is None else value]
            groups[", ".join(map(str, names))].append(row)
        return {
            label: {
                **_tally([row for row in rows if "accuracy" in row.counts], self._accuracy),
                "scores": {name: self.scorer.value(name, rows) for name in self.scorer.chosen},
            }
            for label, rows in sorted(groups.items())
        }


def _episodes(key: str, replies: Replies) -> dict[str, Any]:
    """What `score` needs besides the outputs to give the same numbers, if it needs anything."""
    if all(
        r is None or (r.text, r.verdict, r.truncated) == (r.output, None, False) for r in replies
    ):
        return {}
    return {
        key: [
            reply
            and {"response": reply.text, "verdict": reply.verdict, "truncated": reply.truncated}
            for reply in replies
        ]
    }


def _is_judged(row: EvalRow) -> bool:
    return bool(row.task.answer) or "accuracy" in row.counts


def _verdicts(task: Task, replies: Replies, rule: Accuracy) -> list[bool]:
    return [bool(rule.verdict(task, as_trajectory(task, reply))) for reply in replies]


def _tally(rows: Sequence[EvalRow], rule: Accuracy) -> dict[str, Any]:
    """A question with several samples counts once, as the share of them that is correct."""
    shares, counted = [], []
    for row in sorted(rows, key=lambda row: row.task.id):  # as `MetricScorer.scores` has them
        verdicts = [rule.verdict(row.task, as_trajectory(row.task, each)) for each in row.replies]
        # With a gold answer, None is a reply that the rule leaves out.
        if kept := [bool(each) for each in verdicts if each is not None or not row.task.answer]:
            shares.append(fmean(kept))
            counted.append(row)
    correct, total = fsum(shares), len(shares)
    return {
        "accuracy": correct / total if total else None,
        "correct": int(correct) if correct.is_integer() else correct,
        "total": total,
        "interval": list(share_interval(shares, clustering(counted).labels)) if total else None,
    }


def chance(tasks: Sequence[Task]) -> float | None:
    """The accuracy of guessing among the options. An open question cannot be guessed."""
    if not any(task.options for task in tasks):
        return None
    return fmean(task.options.count(task.answer) / (len(task.options) or 1) for task in tasks)


def _pass_at_ks(verdicts: Sequence[Sequence[bool]]) -> dict[str, float]:
    if not verdicts:
        return {}
    most = min(map(len, verdicts))
    ks = sorted({most, *(2**power for power in range(most.bit_length()))})
    return {str(k): fmean(pass_at_k(len(v), sum(v), k) for v in verdicts) for k in ks}
