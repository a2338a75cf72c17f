"""Applying the chosen rewards. One that fails never counts as 0."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from omni_rl.core.errors import OmniError, UserError
from omni_rl.core.options import RewardOptions
from omni_rl.core.types import Task, Trajectory
from omni_rl.engine.deadlines import Deadlines


class RewardMix:
    """The total is the weighted mean of these rewards, plus any that the environment gave."""

    def __init__(self, options: Mapping[str, RewardOptions]) -> None:
        self._options = options
        self._rewards = {name: reward.build() for name, reward in options.items()}
        total = sum(reward.weight for reward in options.values())
        self._weights = {name: reward.weight / total for name, reward in options.items()}
        self._deadlines = Deadlines()

    async def score(self, task: Task, trajectory: Trajectory) -> Trajectory:
        try:
            return await self._score(task, trajectory)
        except OmniError as error:
            # Episodes end together, and each would wait out a hung reward before the run stops.
            self._deadlines.fatal = error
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
            except Exception as error:
                if error is self._deadlines.fatal:
                    raise
                late = isinstance(error, TimeoutError)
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
        reward = partial(self._rewards[name], task, trajectory)
        value = await self._deadlines.call(reward, self._options[name].timeout)
        if not math.isfinite(value):
            raise ValueError(f"it returned {value}")
        return float(value)
