"""Turns a reward function or class, ours or another framework's, into an options class."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, ClassVar

from pydantic import Field, NonNegativeFloat, create_model

from omni_rl.core.errors import BadRowError
from omni_rl.core.options import BatchRewardOptions, Device, RewardOptions
from omni_rl.core.protocols import BatchReward, Reward
from omni_rl.core.types import Group, Task
from omni_rl.rewards import other_frameworks

PLAIN = (str, bytes, int, float, type(None))  # what a config file can hold


class FunctionRewardOptions(RewardOptions):
    """For a function of (task, trajectory), or a class whose instances are one."""

    is_tried_by_check = True
    function: ClassVar[Callable[..., Any]]
    own_options: ClassVar[tuple[str, ...]]  # its parameters, or those of a class's constructor

    def build(self) -> Reward:
        function, own = type(self).function, {n: getattr(self, n) for n in self.own_options}
        if not isinstance(function, type):
            return partial(function, **own) if own else function
        # ms-swift hands a class its own settings.
        return function(**own, **dict.fromkeys({"args"} & {*_named(function)}))

    def __reduce__(self) -> tuple[Any, ...]:
        # The class has no importable name, but its function has.
        return _unpickle, (type(self).function, dict(self))


class BatchClassOptions(FunctionRewardOptions, BatchRewardOptions):
    """For a subclass of `BatchReward`, or an instance of one."""

    is_tried_by_check = False

    def build(self) -> BatchReward:
        if not isinstance(function := type(self).function, type):
            return _Borrowed(function)
        names = (*self.own_options, *{"device", "memory_gb"} & {*_named(function)})
        return function(**{name: getattr(self, name) for name in names})


class _Borrowed(BatchReward):
    """An instance is its program's to close, which may use it in a later command."""

    def __init__(self, reward: Callable[..., Any]) -> None:
        self._reward = reward

    def score(self, groups: Sequence[Group]) -> Any:
        return self._reward(groups)


class VerlRewardOptions(FunctionRewardOptions):
    def build(self) -> Reward:
        return partial(other_frameworks.verl_reward, super().build())


class TrlRewardOptions(FunctionRewardOptions):
    completions: other_frameworks.Form | None = None
    """Give it each reply as a text, or as a list of messages. By default, as TRL would."""

    needed_columns: ClassVar[tuple[str, ...]] = ()

    def check_task(self, task: Task) -> None:
        columns = other_frameworks.columns_of(task) if self.needed_columns else ()
        if missing := [name for name in self.needed_columns if name not in columns]:
            raise BadRowError(
                f"{task.label} has no column `{missing[0]}`, which the reward {self.plugin} takes."
            )

    def build(self) -> Reward:
        return other_frameworks.TrlReward(
            super().build(), _is_swift(type(self).function), self.completions
        )


def kind_of(function: Callable[..., Any]) -> type[FunctionRewardOptions]:
    """Whose kind of reward it is, by its signature."""
    if issubclass(_class_of(function), BatchReward):
        return BatchClassOptions
    named = _named(_called(function))
    if [*named][:2] == ["task", "trajectory"]:
        return FunctionRewardOptions
    if "solution_str" in named:
        return VerlRewardOptions
    is_batch = "completions" in named or {"completion_ids", "prompts"} & {*[*named][:2]}
    return TrlRewardOptions if is_batch or _is_swift(function) else FunctionRewardOptions


@cache
def options_for_function(function: Callable[..., Any]) -> type[FunctionRewardOptions]:
    """The parameters that no caller fills become options."""
    base, named, needed = kind_of(function), _named(_called(function)), []
    if base is BatchClassOptions:
        given = [*named]
    elif base is VerlRewardOptions:
        given = [*other_frameworks.VERL_ARGUMENTS]
    elif base is TrlRewardOptions:
        given = [*other_frameworks.BATCH_ARGUMENTS, *list(named)[: _is_swift(function)]]
        needed = [n for n, each in named.items() if n not in given and each.default is each.empty]
    else:
        given = _task_and_trajectory(_called(function))
    free = [each for name, each in named.items() if name not in (*given, *needed)]
    if inspect.isclass(function):
        free = [each for name, each in _named(function).items() if name != "args"]
    if base in (VerlRewardOptions, TrlRewardOptions):
        # Its author could not know our names, so a parameter that clashes keeps its default.
        free = [p for p in free if not _is_taken(base, p.name) and _fits_a_file(p)]
    defaults: dict[str, Any] = {}
    if base is BatchClassOptions:
        # A class that takes no device is counted on the host.
        own = {"device": "cpu", "memory_gb": function.memory_gb}  # type: ignore[attr-defined]
        own |= {p.name: p.default for p in free if p.name == "device" or p.default is not p.empty}
        device = (
            "auto" if own["device"] in ("cuda", None, inspect.Parameter.empty) else own["device"]
        )
        defaults["device"] = Device, Field(device, validate_default=True)
        defaults["memory_gb"] = NonNegativeFloat, own["memory_gb"]
        free = [each for each in free if each.name not in defaults]
    fields = dict(_fields(base, free))
    options = create_model(
        getattr(function, "__name__", type(function).__name__),
        __base__=base,
        __module__=function.__module__,  # where pydantic looks up quoted annotations
        __doc__=function.__doc__,
        **fields,
        **defaults,
    )
    options.function, options.own_options = function, tuple(fields)
    if issubclass(options, TrlRewardOptions):
        options.needed_columns = tuple(needed)
    return options


def _called(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a class, a stand-in with the signature of its instances."""
    return partial(function.__call__, None) if inspect.isclass(function) else function


def _named(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters.items()
    return {n: p for n, p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _is_swift(function: Callable[..., Any]) -> bool:
    """ms-swift passes the replies by position, whatever the parameter's name."""
    return any(base.__name__ in ("ORM", "AsyncORM") for base in _class_of(function).__mro__)


def _class_of(function: Callable[..., Any]) -> type:
    return function if inspect.isclass(function) else type(function)


def _task_and_trajectory(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).bind_partial("task", "trajectory").arguments)
    except TypeError:
        raise TypeError(
            "a reward function takes (task, trajectory), then its options; or `completions`, as in "
            "TRL and ms-swift; or `solution_str`, as in verl"
        ) from None


def _is_taken(base: type[RewardOptions], name: str) -> bool:
    ours = {"function", "own_options", "build", "check_task", "seconds_allowed", "file_version"}
    ours |= {"build_key", "input_fingerprints", *["memory"] * (base is BatchClassOptions)}
    return name in {*base.model_fields, *ours}


def _fits_a_file(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty or isinstance(parameter.default, PLAIN)


def _fields(
    base: type[RewardOptions], parameters: Iterable[inspect.Parameter]
) -> Iterable[tuple[str, Any]]:
    for parameter in parameters:
        if _is_taken(base, name := parameter.name):
            raise TypeError(f"rename its parameter `{name}`: every reward has that name already")
        default = ... if parameter.default is parameter.empty else parameter.default
        is_ours = base in (FunctionRewardOptions, BatchClassOptions)
        is_typed = is_ours and parameter.annotation is not parameter.empty
        yield name, (parameter.annotation if is_typed else _guessed_type(parameter), default)


def _guessed_type(parameter: inspect.Parameter) -> Any:
    # `scale=1` without an annotation does not mean that 0.5 is wrong.
    guesses: dict[type, Any] = {bool: bool, str: str, float: float, int: int | float}
    return guesses.get(type(parameter.default), Any)


def _unpickle(function: Callable[..., Any], values: dict[str, Any]) -> FunctionRewardOptions:
    return options_for_function(function)(**values)
