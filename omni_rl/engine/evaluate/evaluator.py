"""Asking a model every question of a set, with its audio and in silence."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from omni_rl.core.errors import OmniError
from omni_rl.core.seeds import derive_seed
from omni_rl.core.types import SamplingParams, Task, Trajectory
from omni_rl.engine.evaluate.replies import Reply, ReplyCache
from omni_rl.engine.evaluate.scorer import EvalRow, MetricScorer
from omni_rl.engine.rollout.episodes import EpisodeRunner, together


@dataclass(frozen=True)
class EvalPlan:
    params: SamplingParams  # each episode's seed follows from this one's
    samples: int = 1  # replies for each question
    silent: bool = True
    concurrency: int = 128  # episodes under way at once
    max_failures: int | None = None  # failed episodes in a row that stop the evaluation


class Evaluator:
    def __init__(
        self,
        episodes: EpisodeRunner,
        scorer: MetricScorer,
        plan: EvalPlan,
        cache: ReplyCache | None = None,
        on_episode: Callable[[int, Task, Trajectory], None] | None = None,
    ) -> None:
        """`on_episode` is given each new episode with sound, with its row's index and task."""
        self._episodes, self._scorer, self._plan = episodes, scorer, plan
        self._cache, self._on_episode = cache, on_episode
        self._slots = asyncio.Semaphore(plan.concurrency)
        self._failures_in_a_row = 0
        self.failures: list[str] = []  # why each failed episode did; its reply counts as missing

    async def run(self, tasks: Iterable[tuple[int, Task]]) -> list[EvalRow]:
        """`tasks` come with their indices, and are read as they are needed."""
        pending, rows = iter(tasks), []

        async def work() -> None:
            for index, task in pending:  # the workers share it, so each row goes to one
                rows.append(await self._evaluate(index, task))

        await together(work() for _ in range(self._plan.concurrency))
        return sorted(rows, key=lambda row: row.index)

    async def _evaluate(self, index: int, task: Task) -> EvalRow:
        samples = range(self._plan.samples)
        asked = [self._reply(task, sample, index) for sample in samples]
        if self._plan.silent and task.audible:
            asked += [self._reply(task.silenced(), sample) for sample in samples]
        heard = tuple(replies := await together(asked))[: len(samples)]
        return await self._scorer.count(index, task, heard, tuple(replies[len(heard) :]))

    async def _reply(self, task: Task, sample: int, index: int | None = None) -> Reply | None:
        if self._cache is not None and (cached := self._cache.get(task, sample)):
            return cached
        seed = derive_seed(self._plan.params.seed, task.id, sample)
        async with self._slots:
            episode = await self._episodes.run(task, replace(self._plan.params, seed=seed))
        if self._on_episode and index is not None:
            self._on_episode(index, task, episode)
        if episode.status == "failed":
            self._note_failure(f"{task.label}: {episode.error}")
            return None
        self._failures_in_a_row = 0
        reply = Reply.from_episode(task, episode)
        if self._cache is not None:
            self._cache.add(task, sample, reply)
        return reply

    def _note_failure(self, cause: str) -> None:
        self.failures.append(cause)
        self._failures_in_a_row += 1
        if self._failures_in_a_row == self._plan.max_failures:
            raise OmniError(
                f"Stopped after {self._failures_in_a_row} failed episodes in a row. The same "
                f"command resumes. The last: {cause}"
            )
