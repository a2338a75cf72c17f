"""Running episodes: the policy that an environment is given, and the runner that scores them."""

from __future__ import annotations

import asyncio
import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import count
from statistics import fmean
from typing import TYPE_CHECKING, Any, TypeVar

from omni_rl.core.errors import EpisodeError, PromptTooLongError, UserError
from omni_rl.core.protocols import ChatSampler, Env, Sampler
from omni_rl.core.seeds import derive_seed
from omni_rl.core.types import Group, Message, SamplingParams, Task, Trajectory, Turn
from omni_rl.engine.rollout.rewards import PartialRewards, RewardScorer

if TYPE_CHECKING:
    from omni_rl.models.base import Model

T = TypeVar("T")


class TokenChat:
    """Renders messages for a sampler of tokens. Each reply keeps its sampled `Turn`."""

    takes_template = True

    def __init__(self, model: Model, sampler: Sampler, max_prompt_tokens: int) -> None:
        self._model, self._sampler = model, sampler
        self._max_prompt_tokens = min(max_prompt_tokens, model.context_length - 1)
        # A group's episodes start one after another with the same messages: render them once.
        self._render = lru_cache(maxsize=1)(
            lambda messages, template: model.render(messages, json.loads(template))
        )

    async def chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams,
        template: Mapping[str, Any] | None = None,
    ) -> Message:
        prompt = self._render(tuple(messages), json.dumps(template))
        if len(prompt) > self._max_prompt_tokens:
            raise PromptTooLongError(
                f"The conversation has {len(prompt)} tokens, over the maximum context length of "
                f"{self._max_prompt_tokens} (data.max_prompt_tokens, or the model's own)."
            )
        room = min(params.max_new_tokens, self._model.context_length - len(prompt))
        turn = await self._sampler.sample(prompt, replace(params, max_new_tokens=room))
        text = self._model.chat.decode(turn.ids if turn.truncated else turn.ids[:-1])
        if params.stop:
            turn, text = self._stopped(turn, params.stop) or (turn, text)
        # Without the tag, a thought that never closes would be judged as the answer.
        text = "<think>" * self._model.opens_thought(prompt) + text
        return Message("assistant", (text,), turn, turn.truncated)

    def _stopped(self, turn: Turn, stops: Sequence[str]) -> tuple[Turn, str] | None:
        """The reply up to the token that completes a stop text. A sampler may have gone past it."""

        def end_within(count: int) -> int:
            text = self._model.chat.decode(turn.ids[:count])
            return min((text.index(s) + len(s) for s in stops if s in text), default=0)

        count = bisect_left(range(len(turn.ids) + 1), True, key=lambda n: end_within(n) > 0)
        if count > len(turn.ids):
            return None
        cut = replace(turn, ids=turn.ids[:count], logprobs=turn.logprobs[:count], truncated=False)
        return cut, self._model.chat.decode(cut.ids)[: end_within(count)]

    async def close(self) -> None:
        pass


class EpisodePolicy:
    """One episode's view of the model. Each reply gets its own seed."""

    def __init__(
        self, chat: ChatSampler, params: SamplingParams, template: Mapping[str, Any] | None = None
    ) -> None:
        """`template` holds the task's template variables. An environment's own win over them."""
        self._chat, self._params, self._template = chat, params, template or {}
        self._replies = count()

    async def reply(
        self,
        messages: Sequence[Message],
        *,
        template: Mapping[str, Any] | None = None,
        max_new_tokens: int | None = None,
        seed: int | None = None,
    ) -> Message:
        most = self._params.max_new_tokens
        if seed is None:
            seed = derive_seed(self._params.seed, next(self._replies))
        params = replace(self._params, seed=seed, max_new_tokens=min(max_new_tokens or most, most))
        variables = {**self._template, **(template or {})}
        if template and not isinstance(self._chat, TokenChat):
            raise UserError("This environment needs the chat template. Use sampler=torch or vllm.")
        if variables and getattr(self._chat, "takes_template", False):
            return await self._chat.chat(messages, params, variables)  # type: ignore[call-arg]
        return await self._chat.chat(messages, params)


class EpisodeRunner:
    """`chat` is a served model, or a `TokenChat` around a sampler."""

    def __init__(self, env: Env, chat: ChatSampler, rewards: RewardScorer | None = None) -> None:
        self._env, self._chat = env, chat
        self._rewards = rewards or RewardScorer({})

    async def run(self, task: Task, params: SamplingParams) -> Trajectory:
        """One scored episode. A failure of its tools comes back as a failed trajectory."""
        return (await self._rewards.finish(task, [await self._episode(task, params)]))[0]

    async def groups(self, tasks: Sequence[Task], size: int, params: SamplingParams) -> list[Group]:
        """`size` episodes of each task. Their seeds follow from `params.seed` and the task's id."""
        started: Counter[str] = Counter()
        episodes = []
        for task in tasks:
            for _ in range(size):
                seed = derive_seed(params.seed, task.id, started[task.id])
                started[task.id] += 1
                episodes.append(self._episode(task, replace(params, seed=seed)))
        done = await together(episodes)
        return await together(
            self._group(task, done[i * size : (i + 1) * size]) for i, task in enumerate(tasks)
        )

    async def _episode(self, task: Task, params: SamplingParams) -> PartialRewards:
        policy = EpisodePolicy(self._chat, params, task.template)
        try:
            trajectory = await self._env.rollout(task, policy)
        except EpisodeError as error:
            trajectory = Trajectory(task.id, task.messages, status="failed", error=str(error))
        return await self._rewards.start(task, replace(trajectory, source=task.source))

    async def _group(self, task: Task, episodes: Sequence[PartialRewards]) -> Group:
        scored = await self._rewards.finish(task, episodes)
        for at, each in enumerate(scored):
            if self._rewards.names(task) and not each.rewards and each.status != "failed":
                # No reward applied, so 0 would be an invented score.
                error = f"No reward applies to a reply to {task.label}."
                scored[at] = replace(each, status="failed", error=error)
        return Group(task, tuple(scored))

    async def close(self) -> None:
        await self._env.close()


def group_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Means over the episodes that did not fail, and the count of those that did."""
    values: list[Mapping[str, float]] = []
    failed = 0
    for group in groups:
        scored = [trajectory for trajectory in group.trajectories if trajectory.status != "failed"]
        failed += len(group.trajectories) - len(scored)
        if len(group.trajectories) > 1:
            values.append({"groups/equal_rewards": len({t.reward for t in scored}) <= 1})
        values += map(_episode_metrics, scored)
    metrics = means(values)
    if not any(trajectory.rewards for group in groups for trajectory in group.trajectories):
        metrics = {name: value for name, value in metrics.items() if "reward" not in name}
    return {**metrics, "episodes/failed": failed}


def _episode_metrics(episode: Trajectory) -> dict[str, float]:
    metrics = {
        "reward/mean": episode.reward,
        **{f"reward/{name}": reward for name, reward in episode.rewards.items()},
        **({} if episode.correct is None else {"accuracy": episode.correct}),
        "response/tokens": sum(len(turn.ids) for turn in episode.turns),
        "response/truncated": episode.status == "truncated",
        **episode.metrics,
    }
    if not episode.source:
        return metrics
    return metrics | {f"source/{episode.source}/{name}": v for name, v in metrics.items()}


def means(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each name's mean over the rows that have it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: fmean(row[name] for row in rows if name in row) for name in names}


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but the first error cancels the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
