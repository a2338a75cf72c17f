"""Scoring episodes: each reward that applies to the row, then their weighted total."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from omni_rl.core.errors import UserError
from omni_rl.core.options import RewardOptions
from omni_rl.core.protocols import GroupReward
from omni_rl.core.types import Task, Trajectory
from omni_rl.engine.rollout.plugin_calls import PluginCaller, SkippedCallError

PartialRewards = tuple[Trajectory, Mapping[str, float]]  # an episode, and the chosen rewards so far


class RewardScorer:
    """The total is the weighted mean of these rewards, plus any that the environment gave."""

    def __init__(
        self,
        options: Mapping[str, RewardOptions],
        by_source: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        """`by_source` names the rewards of each source of a mixture."""
        self._options, self._by_source = options, by_source or {}
        self._rewards = {name: reward.build() for name, reward in options.items()}
        self._caller = PluginCaller("reward", options)

    def names(self, task: Task) -> list[str]:
        own = self._by_source.get(task.source, self._options)
        return [name for name in self._options if name in own]

    async def score(self, task: Task, trajectory: Trajectory) -> Trajectory:
        return (await self.finish(task, [await self.start(task, trajectory)]))[0]

    async def start(self, task: Task, trajectory: Trajectory) -> PartialRewards:
        """The rewards that need not wait for the rest of the episode's group."""
        if trajectory.status == "failed":
            return trajectory, {}
        own = trajectory.rewards
        if trajectory.reward and not own:
            raise UserError(
                f"The environment set `reward` on {task.label}, which the total would replace. "
                'Return it under a name instead, as in Trajectory(rewards={"own": value}).'
            )
        if not all(map(math.isfinite, own.values())):
            return replace(trajectory, status="failed", rewards={}, error=f"rewards are {own}"), {}
        values = {}
        for name in self.names(task):
            if not isinstance(reward := self._rewards[name], GroupReward):
                call = partial(reward, task, trajectory)
                try:
                    values[name] = float(await self._caller.call(name, task, call))
                except SkippedCallError as error:
                    return replace(trajectory, status="failed", error=str(error)), {}
        return trajectory, values

    async def finish(self, task: Task, group: Sequence[PartialRewards]) -> list[Trajectory]:
        """Add the rewards that see the whole group, and the totals."""
        episodes = [trajectory for trajectory, _ in group]
        live = {at: each for at, each in enumerate(episodes) if each.status != "failed"}
        values = {at: dict(group[at][1]) for at in live}
        for name in self.names(task) if live else ():
            if isinstance(reward := self._rewards[name], GroupReward):
                call = partial(_applicable, reward, task, live)
                try:
                    found = await self._caller.call(name, task, call, several=True)
                except SkippedCallError as error:
                    return [
                        replace(e, status="failed", error=e.error or str(error)) for e in episodes
                    ]
                for at, value in found.items():
                    values[at][name] = value
        for at, trajectory in live.items():
            episodes[at] = self._with_total(task, trajectory, values[at])
        return episodes

    def _with_total(
        self, task: Task, episode: Trajectory, values: Mapping[str, float]
    ) -> Trajectory:
        """A reward that does not apply adds nothing, and the others keep their weights."""
        weights = {name: self._options[name].weight for name in self.names(task)}
        values = {name: values[name] for name in weights if name in values}
        whole = sum(weights.values())
        chosen = sum(weights[name] / whole * value for name, value in values.items())
        total = sum(episode.rewards.values()) + chosen
        return replace(episode, rewards={**episode.rewards, **values}, reward=total)


async def _applicable(
    reward: GroupReward, task: Task, episodes: Mapping[int, Trajectory]
) -> dict[int, float]:
    values = await reward.score_group(task, list(episodes.values()))
    if len(values) != len(episodes):
        raise ValueError(f"it returned {len(values)} values for {len(episodes)} replies")
    return {at: float(v) for at, v in zip(episodes, values, strict=True) if v is not None}
