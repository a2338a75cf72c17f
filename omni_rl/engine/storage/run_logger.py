"""Logging a run: to its own files, to the terminal, and to the trackers."""

from __future__ import annotations

import json
import logging
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Any

from omni_rl.core.errors import UserError
from omni_rl.core.files import flush, write_atomically, write_json
from omni_rl.core.options import LoggerOptions
from omni_rl.core.protocols import Logger, RunInfo
from omni_rl.core.types import Example, Group, Task, Trajectory
from omni_rl.engine.report.progress import TrainingDisplay, val_key
from omni_rl.engine.report.ranking import rank
from omni_rl.engine.report.watch import Watch
from omni_rl.media.audio import load_audio, wav_bytes

if TYPE_CHECKING:
    from omni_rl.models.base import Model

log = logging.getLogger(__name__)

METRICS, ROLLOUTS, ANSWERS = _LOGS = "metrics.jsonl", "rollouts.jsonl", "samples/answers.jsonl"


@dataclass(frozen=True)
class Validation:
    scores: Mapping[str, Mapping[str, float]]  # by set; a run's only set is ""
    # A few episodes for the trackers, each with its line of samples/answers.jsonl.
    samples: Sequence[tuple[Group, Mapping[str, Any]]] = ()
    worst: Sequence[Mapping[str, Any]] = ()  # entries of worst.json
    confusions: Sequence[tuple[str, str, int]] = ()  # each set's commonest errors in words

    @property
    def metrics(self) -> dict[str, float]:
        """As they are logged."""
        return {val_key(s, n): v for s, own in self.scores.items() for n, v in own.items()}

    def score(
        self, ranking: Mapping[str, bool], watched: Collection[str]
    ) -> tuple[str, float] | None:
        """What ranks this step, and its score, which is negated if lower is better."""
        found = rank(self.scores, ranking, watched)
        return (found.name, found.score) if found and not found.is_wrecked else None


class RunLogger:
    def __init__(
        self,
        run: RunInfo,
        model: Model,
        loggers: Mapping[str, LoggerOptions],
        sizes: Mapping[str, int],
        display: TrainingDisplay,
    ) -> None:
        """Truncates each file to its size at the checkpoint, so that every step is logged once."""
        self._folder, self._model, self._display = run.folder, model, display
        for name in _LOGS:
            _truncate(run.folder / name, sizes.get(name, 0))
        self.watch = Watch(run.folder, run.config)
        self._outages: set[str] = set()
        self._loggers: dict[str, Logger] = {}
        for name, options in loggers.items():
            with self._tolerating_outage(name):
                self._loggers[name] = options.build(run)

    def start(self, validation: Validation) -> None:
        """Log the validation before step 1. It goes to start.json, not metrics.jsonl."""
        write_atomically(self._folder / "start.json", json.dumps({"step": 0, **validation.metrics}))
        self._show(0, validation.metrics, validation)

    def step(self, step: int, metrics: Mapping[str, float], validation: Validation) -> None:
        metrics = {**metrics, **validation.metrics}
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._append(METRICS, [{"step": step, **finite}])
        self._display.step(metrics)
        self._show(step, metrics, validation)

    def rollouts(
        self, step: int, trajectories: Sequence[Trajectory], examples: Sequence[Example]
    ) -> None:
        # An exact mean, so that one value for every token is logged as it is.
        advantages = {
            e.episode: mean(e.advantages.tolist()) for e in examples if e.advantages is not None
        }
        lines = (
            {"step": step, **self._rollout_line(trajectory), "advantage": advantages.get(episode)}
            for episode, trajectory in enumerate(trajectories)
        )
        self._append(ROLLOUTS, lines)

    def close(self) -> None:
        for name, logger in self._loggers.items():
            with self._tolerating_outage(name):
                logger.close()

    def _rollout_line(self, trajectory: Trajectory) -> dict[str, Any]:
        turns, chat = trajectory.turns, self._model.chat
        # The last turn's prompt holds the whole of a conversation.
        prompt = self._model.collapse(turns[-1].prompt) if turns else []
        line = {
            "task_id": trajectory.task_id,
            "prompt": chat.decode(prompt, special=True),
            "response": trajectory.response,
            "response_ids": [token for turn in turns for token in turn.ids],
            "logprob": sum(sum(turn.logprobs) for turn in turns),
            "rewards": dict(trajectory.rewards),
            "reward": None if trajectory.status == "failed" else trajectory.reward,
            "correct": trajectory.correct,
            "status": trajectory.status,
        }
        others = {"source": trajectory.source, "error": trajectory.error}
        return line | {name: text for name, text in others.items() if text}

    def _show(self, step: int, metrics: Mapping[str, float], validation: Validation) -> None:
        """To the terminal, the report's files and the trackers."""
        self._display.validation(step, validation.scores)
        for finding in self.watch.add(step, metrics):
            log.warning("Step %d: %s", step, finding.text)
        if samples := validation.samples:
            worst = {"replies": validation.worst, "confusions": validation.confusions}
            write_json(self._folder / "worst.json", {"step": step, **worst})
        lines = ({"step": step, **line, "clips": self._save_clips(g.task)} for g, line in samples)
        self._append(ANSWERS, lines)
        for name, logger in self._loggers.items():
            with self._tolerating_outage(name):
                logger.log(step, metrics, [group for group, _ in samples])

    def _save_clips(self, task: Task) -> list[str]:
        """So that the report needs no data set. Returns the files' names."""
        clips = {f"{m.digest}.wav": m for m in task.media if m.kind == "audio"}
        for name, media in clips.items():
            if not (path := self._folder / "samples" / name).is_file():
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, wav_bytes(load_audio(media)))
        return list(clips)

    def _append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        """If the disk fills up, the file ends where it did before."""
        if not (text := "".join(json.dumps(line) + "\n" for line in lines)):
            return
        path, size = self._folder / name, log_sizes(self._folder).get(name, 0)
        path.parent.mkdir(exist_ok=True)
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            with suppress(OSError):
                os.truncate(path, size)
            raise OSError(error.errno, error.strerror, str(path)) from None

    @contextmanager
    def _tolerating_outage(self, name: str) -> Iterator[None]:
        """A tracker's outage is reported once and never stops training. A wrong option does."""
        try:
            yield
        except Exception as error:
            if isinstance(error, UserError) and name not in self._loggers:
                raise
            if name not in self._outages:
                self._outages.add(name)
                log.warning("logger=%s failed, and training goes on: %r", name, error)


def log_sizes(folder: Path) -> dict[str, int]:
    return {name: (folder / name).stat().st_size for name in _LOGS if (folder / name).is_file()}


def flush_logs(folder: Path) -> None:
    """Before a checkpoint records the logs' sizes, that much of them must be on disk."""
    for name in log_sizes(folder):
        flush(folder / name)


def _truncate(path: Path, size: int) -> None:
    """To at most `size` bytes of whole lines: the file may have been cut short by someone else."""
    if path.is_file():
        with path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) < size:
                file.seek(0)
                size = sum(len(line) for line in file if line.endswith(b"\n"))
            file.truncate(size)
