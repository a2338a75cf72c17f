"""One registry per group: the entry points of `omni_rl.<group>`. Only a chosen one is imported."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import metadata
from typing import Any

from stevedore import DriverManager

from omni_rl import backend
from omni_rl.algos.options import AlgoOptions
from omni_rl.config.function_reward import options_for_function
from omni_rl.config.reward_files import is_file_choice, load_from_file
from omni_rl.core import options
from omni_rl.core.errors import UserError, did_you_mean
from omni_rl.engine.upgrade import REMOVED_ATTRIBUTES
from omni_rl.models.options import ModelOptions

OURS = "omni-rl"
BASES: dict[str, type[options.PluginOptions]] = {
    "algo": AlgoOptions,
    "loss": options.LossOptions,
    "model": ModelOptions,
    "data": options.DataOptions,
    "env": options.EnvOptions,
    "reward": options.RewardOptions,
    "metric": options.MetricOptions,
    "learner": backend.LearnerOptions,
    "sampler": backend.SamplerOptions,
    "cluster": backend.ClusterOptions,
    "logger": options.LoggerOptions,
}


_given: ContextVar[Mapping[str, Mapping[str, type[options.PluginOptions]]]] = ContextVar("given")


@contextmanager
def with_plugins(given: Mapping[str, Mapping[str, type[options.PluginOptions]]]) -> Iterator[None]:
    """Inside the block these classes, by group and name, are choices that win over any others."""
    token = _given.set(given)
    try:
        yield
    finally:
        _given.reset(token)


def entry_points(group: str) -> list[metadata.EntryPoint]:
    return list(_installed(tuple(sys.path)).select(group=f"omni_rl.{group}"))


def plugins(group: str) -> dict[str, list[metadata.EntryPoint]]:
    """By name, the entry points that a choice stands for. More than one is a clash.

    One from another package wins over ours, so that a new built-in never breaks a plugin.
    """
    found: dict[str, list[metadata.EntryPoint]] = {}
    for entry in entry_points(group):
        found.setdefault(entry.name, []).append(entry)
    for name, entries in found.items():
        found[name] = [entry for entry in entries if package_of(entry) != OURS] or entries
    return {**plugins("reward"), **found} if group == "metric" else found  # any reward is a metric


def plugin_names(group: str) -> list[str]:
    return sorted({*plugins(group), *_given.get({}).get(group, {})})


def package_of(entry: metadata.EntryPoint) -> str:
    return _name_of(entry.dist) if entry.dist else entry.module


def load_plugin(group: str, name: str) -> type[options.PluginOptions]:
    """The options class of `group=name`."""
    if given := _given.get({}).get(group, {}).get(name):
        return given
    if group in ("reward", "metric") and is_file_choice(name):
        return load_from_file(group, name)
    if not (entries := plugins(group).get(name)):
        raise UserError(
            f"No {group} plugin named {name} is installed. "
            + did_you_mean(name, plugin_names(group))
        )
    packages = " and ".join(sorted(map(package_of, entries)))
    if len(entries) > 1:
        raise UserError(f"{group}={name} is defined by both {packages}. Uninstall one of them.")
    try:
        plugin: Any = _Driver(entries[0]).driver
        if group in ("reward", "metric") and inspect.isfunction(plugin):
            return options_for_function(plugin)
        _check_class(plugin, BASES[entries[0].group.removeprefix("omni_rl.")])
    except (Exception, SystemExit) as error:
        # pydantic quotes the assignment to an attribute that no base class declares.
        fixes = [f"\n{fix}" for old, fix in REMOVED_ATTRIBUTES.items() if f"`{old} =" in str(error)]
        raise UserError(
            f"{group}={name}, from the package {packages}, failed to load {entries[0].value}: "
            f"{type(error).__name__}: {error}{''.join(fixes)}"
        ) from error
    return plugin


def _check_class(plugin: Any, base: type) -> None:
    if not (isinstance(plugin, type) and issubclass(plugin, base)):
        raise TypeError(f"it must be a subclass of {base.__name__}")
    if missing := getattr(plugin, "__abstractmethods__", None):
        raise TypeError(f"it must define {', '.join(sorted(missing))}")


@cache
def _installed(search_path: tuple[str, ...]) -> metadata.EntryPoints:
    """Cached by `sys.path`, because a scan reads a file of every installed package."""
    return metadata.entry_points()  # type: ignore[return-value]


@cache
def _name_of(package: metadata.Distribution) -> str:
    """Cached, because each `name` parses the package's whole description again."""
    return package.name


class _Driver(DriverManager):
    """Loads one known entry point. stevedore's own scan loses the package's name in its cache."""

    def __init__(self, entry: metadata.EntryPoint) -> None:
        self._entry = entry
        super().__init__(entry.group, entry.name)

    def list_entry_points(self) -> list[metadata.EntryPoint]:
        return [self._entry]
