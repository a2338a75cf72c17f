"""Composing options that hold a Python program's own objects: reward functions and data."""

from __future__ import annotations

import hashlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeAlias

from omni_rl.config.composition import Composition
from omni_rl.config.function_reward import (
    PLAIN,
    FunctionRewardOptions,
    kind_of,
    options_for_function,
)
from omni_rl.config.registry import load_plugin, with_plugins
from omni_rl.config.reward_files import short_name
from omni_rl.config.validation import build_options
from omni_rl.core.errors import UserError
from omni_rl.core.fingerprint import fingerprint
from omni_rl.core.options import PluginOptions
from omni_rl.core.protocols import BatchReward, GroupReward
from omni_rl.data.in_memory import TasksOptions, reader_for, with_data

Function: TypeAlias = Callable[..., Any]
# Functions and the names of installed plugins, or functions under names of the caller's choice.
Functions: TypeAlias = Function | str | Sequence[Function | str] | Mapping[str, Function]
_BEFORE_USE: dict[str, str] = {}  # by fingerprint, the one that a function had before a run


def compose_with(command: str, given: Any, data: Any, **functions: Functions | None) -> Any:
    """The options of `command`, from a list of words or from options that are composed already.

    `data` takes the place of `data.path`, and `functions`, by group, of that group's choices.
    """
    chosen = {group: _named(each) for group, each in functions.items() if each is not None}
    own = {name: f for each in chosen.values() for name, f in each.items() if callable(f)}
    classes = {name: _options_class(name, function) for name, function in own.items()}
    tasks = {} if data is None else {"tasks": TasksOptions}
    with with_plugins({"reward": classes, "metric": classes, "data": tasks}):
        if isinstance(given, list):
            words = [*given, *(f"{group}=[{','.join(names)}]" for group, names in chosen.items())]
            if data is not None and not Composition(command, words).choices["data"]:
                words.append(f"data={reader_for(data)}")
            given = Composition(command, words).options()
        elif chosen:
            groups = {
                group: {short_name(n): _member(given, group, n, n in own) for n in names}
                for group, names in chosen.items()
            }
            given = build_options(type(given), (), {**dict(given), **groups})
    update: dict[str, Any] = {} if data is None else {"data": with_data(given.data, data)}
    for group in functions if own else ():
        update[group] = {n: _stamped(o, own.get(n)) for n, o in getattr(given, group).items()}
    return given.model_copy(update=update)


def _named(chosen: Functions) -> dict[str, Function | str]:
    if isinstance(chosen, Mapping):
        return dict(chosen)
    named: dict[str, Function | str] = {}
    for item in [chosen] if callable(chosen) or isinstance(chosen, str) else chosen:
        inner = item.func if isinstance(item, partial) else item
        own = getattr(inner, "__name__", type(inner).__name__)
        name = item if isinstance(item, str) else re.sub(r"\W", "", own)
        if name in named:
            raise UserError(f"Two functions are named {name}. Pass a dict of name: function.")
        named[name] = item
    return named


def _options_class(name: str, function: Function) -> type[PluginOptions]:
    """A plain function's further parameters become its keys, if a config file could hold them."""
    try:
        if isinstance(function, BatchReward | GroupReward):  # the cache would keep its model alive
            return options_for_function.__wrapped__(function)
        is_ours = not inspect.isclass(function) and kind_of(function) is FunctionRewardOptions
        if is_ours and not (
            isinstance(function, FunctionType)
            and all(isinstance(value, PLAIN) for value in _defaults(function))
        ):
            inspect.signature(function).bind("task", "trajectory")
            return options_for_function(lambda task, trajectory: function(task, trajectory))
        return options_for_function(function)
    except TypeError as error:
        raise UserError(f"{name} cannot be called as {name}(task, trajectory): {error}.") from None


def _member(options: Any, group: str, name: str, is_own: bool) -> PluginOptions:
    earlier = None if is_own else getattr(options, group).get(name)
    return earlier or build_options(load_plugin(group, name), (group, name), {"plugin": name})


def _stamped(options: PluginOptions, function: Function | None) -> PluginOptions:
    """With the function's digests in its name, so that a run never resumes with another one."""
    if function is None:
        return options
    code = hashlib.sha256(_source_of(function).encode()).hexdigest()[:8]
    plugin = f"{options.plugin} (code {code}) (values {_values(function)[:8]})"
    return options.model_copy(update={"plugin": plugin})


@contextmanager
def in_use(*groups: Functions | None) -> Iterator[None]:
    """A function that counts its calls or fills a cache in the block is still the same after it."""
    functions = [f for each in groups if each for f in _named(each).values() if callable(f)]
    before = list(map(_values, functions))
    try:
        yield
    finally:
        _BEFORE_USE.update(zip(map(fingerprint, functions), before, strict=True))


def _values(function: Function) -> str:
    return _BEFORE_USE.get(found := fingerprint(function), found)


def _defaults(function: FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _source_of(value: Any) -> str:
    """What a function does, as far as its code shows. Runs store it, so the formula must stay."""
    match value:
        case partial():
            return _source_of((value.func, value.args, sorted(value.keywords.items())))
        case CodeType():
            return _source_of((value.co_code, value.co_names, value.co_consts))
        case FunctionType():
            return _source_of((value.__code__, _defaults(value)))
        case MethodType():
            return _source_of(value.__func__)
        case tuple() | list():
            return repr([_source_of(item) for item in value])
        case frozenset():
            return repr(sorted(map(_source_of, value)))
    if isinstance(value, PLAIN):
        return repr(value)
    call = vars(value if inspect.isclass(value) else type(value)).get("__call__")
    return _source_of(call) if isinstance(call, FunctionType) else type(value).__name__
