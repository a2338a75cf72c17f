"""Where a step's examples come from: rollouts, or the data set's own replies."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from omni_rl.algos.options import AlgoOptions
from omni_rl.core.errors import UserError
from omni_rl.core.seeds import derive_seed
from omni_rl.core.types import Example, Group, SamplingParams, Trajectory, trajectory_examples
from omni_rl.engine.dataset.loader import TaskLoader, TokenizedTask
from omni_rl.engine.rollout.episodes import EpisodeRunner, group_metrics
from omni_rl.engine.rollout.event_loop import EventLoop

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    examples: Sequence[Example]
    metrics: Mapping[str, float] = field(default_factory=dict)
    # Every episode that was run, trained on or not. `Example.episode` indexes this.
    trajectories: Sequence[Trajectory] = ()
    failure: str = ""  # why there are no examples, if there are none


class BatchSource(Protocol):
    def next(self, step: int) -> Batch:
        """The batch of `step`, counted from 1."""

    def while_training(self, step: int, train: Callable[[], T]) -> T:
        """Call `train`, which learns from `step`'s batch. The next may be prepared meanwhile."""

    @property
    def epoch(self) -> float:
        """Passes over the data so far."""

    def state(self) -> Mapping[str, Any]:
        """Its place in the data, as JSON values."""

    def save(self, folder: Path) -> None:
        """Write into a checkpoint whatever else `restore` needs."""

    def restore(self, state: Mapping[str, Any], folder: Path) -> None:
        """Continue exactly from the checkpoint in `folder`."""


@contextmanager
def timed(metrics: dict[str, float], name: str) -> Iterator[None]:
    """Record the block's seconds as `time/<name>`."""
    started = time.perf_counter()
    yield
    metrics[f"time/{name}"] = time.perf_counter() - started


@dataclass(frozen=True)
class Rollouts:
    """What it takes to run episodes with the weights that are being trained."""

    episodes: EpisodeRunner
    params: SamplingParams  # its seed is the run's
    publish: Callable[[int], None]  # gives the sampler a step's weights, unless it has them
    loop: EventLoop  # one for the whole run, since environments keep connections on it


@dataclass(frozen=True)
class _LoaderSource:
    """A source whose only state is its place in the data."""

    loader: TaskLoader
    options: AlgoOptions
    data_digest: str

    def while_training(self, step: int, train: Callable[[], T]) -> T:
        return train()

    @property
    def epoch(self) -> float:
        return self.loader.position / self.loader.length

    def state(self) -> Mapping[str, Any]:
        counts = {"position": self.loader.position, "skipped_rows": self.loader.skipped}
        return counts | {"train_rows": self.loader.length, "data_digest": self.data_digest}

    def save(self, folder: Path) -> None:
        """Its `state` is all there is."""

    def require_same_data(self, state: Mapping[str, Any]) -> None:
        if state["train_rows"] != self.loader.length:
            raise UserError(
                f"The data had {state['train_rows']} training rows when this run began, and has "
                f"{self.loader.length} now. Put it back to resume, or give a new run.dir."
            )
        if state["data_digest"] not in ("", self.data_digest):
            raise UserError(
                "The data has changed since this run began: its training or validation rows, their "
                "order, their clips' paths, or data.ignore_columns. Put it back to resume, or give "
                "a new run.dir."
            )

    def restore(self, state: Mapping[str, Any], folder: Path) -> None:
        self.require_same_data(state)
        self.loader.place = state["position"], state["skipped_rows"]

    def _data_metrics(self) -> dict[str, float]:
        return {"epoch": self.epoch, "data/skipped_rows": self.loader.skipped}


class DatasetSource(_LoaderSource):
    """Demonstrations for SFT, or pairs for DPO and MPO."""

    def next(self, step: int) -> Batch:
        with timed(times := dict[str, float](), "data"):
            examples = supervised_examples(self.loader.take(self.options.prompts_per_step))
        return Batch(examples, self._data_metrics() | times)


@dataclass(frozen=True)
class RolloutSource(_LoaderSource):
    """Groups of episodes, sampled with the previous step's weights."""

    rollouts: Rollouts
    keeps: Callable[[Group], bool]  # `Algo.keeps`

    def next(self, step: int) -> Batch:
        with timed(times := dict[str, float](), "publish"):
            self.rollouts.publish(step - 1)
        batch = self.rollouts.loop.run(self.roll_out(step))
        return replace(batch, metrics={**batch.metrics, **times})

    async def roll_out(self, step: int) -> Batch:
        """The batch of `step`, from whatever weights the sampler has."""
        with timed(times := dict[str, float](), "rollout"):
            batch = await self._sample_groups(step)
        return replace(batch, metrics={**batch.metrics, **self._data_metrics(), **times})

    async def _sample_groups(self, step: int) -> Batch:
        """Sample groups until the algorithm has kept enough, or the rounds run out."""
        wanted, size = self.options.prompts_per_step, self.options.episodes_per_prompt
        episodes, params = self.rollouts.episodes, self.rollouts.params
        groups: list[Group] = []
        trajectories: list[Trajectory] = []
        examples: list[Example] = []
        kept = 0
        for round in range(self.options.sampling_rounds):
            tasks = [row.task for row in self.loader.take(wanted - kept)]
            seed = derive_seed(params.seed, "rollout", step, round)
            for group in await episodes.groups(tasks, size, replace(params, seed=seed)):
                if self.keeps(group):
                    kept += 1
                    for episode, trajectory in enumerate(group.trajectories, len(trajectories)):
                        if trajectory.status != "failed":
                            examples += trajectory_examples(trajectory, episode)
                groups.append(group)
                trajectories += group.trajectories
            if kept == wanted:
                break
        metrics = {**group_metrics(groups), "groups/dropped": len(groups) - kept}
        return Batch(examples, metrics, trajectories, self._failure(step, trajectories, examples))

    def _failure(
        self, step: int, episodes: Sequence[Trajectory], examples: Sequence[Example]
    ) -> str:
        errors = [episode.error for episode in episodes if episode.status == "failed"]
        if errors:
            log.warning("Step %d leaves out %d failed episodes. %s", step, len(errors), errors[0])
        if len(errors) == len(episodes):
            return f"every episode failed. {errors[0]}"
        if self.options.learns_from_rewards and not any(episode.rewards for episode in episodes):
            raise UserError("The environment gives no reward, and `reward` is empty. Choose one.")
        if examples:
            return ""
        return "the algorithm turned down every group, as when all rewards are equal."


def supervised_examples(rows: Sequence[TokenizedTask]) -> list[Example]:
    """The examples of one row share an `episode`."""
    return [replace(e, episode=at) for at, row in enumerate(rows) for e in row.examples]
