"""Regenerates the tables of docs/configuration.md: `python -m omni_rl.config.reference`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from omni_rl.config.catalog import choices_of, show_help, show_value
from omni_rl.config.commands import COMMANDS
from omni_rl.config.presets import BUILT_IN, GROUPS, LIST_GROUPS, Presets
from omni_rl.config.registry import BASES
from omni_rl.config.schema import Option, options_of
from omni_rl.core.errors import UserError
from omni_rl.core.files import write_atomically
from omni_rl.core.plugins import OURS

MARKER = "<!-- Generated from here on by `python -m omni_rl.config.reference`. -->"


def updated(page: str) -> str:
    """`page` with all that follows its marker written anew."""
    return "\n\n".join([page.partition(MARKER)[0].rstrip(), MARKER, *_sections()]) + "\n"


def _sections() -> Iterator[str]:
    presets = Presets()
    for group in GROUPS:
        yield from _group_section(group, presets)
    commands: dict[str, list[str]] = {}
    for name, command in COMMANDS.items():
        commands.setdefault(command.options, []).append(name)
    for names in commands.values():
        yield "## Keys of " + ", ".join(f"`{name}`" for name in names)
        options = list(options_of(COMMANDS[names[0]].options_class))
        if names == ["demo"]:
            yield "Those of `train`, with the values in `conf/demo.yaml`, and:"
            inherited = list(options_of(COMMANDS["train"].options_class))
            options = [option for option in options if option not in inherited]
        yield _option_table(options)


def _group_section(group: str, presets: Presets) -> Iterator[str]:
    """Built-in choices only, so that the page does not depend on what else is installed."""
    choices = [
        choice
        for choice in choices_of(group, presets)
        if choice.package == OURS or (BUILT_IN / group / f"{choice.name}.yaml").exists()
    ]
    if errors := [choice.error for choice in choices if choice.error]:
        raise UserError("\n".join(errors))
    yield f"## `{group}`"
    yield _table(("Choice", "What it is"), [(f"`{c.name}`", c.summary) for c in choices])
    if group not in BASES:
        return
    at = (group, "NAME") if group in LIST_GROUPS else (group,)
    common = list(options_of(BASES[group], at))
    if common:
        yield f"Every `{group}` has these keys."
        yield _option_table(common)
    # An option that several choices share is shown once.
    owners: dict[tuple[str, ...], list[Option]] = {}
    # A reward that serves as a metric has its keys listed under `reward`.
    plugins = {c.name: c.options for c in choices if c.options}
    own = {n: list(options_of(p, at)) for n, p in plugins.items() if issubclass(p, BASES[group])}
    for options in own.values():
        for option in (option for option in options if option not in common):
            listed = owners.setdefault(tuple(name for name in own if option in own[name]), [])
            listed += [] if option in listed else [option]
    for names, options in owners.items():
        yield "With " + ", ".join(f"`{name}`" for name in names) + ":"
        table = _option_table(options)
        yield table.replace(".NAME.", f".{names[0]}.") if len(names) == 1 else table


def _option_table(options: Iterable[Option]) -> str:
    rows = [(f"`{o.name}`", f"`{show_value(o.default)}`", show_help(o)) for o in options]
    return _table(("Key", "Default", "Meaning"), rows)


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join("| " + " | ".join(map(_escape, line)) + " |" for line in lines)


def _escape(cell: str) -> str:
    """Markdown would take `|` for a column's end, and <answer> outside backticks for HTML."""
    pieces = cell.replace("|", "\\|").split("`")
    return "`".join(p if index % 2 else p.replace("<", "&lt;") for index, p in enumerate(pieces))


if __name__ == "__main__":
    path = Path(sys.argv[1] if sys.argv[1:] else "docs/configuration.md")
    write_atomically(path, updated(path.read_text(encoding="utf-8")))
