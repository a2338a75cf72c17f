"""Calling reward functions that were written for TRL, ms-swift or verl, as those would."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal

from omni_rl.core.gathering import outside_event_loop
from omni_rl.core.protocols import GroupReward
from omni_rl.core.types import Message, Task, Trajectory

Form = Literal["text", "messages"]
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
BATCH_ARGUMENTS = (
    *("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"),
    *("messages", "finish_reason", "is_truncated", "response_token_ids"),
)
_GOLD_COLUMNS = ("solution", "answer", "ground_truth")
_PROMPT_COLUMNS = ("prompt", "messages", "conversations")


def columns_of(task: Task) -> dict[str, Any]:
    """The row's cells. The gold answer fills those of its usual columns that the row lacks."""
    return {**dict.fromkeys(_GOLD_COLUMNS, task.answer), **task.metadata, **task.raw_row}


def verl_reward(function: Callable[..., Any], task: Task, trajectory: Trajectory) -> Any:
    cells = columns_of(task)
    rule = cells.get("reward_model")
    arguments = {
        "data_source": cells.get("data_source") or task.source,
        "solution_str": trajectory.response,
        "ground_truth": (rule if isinstance(rule, Mapping) else cells).get("ground_truth"),
        "extra_info": dict(cells.get("extra_info") or task.metadata),
    }
    result = function(**_accepted(function, arguments))
    return _awaited_score(result) if inspect.isawaitable(result) else _score(result)


def _score(result: Any) -> Any:
    return result["score"] if isinstance(result, Mapping) else result


async def _awaited_score(result: Any) -> Any:
    return _score(await result)


class TrlReward(GroupReward):
    """TRL's and ms-swift's kind: a list of replies and a list for each column in, a list out."""

    def __init__(self, function: Callable[..., Any], is_swift: bool, form: Form | None) -> None:
        """`form` is that of each reply and prompt. With None, the first group settles it."""
        self._function, self._is_swift = function, is_swift
        self._form = form

    async def score_group(
        self, task: Task, trajectories: Sequence[Trajectory]
    ) -> Sequence[float | None]:
        if self._form:
            return await self._call(task, trajectories, self._form)
        # TRL passes messages if the row's prompt is a list of them. But our prompts all are, so a
        # function may have been written for either, and one that cannot read a form gets the other.
        is_chat = any(isinstance(task.raw_row.get(name), list) for name in _PROMPT_COLUMNS)
        forms: list[Form] = ["messages", "text"]
        usual, other = forms if is_chat and not self._is_swift else reversed(forms)
        try:
            values, self._form = await self._call(task, trajectories, usual), usual
        except (TypeError, AttributeError, IndexError) as error:
            try:
                values, self._form = await self._call(task, trajectories, other), other
            except (TypeError, AttributeError, IndexError):
                raise error from None
        return values

    async def _call(self, task: Task, episodes: Sequence[Trajectory], form: Form) -> Any:
        count, turns = len(episodes), [[m.turn for m in e.messages if m.turn] for e in episodes]
        if {"completion_ids", "response_token_ids"} & _parameters(self._function).keys():
            turns = [list(episode.turns) for episode in episodes]  # as a metric, this is refused
        ids = [[token for turn in each for token in turn.ids] for each in turns]
        prompt: Any = _messages(task.messages) if form == "messages" else task.messages[-1].text
        completions = [
            _messages(e.messages[len(task.messages) :]) if form == "messages" else e.response
            for e in episodes
        ]
        arguments = {name: [cell] * count for name, cell in columns_of(task).items()} | {
            "prompts": [prompt] * count,
            "completions": completions,
            "completion_ids": ids,
            "trainer_state": SimpleNamespace(global_step=turns[0][0].version if turns[0] else 0),
            "log_extra": _ignore,
            "log_metric": _ignore,
            "finish_reason": ["length" if e.status == "truncated" else "stop" for e in episodes],
            "is_truncated": [episode.status == "truncated" for episode in episodes],
            "response_token_ids": ids,
        }
        if self._is_swift or "messages" not in arguments:
            arguments["messages"] = [_messages(episode.messages) for episode in episodes]
        first = [arguments.pop("completions")] if self._is_swift else []
        with outside_event_loop():
            result = self._function(*first, **_accepted(self._function, arguments))
        return await result if inspect.isawaitable(result) else result


def _messages(messages: Sequence[Message]) -> list[dict[str, str]]:
    return [{"role": message.role, "content": message.text} for message in messages]


def _ignore(*_: Any, **__: Any) -> None:
    pass


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _accepted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    parameters = _parameters(function)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}
