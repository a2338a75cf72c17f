"""Rewards in a user's own file, chosen as FILE.py:NAME."""

from __future__ import annotations

import ast
import hashlib
import importlib.util
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import Field, create_model, field_validator

from omni_rl.config.function_reward import options_for_function
from omni_rl.core.errors import UserError, did_you_mean
from omni_rl.core.options import MetricOptions, PluginOptions, RewardOptions

_CHOICE = re.compile(r"(.+\.py)(?::([^:]*))?")
_SWIFT_MODULES = ("", ".rewards", ".rewards.orm", ".plugin", ".plugin.orm", ".utils")


def is_file_choice(choice: str) -> bool:
    return bool(_CHOICE.fullmatch(choice))


def short_name(choice: str) -> str:
    """The name that a choice goes by in keys and logs."""
    if not (match := _CHOICE.fullmatch(choice)):
        return choice
    if not match[2]:
        raise UserError(f"{choice} names a file alone. Add its function: {match[1]}:NAME.")
    return match[2]


def load_from_file(group: str, choice: str) -> type[PluginOptions]:
    name = short_name(choice)
    path = Path(choice.removesuffix(f":{name}")).expanduser().resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UserError(f"{group}={choice}: {path} cannot be read: {error.strerror}.") from None
    try:
        return _options_class(path, source, name)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(
            f"{group}={choice} failed to load: {type(error).__name__}: {error}"
        ) from error


@cache
def _options_class(path: Path, source: bytes, name: str) -> type[PluginOptions]:
    module = _run(path, source)
    found = {**getattr(module, "orms", {}), **vars(module)}  # ms-swift's names are in `orms`
    if not callable(plugin := found.get(name)):
        own = [n for n, each in found.items() if getattr(each, "__module__", "") == module.__name__]
        raise UserError(f"{path} has no function or class named {name}. {did_you_mean(name, own)}")
    is_options = isinstance(plugin, type) and issubclass(plugin, RewardOptions | MetricOptions)
    choice, version = f"{path}:{name}", f"{path.name} at {_digest(source)}"

    def unchanged(given: str) -> str:
        if given != version:
            raise ValueError(f"{path} has changed since these options were saved. Put it back")
        return given

    help = "Names the file's content, so that a run never goes on with a changed one."
    options: Any = create_model(
        name,
        __base__=plugin if is_options else options_for_function(plugin),
        __doc__=plugin.__doc__,
        __validators__={
            "_absolute": field_validator("plugin")(lambda _: choice),
            "_unchanged": field_validator("file_version")(unchanged),
        },
        file_version=(str, Field(version, description=help)),
    )
    options.imported_files = _imported_files(path)
    return options


def _imported_files(path: Path) -> dict[str, Path]:
    """By name, the modules beside it that the file imports, and that those do."""
    found: dict[str, Path] = {}
    pending = [path]
    while pending:
        for node in ast.walk(ast.parse(pending.pop().read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                stem = getattr(node, "module", None) or ""
                for name in {stem, *(f"{stem}.{each.name}".lstrip(".") for each in node.names)}:
                    file = path.parent / f"{name.replace('.', '/')}.py"
                    if name not in found and file.is_file():
                        found[name] = file
                        pending.append(file)
    return found


@cache
def _run(path: Path, source: bytes) -> ModuleType:
    module = ModuleType(f"omni_rl_file_{_digest(bytes(path) + source)}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import the files beside it
    with _swift_stand_in():
        exec(compile(source, path, "exec"), vars(module))
    return module


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


class ORM:
    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


@contextmanager
def _swift_stand_in() -> Iterator[None]:
    """The few names that a reward for ms-swift imports, so that ms-swift need not be installed."""
    if importlib.util.find_spec("swift"):
        yield
        return
    names = {"ORM": ORM, "AsyncORM": ORM, "orms": {}, "__path__": []}
    for suffix in _SWIFT_MODULES:
        module = sys.modules[f"swift{suffix}"] = ModuleType(f"swift{suffix}")
        vars(module).update(names, get_logger=lambda *_, **__: logging.getLogger("omni_rl.reward"))
    try:
        yield
    finally:
        for suffix in _SWIFT_MODULES:
            del sys.modules[f"swift{suffix}"]
