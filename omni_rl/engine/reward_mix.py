"""Applying the chosen rewards. One that fails never counts as 0."""

from __future__ import annotations

import asyncio
import inspect
import math
import signal
import threading
import types
from collections.abc import Awaitable, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from omni_rl.core.errors import OmniError, UserError
from omni_rl.core.options import RewardOptions
from omni_rl.core.types import Task, Trajectory


class RewardMix:
    """The total is the weighted mean of these rewards, plus any that the environment gave."""

    def __init__(self, options: Mapping[str, RewardOptions]) -> None:
        self._options = options
        self._rewards = {name: reward.build() for name, reward in options.items()}
        total = sum(reward.weight for reward in options.values())
        self._weights = {name: reward.weight / total for name, reward in options.items()}
        self._fatal: OmniError | None = None

    async def score(self, task: Task, trajectory: Trajectory) -> Trajectory:
        # Episodes end together, and each would wait out a hung reward before the run stops.
        if self._fatal:
            raise self._fatal
        try:
            return await self._score(task, trajectory)
        except OmniError as error:
            self._fatal = error
            raise

    async def _score(self, task: Task, trajectory: Trajectory) -> Trajectory:
        if trajectory.status == "failed":
            return trajectory
        own = trajectory.rewards
        if not all(map(math.isfinite, own.values())):
            return replace(trajectory, status="failed", rewards={}, error=f"rewards are {own}")
        values = {}
        for name, options in self._options.items():
            try:
                values[name] = await self._call(name, task, trajectory)
            except (Exception, _Overdue) as error:
                late = isinstance(error, TimeoutError | _Overdue)
                cause = f"no result in {options.timeout:g} s" if late else repr(error)
                message = f"Reward {name} failed on {task.label}: {cause}."
                if options.on_error == "skip":
                    return replace(trajectory, status="failed", error=message)
                if isinstance(error, UserError):
                    raise
                fix = f"To count such episodes and go on, set reward.{name}.on_error=skip."
                raise OmniError(f"{message} {fix}") from error
        total = sum(own.values()) + sum(self._weights[name] * values[name] for name in values)
        return replace(trajectory, rewards={**own, **values}, reward=total)

    async def _call(self, name: str, task: Task, trajectory: Trajectory) -> float:
        seconds = self._options[name].timeout
        with _deadline(seconds):
            value = self._rewards[name](task, trajectory)
        if inspect.isawaitable(value):
            async with asyncio.timeout(seconds):
                value = await _without_blocking(value, seconds)
        if not math.isfinite(value):
            raise ValueError(f"it returned {value}")
        return float(value)


class _Overdue(BaseException):
    """Not an Exception, so that a reward's own retry loop cannot swallow it."""


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """An alarm rather than a thread: many verifiers work on the main thread only."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def ring(*_: object) -> None:
        raise _Overdue

    handler = signal.signal(signal.SIGALRM, ring)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


@types.coroutine
def _without_blocking(value: Awaitable[float], seconds: float) -> Generator[Any, Any, float]:
    """Await `value` with a deadline on each stretch of it: asyncio cannot end a blocking call."""
    stretches = value.__await__()
    resume = partial(stretches.send, None)
    while True:
        with _deadline(seconds):
            try:
                awaited = resume()
            except StopIteration as end:
                return end.value
        try:
            resume = partial(stretches.send, (yield awaited))
        except BaseException as error:
            resume = partial(stretches.throw, error)
