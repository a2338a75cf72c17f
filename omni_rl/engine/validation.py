"""Scoring the held-out rows, once as they are and once with their audio silenced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch

from omni_rl.core.objective import count_denominator
from omni_rl.core.options import Source
from omni_rl.core.protocols import Learner, Loss
from omni_rl.core.types import Example, Group, SamplingParams, Task, Trajectory
from omni_rl.engine.episodes import Episodes
from omni_rl.engine.feed import Rows
from omni_rl.engine.options import TrainOptions
from omni_rl.engine.parts import Parts
from omni_rl.engine.sources import given_examples, group_metrics
from omni_rl.engine.updates import with_logprobs
from omni_rl.learners.micro_batches import loss_input
from omni_rl.models.base import Model
from omni_rl.models.head import Scores

_CHUNK = 128  # rows in memory at once
_SAMPLES = 8  # answers kept for the report and the trackers


@dataclass(frozen=True)
class Answer:
    task: Task
    heard: Trajectory
    silent: Trajectory | None


@dataclass(frozen=True)
class Validation:
    metrics: Mapping[str, float]
    samples: Sequence[Answer] = ()

    def score(self, source: Source) -> float | None:
        """What ranks checkpoints: accuracy or else reward, and for given replies, the loss."""
        ranks = {"/accuracy": 1, "/reward/mean": 1} if source == "rollouts" else {"/loss": -1}
        for suffix, sign in ranks.items():
            if values := [value for name, value in self.metrics.items() if name.endswith(suffix)]:
                return sign * fmean(values)
        return None


def _go_on() -> None:
    pass


def validate(
    options: TrainOptions, parts: Parts, step: int, may_stop: Callable[[], None] = _go_on
) -> Validation:
    """Every validation set, with `step`'s weights. `may_stop` is called before each few rows."""
    source, limit = options.algo.source, options.sampler.max_new_tokens
    metrics: dict[str, float] = {}
    samples: list[Answer] = []
    for name, rows in parts.validation.items():
        may_stop()
        results = []
        if source != "pairs":
            parts.publish(step)
            answers = validate_answers(rows, parts.episodes, limit, may_stop=may_stop)
            results.append(parts.loop.run(answers))
        if source != "rollouts":
            loss = parts.algo.objective(parts.loss)
            results.append(validate_loss(rows, parts.model, parts.workers.learner, loss, may_stop))
        prefix = "val" if len(parts.validation) == 1 else f"val/{name}"
        for result in results:
            metrics |= {f"{prefix}/{key}": value for key, value in result.metrics.items()}
            samples += result.samples
    return Validation(metrics, samples)


async def validate_answers(
    rows: Rows,
    episodes: Episodes,
    max_new_tokens: int,
    control: bool = True,
    may_stop: Callable[[], None] = _go_on,
) -> Validation:
    """Greedy accuracy, and with `control` that in silence. A failed episode counts as wrong."""
    params = SamplingParams(max_new_tokens, temperature=0.0)
    samples: list[Answer] = []
    outcomes: list[Group] = []  # without messages, whose clips would stay in memory
    counts: Counter[str] = Counter()
    for chunk in rows.chunks(_CHUNK):
        may_stop()
        tasks = [row.task for row in chunk]
        heard = await episodes.groups(tasks, 1, params)
        muted = {i: task.silenced() for i, task in enumerate(tasks) if control and task.audible}
        groups = await episodes.groups(list(muted.values()), 1, params)
        silent = {i: group.trajectories[0] for i, group in zip(muted, groups, strict=True)}
        for index, group in enumerate(heard):
            task, (trajectory,) = group.task, group.trajectories
            answer = Answer(task, trajectory, silent.get(index))
            if len(samples) < _SAMPLES:
                samples.append(answer)
            outcomes.append(Group(Task(task.id, ()), (replace(trajectory, messages=()),)))
            counts["silenced"] += index in silent
            judged = trajectory.correct is not None or rows.data.headline_rule == "environment"
            if task.answer or judged:
                counts["graded"] += 1
                counts["accuracy"] += bool(trajectory.correct)
                counts["silent_accuracy"] += bool((answer.silent or trajectory).correct)
    means = group_metrics(outcomes)
    metrics = {name: means[name] for name in means.keys() - {"accuracy", "response/tokens"}}
    if counts["graded"]:
        metrics["accuracy"] = counts["accuracy"] / counts["graded"]
        if counts["silenced"]:
            metrics["silent_accuracy"] = counts["silent_accuracy"] / counts["graded"]
    metrics |= {"rows": len(outcomes), "skipped_rows": len(rows.split) - len(outcomes)}
    return Validation(dict(sorted(metrics.items())), samples)


def validate_loss(
    rows: Rows, model: Model, learner: Learner, loss: Loss, may_stop: Callable[[], None]
) -> Validation:
    """The loss on given replies, and its named means. Those of silenced prompts start `silent_`."""
    sums: Counter[str] = Counter()
    denominator = used = 0
    has_sound = False
    for chunk in rows.chunks(_CHUNK):
        may_stop()
        examples = given_examples(chunk)
        heard = silent = _loss_sums(examples, learner, loss)
        if any(row.task.audible for row in chunk):
            has_sound = True
            muted = [replace(e, prompt=model.silenced(e.prompt)) for e in examples]
            silent = _loss_sums(muted, learner, loss)
        sums.update(heard)
        sums.update(
            {f"silent_{name}": silent[name] for name in ("loss", "accuracy") if name in silent}
        )
        denominator += count_denominator(examples, loss.denominator)
        used += len(chunk)
    metrics = {
        name: total / denominator
        for name, total in sums.items()
        if has_sound or not name.startswith("silent_")
    }
    return Validation({**metrics, "rows": used, "skipped_rows": len(rows.split) - used})


def _loss_sums(examples: Sequence[Example], learner: Learner, loss: Loss) -> dict[str, float]:
    examples = with_logprobs(learner, examples, loss.needs - {"old"})
    scores = Scores(torch.from_numpy(np.concatenate(learner.logprobs(examples))))
    output = loss(loss_input(examples, scores))
    return {name: float(value) for name, value in {"loss": output.total, **output.sums}.items()}
