"""`algo.lag=1`: the next step's episodes are sampled while this step trains."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from omni_rl.core.types import trajectory_examples
from omni_rl.engine.storage.sampled_batch import read_sampled_batch, write_sampled_batch
from omni_rl.engine.train.sources import Batch, RolloutSource, timed

T = TypeVar("T")

_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class _Sampled:
    batch: Batch
    place: tuple[int, int]  # the loader's, after this batch


class LaggedSource:
    """Step n is sampled with the weights of step n - 2, however long anything takes.

    Those weights are gone by the time of a save, so a checkpoint holds the next batch itself. The
    loader moves past that batch only when it is handed out.
    """

    def __init__(self, source: RolloutSource) -> None:
        self._source = source
        self._ahead: _Sampled | Exception | None = None

    def next(self, step: int) -> Batch:
        if isinstance(self._ahead, Exception):
            raise self._ahead
        if self._ahead is None:
            return self._source.next(step)
        with timed(times := dict[str, float](), "publish"):
            self._source.rollouts.publish(step - 1)
        self._source.loader.place = self._ahead.place
        return replace(self._ahead.batch, metrics={**self._ahead.batch.metrics, **times})

    def while_training(self, step: int, train: Callable[[], T]) -> T:
        result, self._ahead = self._source.rollouts.loop.run(self._both(step, train))
        return result

    async def _both(self, step: int, train: Callable[[], T]) -> tuple[T, _Sampled | Exception]:
        sampling = asyncio.create_task(self._sample(step + 1))
        try:
            await _until_sampler_idle()
            # Training takes the other thread, because rewards' alarms work only on the main one.
            return await asyncio.get_running_loop().run_in_executor(None, train), await sampling
        finally:
            sampling.cancel()
            await asyncio.gather(sampling, return_exceptions=True)

    async def _sample(self, step: int) -> _Sampled | Exception:
        """An error waits for its own step, so that the step in training is finished and saved."""
        loader = self._source.loader
        before = loader.place
        try:
            return _Sampled(await self._source.roll_out(step), loader.place)
        except Exception as error:
            return error
        finally:
            loader.place = before

    @property
    def epoch(self) -> float:
        return self._source.epoch

    def state(self) -> Mapping[str, Any]:
        return self._source.state()

    def save(self, folder: Path) -> None:
        if isinstance(self._ahead, _Sampled):
            batch = self._ahead.batch
            kept = sorted({example.episode for example in batch.examples})
            content = [batch.trajectories, kept, batch.metrics, batch.failure, self._ahead.place]
            write_sampled_batch(folder, content)

    def restore(self, state: Mapping[str, Any], folder: Path) -> None:
        self._source.restore(state, folder)
        if content := read_sampled_batch(folder):
            episodes, kept, metrics, failure, (position, skipped) = content
            examples = [each for at in kept for each in trajectory_examples(episodes[at], at)]
            self._ahead = _Sampled(Batch(examples, metrics, episodes, failure), (position, skipped))


async def _until_sampler_idle() -> None:
    """Returns once this thread is mostly idle, which with a remote sampler is at once.

    A sampler in this process goes first: if it shared the device with training, both would be
    slowed, and the episodes would start to wait only when training was nearly over.
    """
    while True:
        work, clock = time.thread_time(), time.monotonic()
        await asyncio.sleep(_POLL_SECONDS)
        if time.thread_time() - work < (time.monotonic() - clock) / 4:
            return
