"""Reads the launch arguments of a command line, and expands a sweep by Hydra's grammar."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Transformer
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from omni_rl.config.presets import Presets
from omni_rl.config.schema import Key, find_option, flatten, nest, options_of
from omni_rl.config.validation import build_options
from omni_rl.config.words import read_value, split_words
from omni_rl.core.errors import UserError, did_you_mean
from omni_rl.sweeps.options import LAUNCHERS, Launcher, SlurmLauncher

GROUP = "hydra/launcher"
AT = ("hydra", "launcher")
SWEEPING = ("train", "eval", "check", "doctor")  # the commands that take these words
_FLAGS = ("--multirun", "-m")
_ALIASES = {"hydra.job.name": "hydra.launcher.name", "hydra.launcher": GROUP}
_FOLDER_KEYS = ("hydra.sweep.dir", "hydra.run.dir")
MAX_POINTS = 1000  # Slurm's default limit on the size of a job array
_FUNCTION = re.compile(r"(range|choice|glob|sort|shuffle|interval)\(")


@dataclass(frozen=True)
class Launch:
    multirun: bool
    launcher: Launcher
    words: Sequence[str]  # the rest of the command line


def asks_to_launch(words: Sequence[str]) -> bool:
    return any(word in _FLAGS or _is_hydras(word) for word in words)


def launcher_names(presets: Presets) -> list[str]:
    return sorted({*LAUNCHERS, *presets.names(GROUP)})


def read_launch(words: Sequence[str]) -> Launch:
    rest = [word for word in words if word not in _FLAGS and not _is_hydras(word)]
    others = split_words(rest, ())
    given = split_words([word for word in words if _is_hydras(word)], ()).texts
    texts = {_ALIASES.get(name := ".".join(key), name): text for key, text in given.items()}
    for name in (name for name in _FOLDER_KEYS if name in texts):
        folder = texts.pop(name)
        if others.texts.setdefault(("run", "dir"), folder) != folder:
            raise UserError(f"{name} and run.dir name the same folder. Give one of them.")
        rest.append(f"run.dir={folder}")
    launcher = _launcher(texts.pop(GROUP, "basic"), texts, Presets(others.config_dirs))
    return Launch(any(word in _FLAGS for word in words), launcher, rest)


def _is_hydras(word: str) -> bool:
    return word.lstrip("+").startswith(("hydra.", "hydra/"))


def _launcher(choice: str, texts: Mapping[str, str], presets: Presets) -> Launcher:
    kind, values = _preset(choice, presets)
    known = {option.key: option for option in options_of(kind, AT)}
    for name, text in texts.items():
        key = tuple(name.split("."))
        values.update(flatten(read_value(text, known.get(key)), key))
    for key in (key for key in values if not find_option(known, key)):
        if find_option({option.key: option for option in options_of(SlurmLauncher, AT)}, key):
            hint = f"It is one of {GROUP}=slurm."
        elif key[:2] == AT and key[2:]:
            hint = did_you_mean(key[2], kind.model_fields)
        else:
            hint = did_you_mean(".".join(key), [GROUP, "hydra.launcher.KEY", *_FOLDER_KEYS])
        raise UserError(f"{'.'.join(key)} is not an option of {GROUP}={choice}. {hint}")
    return build_options(kind, AT, nest({key[2:]: value for key, value in values.items()}))


def _preset(
    name: str, presets: Presets, seen: Sequence[str] = ()
) -> tuple[type[Launcher], dict[Key, Any]]:
    """Follow a preset's `defaults` to a built-in launcher. Returns its class and the values set."""
    if name not in (names := launcher_names(presets)):
        raise UserError(f"{GROUP}={name} is not a choice. {did_you_mean(name, names)}")
    file = presets.file(f"{GROUP}/{name}")
    if file is None or name in seen:
        if name not in LAUNCHERS:
            raise UserError(f"{file} extends itself. Start it with `defaults: [submitit_slurm]`.")
        return LAUNCHERS[name], {}
    setup_globals()
    try:
        content: Any = OmegaConf.to_container(OmegaConf.load(file), resolve=True)
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(f"{file} cannot be read. For a shell's ${{ write \\${{.\n{error}") from None
    listed = content.pop("defaults", [name]) if isinstance(content, dict) else None
    bases = [base for base in listed if base != "_self_"] if isinstance(listed, list) else []
    if len(bases) != 1:
        raise UserError(f"{file} must name one launcher to extend, as in `defaults: [slurm]`.")
    kind, values = _preset(str(bases[0]), presets, [*seen, name])
    return kind, values | dict(flatten(content, AT) if content else ())


@dataclass(frozen=True)
class Combination:
    words: Sequence[str]
    swept: Sequence[str]  # the words whose values differ between combinations


def expand(words: Sequence[str]) -> list[Combination]:
    """Every combination, with the last key varying fastest. A repeated key takes its last value."""
    given = split_words(words, ())
    folders = [f"--config-dir={folder}" for folder in given.config_dirs]
    axes = []
    for key, text in given.texts.items():
        name = ".".join(key)
        axes.append([f"{name}={value}" for value in _values(name, text, given.config_dirs)])
    if math.prod(map(len, axes)) > MAX_POINTS:
        raise UserError(f"This sweep has over {MAX_POINTS} points. Split it into several.")
    return [
        Combination(
            [*folders, *chosen], [w for w, axis in zip(chosen, axes, strict=True) if axis[1:]]
        )
        for chosen in product(*axes)
    ]


def looks_like_a_sweep(word: str) -> bool:
    try:
        return OverridesParser.create().parse_override(word).is_sweep_override()
    except HydraException:
        return False


def _values(name: str, text: str, config_dirs: Sequence[Path]) -> list[str]:
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException as error:
        if "," not in text and not _FUNCTION.match(text):
            return [text]
        if not re.search(r"""[\s'"\\()\[\]{}]|,,|^,|,$""", text):
            return text.split(",")  # Hydra's grammar rejects accented letters and ~
        raise UserError(
            f"{name}={text} cannot be read as a sweep: {str(error).splitlines()[0]}. Quote each "
            f"text that has commas or spaces, as in \"{name}='a, b','c'\"."
        ) from None
    if not override.is_sweep_override():
        value = override.value()
        return [value if isinstance(value, str) and "\\," in text else text]
    if not override.is_discrete_sweep():
        raise UserError(f"{name}={text} is continuous. List the values, or use range(A,B,STEP).")
    if isinstance(pattern := override.value(), Glob):
        values = pattern.filter(Presets(config_dirs).names(name))
    else:
        # Strings are not escaped again, because `compose` reads each value literally.
        items = islice(override.sweep_iterator(), MAX_POINTS + 1)
        values = [item if isinstance(item, str) else Transformer.str(item) for item in items]
    if not values:
        raise UserError(f"{name}={text} gives no value to sweep over.")
    return values
