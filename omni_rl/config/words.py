"""Reads the words of a command line."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from omni_rl.config.presets import LIST_GROUPS
from omni_rl.config.schema import Key, Option
from omni_rl.core.errors import UserError


@dataclass
class Words:
    choices: dict[str, tuple[str, ...]] = field(default_factory=dict)
    texts: dict[Key, str] = field(default_factory=dict)  # parsing one needs its key's type
    config_dirs: list[Path] = field(default_factory=list)


def split_words(words: Sequence[str], groups: Collection[str]) -> Words:
    result, rest = Words(), iter(words)
    for word in rest:
        name, equals, text = word.partition("=")
        name = name.lstrip("+")  # Hydra's prefix for new keys is accepted, and never needed
        if name == "--config-dir":
            folder = Path(text := text or next(rest, "")).expanduser()
            if not text or not folder.is_dir():
                raise UserError(f"--config-dir needs a folder of presets, and '{text}' is not one.")
            result.config_dirs.append(folder)
        elif not (name and equals) or name.startswith("-"):
            raise UserError(
                f"Cannot read '{word}'. Write options as key=value, such as optim.lr=1e-6, and "
                "quote a value that has spaces. --help lists the keys."
            )
        elif name == "data" and name in groups and text.startswith("[") and "," in text:
            # Several sets are a mixture, whose sources go by their choices' names.
            result.choices[name] = ("mix",)
            result.texts |= {(name, "sources", each, name): each for each in _listed(text)}
        elif name in groups:
            result.choices[name] = _names(name, text)
        else:
            result.texts[tuple(name.split("."))] = text
    return result


def read_value(text: str, option: Option | None) -> Any:
    """Text and paths are taken as typed. All else follows Hydra's grammar."""
    if option is None:
        return _parse(text)
    if text == "null" and option.accepts(NoneType):
        return None
    is_list = option.accepts(tuple, list, set, frozenset)
    if option.accepts(str, Path) and not (is_list and text.startswith("[")):
        if not text and option.accepts(Path):
            raise UserError(f"{option.name}= has no value. Give it a path.")
        is_bracketed = text.startswith("{") and option.accepts(dict)
        if not is_bracketed and not option.accepts(int, float):
            return _unquote(text)
    value = _parse(text)
    if is_list and not isinstance(value, list) and all(t is not str for t in option.types):
        return value if option.accepts(int, float, dict) else _parse(f"[{text}]")
    return value


def _listed(text: str) -> tuple[str, ...]:
    names = (_unquote(name.strip()) for name in text.strip("[] ").split(","))
    return tuple(dict.fromkeys(name for name in names if name not in ("", "null")))


def _names(group: str, text: str) -> tuple[str, ...]:
    names = _listed(text)
    if len(names) > 1 and group not in LIST_GROUPS:
        raise UserError(f"{group}={text} names several choices, and a run takes one.")
    return names


def _unquote(text: str) -> str:
    """Hydra's users quote twice, once for the shell and once for Hydra."""
    quote = text[:1]
    is_quoted = quote in ("'", '"') and text.endswith(quote) and text.count(quote) == 2
    return text[1:-1] if is_quoted else text


def _parse(text: str) -> Any:
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        return text if override.is_sweep_override() else override.value()
    except HydraException:
        pass
    try:
        # Hydra's grammar has no accents. This loader leaves every scalar as text.
        return yaml.load(text, yaml.BaseLoader) if text.startswith(("[", "{")) else text
    except yaml.YAMLError:
        return text
