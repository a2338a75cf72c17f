"""Describes choices and options, for `list`, `--help` and the reference page."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from omni_rl.config.presets import Presets
from omni_rl.config.registry import load_plugin, plugins
from omni_rl.config.schema import Option
from omni_rl.core.errors import UserError
from omni_rl.core.options import PluginOptions
from omni_rl.core.plugins import OURS, entry_points, package_of


@dataclass(frozen=True)
class Choice:
    name: str
    summary: str = ""
    package: str = ""  # of its plugin; empty for a preset that extends another
    options: type[PluginOptions] | None = None
    error: str = ""  # why it cannot be chosen
    replaces_built_in: bool = False


def choices_of(group: str, presets: Presets) -> Iterator[Choice]:
    """Imports every plugin of the group."""
    packages = {name: package_of(entries[0]) for name, entries in plugins(group).items()}
    ours = {entry.name for entry in entry_points(group) if package_of(entry) == OURS}
    for name in presets.names(group):
        package = packages.get(name, "")
        try:
            file = presets.file(f"{group}/{name}")
            options = load_plugin(group, name) if package else None
        except UserError as error:
            yield Choice(name, package=package, error=str(error))
            continue
        docstring = options.__doc__ if options else None
        summary = (docstring or "").strip().split("\n\n")[0] or (_comment(file) if file else "")
        replaces = name in ours and package != OURS
        yield Choice(name, " ".join(summary.split()), package, options, replaces_built_in=replaces)


def show_value(value: Any) -> str:
    """A value as it would be typed."""
    if value is ...:
        return "(required)"
    value = to_jsonable_python(value, serialize_unknown=True)
    if isinstance(value, list):
        return f"[{','.join(map(show_value, value))}]"
    is_plain = isinstance(value, str) and value.isprintable() and value and " " not in value
    return value if is_plain else json.dumps(value, ensure_ascii=False).replace("e-0", "e-")


def show_help(option: Option) -> str:
    values = ", ".join(map(show_value, option.literals))
    return f"{option.help} Values: {values}.".strip() if values else option.help


def _comment(file: Path) -> str:
    """A preset's summary is the comment at its top."""
    lines = takewhile(lambda line: line.startswith("#"), file.read_text("utf-8").splitlines())
    return " ".join(line.lstrip("# ") for line in lines if "@package" not in line)
