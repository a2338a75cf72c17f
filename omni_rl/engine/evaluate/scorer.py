"""Applying the chosen metrics to replies: each row's counts, then scores with their intervals."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from omni_rl.core.options import DataOptions, MetricOptions, RewardOptions
from omni_rl.core.protocols import Counts, Metric
from omni_rl.core.types import Task
from omni_rl.data.provenance import voice_of
from omni_rl.engine.evaluate.replies import Reply, as_trajectory
from omni_rl.engine.rollout.plugin_calls import PluginCaller, SkippedCallError
from omni_rl.metrics.accuracy import AccuracyOptions
from omni_rl.metrics.mean import Mean, MeanReward
from omni_rl.scoring import statistics
from omni_rl.scoring.clusters import Clustering, Voice
from omni_rl.scoring.edits import EditCounter

Replies = tuple[Reply | None, ...]  # one for each sample; None is a reply that is missing


@dataclass(frozen=True)
class EvalRow:
    """One question, its replies, and each metric's counts, averaged over the samples."""

    index: int  # in the split
    voice: Voice
    task: Task  # without its media, so that a whole set fits in memory
    replies: Replies
    silent: Replies  # with the audio silenced; empty if that was not asked, or there is no audio
    counts: Mapping[str, Counts]  # by metric, for those that apply to the row
    silent_counts: Mapping[str, Counts]  # of the same metrics; `counts` if `silent` is empty
    failed_metrics: tuple[str, ...] = ()  # skipped by their `on_error`


@dataclass(frozen=True)
class Score:
    value: float
    interval: tuple[float, float]  # 95%
    silent: float | None  # over the same rows; None if no row was silenced
    rows: int
    terms: Mapping[str, Sequence[float]]  # by id; two evaluations are compared from these
    is_ratio: bool  # if so, any subset of the terms gives the score of those rows


class MetricScorer:
    def __init__(
        self,
        chosen: Mapping[str, MetricOptions | RewardOptions],
        data: DataOptions,
        rewards: Mapping[str, RewardOptions] | None = None,
        with_accuracy: bool = True,
    ) -> None:
        """`rewards` are those that the episodes come with, which need no second call."""
        self.chosen = chosen
        # Outside a mixture, eval.json and metrics.jsonl have accuracy whatever is chosen.
        self._options = {"accuracy": AccuracyOptions(), **chosen} if with_accuracy else chosen
        self._metrics: dict[str, Metric] = {}
        for name, options in self._options.items():
            if isinstance(options, MetricOptions):
                self._metrics[name] = options.build(data)
            else:
                is_logged = options == (rewards or {}).get(name)
                self._metrics[name] = MeanReward(options.build(), name if is_logged else None)
        self._caller = PluginCaller("metric", self._options)

    async def count(self, index: int, task: Task, replies: Replies, silent: Replies) -> EvalRow:
        counts, silent_counts, failed = {}, {}, []
        for name in self._metrics:
            try:
                if heard := await self._count(name, task, replies):
                    muted = await self._count(name, task.silenced(), silent) if silent else heard
                    # A row that cannot be judged in silence must not add to the gap.
                    counts[name], silent_counts[name] = heard, muted or heard
            except SkippedCallError:
                failed.append(name)
        messages = tuple(replace(m, parts=(m.text,)) for m in task.messages)
        text_only = replace(task, messages=messages, raw_row={})
        return EvalRow(
            index, voice_of(task), text_only, replies, silent, counts, silent_counts, tuple(failed)
        )

    def value(self, name: str, rows: Iterable[EvalRow]) -> float | None:
        """The metric over those of `rows` that it applies to; None if there is none."""
        counts = [row.counts[name] for row in rows if name in row.counts]
        return float(self._metrics[name].reduce(_totals(counts))) if counts else None

    def scores(self, rows: Sequence[EvalRow]) -> dict[str, Score]:
        """By metric, for those that apply to some row."""
        # In the order of their ids, so that rounding does not depend on the order of a file.
        rows = sorted(rows, key=lambda row: row.task.id)
        applicable = {name: [row for row in rows if name in row.counts] for name in self._metrics}
        return {name: self._score(name, each) for name, each in applicable.items() if each}

    def _score(self, name: str, rows: Sequence[EvalRow]) -> Score:
        metric, counts = self._metrics[name], [row.counts[name] for row in rows]
        value = float(metric.reduce(totals := _totals(counts)))
        clusters = clustering(rows).labels
        terms: statistics.Terms
        if isinstance(metric, EditCounter):
            terms = [(each["edits"], each["length"]) for each in counts]
            interval = statistics.rate_interval(terms, clusters)
        elif isinstance(metric, Mean):
            terms = [(each["sum"], each["rows"]) for each in counts]
            if all(_is_share_of_samples(name, row) for row in rows):
                interval = statistics.share_interval([each["sum"] for each in counts], clusters)
            else:
                interval = statistics.mean_interval(terms, clusters)
        else:
            terms = statistics.linear_terms(counts, totals, metric.reduce)
            interval = statistics.mean_interval(terms, clusters)
        silent = float(metric.reduce(_totals([row.silent_counts[name] for row in rows])))
        was_silenced = any(row.silent for row in rows)
        by_id = {row.task.id: term for row, term in zip(rows, terms, strict=True)}
        is_ratio = isinstance(metric, EditCounter | Mean)
        return Score(value, interval, silent if was_silenced else None, len(rows), by_id, is_ratio)

    async def _count(self, name: str, task: Task, replies: Replies) -> Counts | None:
        samples = []
        for reply in replies:
            count = partial(self._metrics[name].count, task, as_trajectory(task, reply))
            if counts := await self._caller.call(name, task, count, several=True):
                samples.append(counts)
        return {key: total / len(samples) for key, total in _totals(samples).items()} or None


def clustering(rows: Sequence[EvalRow]) -> Clustering:
    return Clustering.of([row.voice for row in rows])


def _totals(rows: Iterable[Counts]) -> dict[str, float]:
    columns = defaultdict(list)
    for row in rows:
        for name, count in row.items():
            columns[name].append(count)
    return {name: math.fsum(column) for name, column in columns.items()}


def _is_share_of_samples(name: str, row: EvalRow) -> bool:
    """Whether the row's value could come from replies that each scored 0 or 1."""
    right = row.counts[name]["sum"] * len(row.replies)
    return 0 <= right <= len(row.replies) and math.isclose(right, round(right))
