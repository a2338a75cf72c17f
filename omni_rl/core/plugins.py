"""Finding and loading the entry points of `omni_rl.<group>`. Only a chosen one is imported."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from typing import Any

from stevedore import DriverManager

from omni_rl.core.errors import UserError

OURS = "omni-rl"
# The attributes that an options class could set in an earlier release, and what to do about each.
_REMOVED = {
    "asks_at_once": "The activation cache is gone. Delete `asks_at_once`.",
    "source": "In an algorithm or a loss, rename `source` to `trains_on`.",
}


def entry_points(group: str) -> list[metadata.EntryPoint]:
    return list(_installed(tuple(sys.path)).select(group=f"omni_rl.{group}"))


def winners(group: str) -> dict[str, list[metadata.EntryPoint]]:
    """By name, the entry points that a choice stands for. More than one is a clash.

    One from another package wins over ours, so that a new built-in never breaks a plugin.
    """
    found: dict[str, list[metadata.EntryPoint]] = {}
    for entry in entry_points(group):
        found.setdefault(entry.name, []).append(entry)
    return {n: [e for e in each if package_of(e) != OURS] or each for n, each in found.items()}


def package_of(entry: metadata.EntryPoint) -> str:
    return _name_of(entry.dist) if entry.dist else entry.module


@contextmanager
def loading(what: str, entries: Sequence[metadata.EntryPoint]) -> Iterator[Any]:
    """Yields what the one entry point names. A failure in the block is blamed on its package."""
    packages = " and ".join(sorted(map(package_of, entries)))
    if len(entries) > 1:
        raise UserError(f"{what} is defined by both {packages}. Uninstall one of them.")
    try:
        yield _Driver(entries[0]).driver
    except (Exception, SystemExit) as error:
        # pydantic quotes the assignment to an attribute that no base class declares.
        fixes = [f"\n{fix}" for old, fix in _REMOVED.items() if f"`{old} =" in str(error)]
        raise UserError(
            f"{what}, from the package {packages}, failed to load {entries[0].value}: "
            f"{type(error).__name__}: {error}{''.join(fixes)}"
        ) from error


def subclass_of(base: type, plugin: Any) -> Any:
    if not (isinstance(plugin, type) and issubclass(plugin, base)):
        raise TypeError(f"it must be a subclass of {base.__name__}, from {base.__module__}")
    if missing := getattr(plugin, "__abstractmethods__", None):
        raise TypeError(f"it must define {', '.join(sorted(missing))}")
    return plugin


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
