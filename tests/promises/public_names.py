"""Every name that a program may rely on. `python -m tests.promises.public_names` pins new ones."""

import dataclasses
import inspect
import re
from pathlib import Path
from pkgutil import resolve_name
from typing import Protocol

import omni_rl
import omni_rl.testing
from omni_rl.cli.tools import TOOLS
from omni_rl.config.commands import COMMANDS
from omni_rl.config.presets import BUILT_IN
from omni_rl.config.registry import BASES, load_plugin
from omni_rl.config.schema import known_options, options_of
from omni_rl.core.plugins import entry_points, package_of

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_suffix(".txt")
# What the manual and the example plugins, of any release, import from below the top.
DOCUMENTED = (
    "cluster.ray_node.RayNode",
    "config.compose",
    "config.restore",
    "core.hub.locate",
    "data.clips.read_clips",
    "data.messages.read_messages",
    "data.table_data.TableDataOptions",
    "engine.report.paired_difference",
    "media.audio.load_audio",
    "models.audio_lm.AudioLM",
    "models.base.Encoded",
    "models.base.Model",
    "models.base.Prepared",
    "models.options.METADATA_FILES",
)


def public_names(only_shown):
    manual = _manual() if only_shown else None
    yield from (f"command {name}" for name in [*COMMANDS, *TOOLS])
    for name, command in COMMANDS.items():
        keys = known_options(command.options_class, {})
        yield f"keys of {name}:", *(".".join(key) for key in keys)
    for group in BASES:
        yield f"entry points omni_rl.{group}"
        for entry in entry_points(group):
            if package_of(entry) == "omni-rl":
                options = options_of(load_plugin(group, entry.name))
                yield f"keys of {group}={entry.name}:", *(option.name for option in options)
    yield from (f"preset {path.parent.name}={path.stem}" for path in BUILT_IN.glob("*/*.yaml"))
    for module in (omni_rl, omni_rl.testing):
        for name in module.__all__:
            yield f"{module.__name__}.{name}:", *_members(getattr(module, name), manual)
    for name in DOCUMENTED:
        yield f"omni_rl.{name}:", *_members(resolve_name(f"omni_rl.{name}"), manual)


def _manual():
    """The code in the pages, and the example plugins."""
    pages = [page for page in ROOT.glob("docs/*.md") if page.name != "configuration.md"]
    code = [re.findall(r"```.*?```|`.*?`", page.read_text(), re.DOTALL) for page in pages]
    examples = [file.read_text() for file in ROOT.glob("plugins/*/*/*.py")]
    return "\n".join([*(piece for pieces in code for piece in pieces), *examples])


def _members(value, manual):
    """A class's own public attributes and fields, and its methods' parameters.

    With a `manual`, only those that it shows, and the methods that a plugin must define.
    """

    def shown(pattern):
        return manual is None or re.search(rf"\b{pattern}", manual)

    if inspect.isfunction(value):
        yield from (f"({at}={name})" for at, name in enumerate(inspect.signature(value).parameters))
    if not inspect.isclass(value) or issubclass(value, Exception):
        return
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    for at, field in enumerate(fields):
        if shown(rf"{field.name}\b"):
            yield field.name
            if shown(rf"{value.__name__}\("):
                yield f"{at}={field.name}"
    abstract = getattr(value, "__abstractmethods__", ())
    inherited = {
        n: m for c in value.__mro__[1:] if c.__name__ == "Model" for n, m in vars(c).items()
    }
    for name, member in ((inherited if manual is None else {}) | dict(vars(value))).items():
        is_required = Protocol in value.__bases__ or name in abstract
        if name.startswith(("_", "test_", "model_")) or not (is_required or shown(rf"{name}\b")):
            continue
        yield name
        if inspect.isfunction(member):
            parameters = list(inspect.signature(member).parameters)[1:]
            yield from (f"{name}({at}={parameter})" for at, parameter in enumerate(parameters))


def current(only_shown=True):
    """{heading: names}."""
    rows = ((row,) if isinstance(row, str) else row for row in public_names(only_shown))
    return {heading.rstrip(":"): set(names) for heading, *names in rows}


def pinned():
    rows = (line.partition(":") for line in PINNED.read_text().splitlines())
    return {heading: set(names.split()) for heading, _, names in rows}


if __name__ == "__main__":
    known = pinned() if PINNED.exists() else {}
    for heading, names in current().items():
        known[heading] = known.get(heading, set()) | names
    rows = (" ".join([f"{heading}:", *sorted(names)]) for heading, names in sorted(known.items()))
    PINNED.write_text("\n".join(rows) + "\n")
