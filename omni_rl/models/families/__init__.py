"""Model families by `model_type`: the entry points of `omni_rl.family`."""

from __future__ import annotations

import inspect
from importlib import metadata

from omni_rl.core.errors import UserError
from omni_rl.models.base import Model

_OWN_PACKAGE = "omni-rl"


def find_family(model_type: str) -> type[Model] | None:
    """The family registered for `model_type`. A third-party plugin overrides a built-in one."""
    entries = list(metadata.entry_points(group="omni_rl.family", name=model_type))
    entries = [entry for entry in entries if _package(entry) != _OWN_PACKAGE] or entries
    if not entries:
        return None
    packages = " and ".join(sorted(map(_package, entries)))
    if len(entries) > 1:
        raise UserError(
            f"The model family {model_type} is defined by both {packages}. Uninstall one of them."
        )
    try:
        family = entries[0].load()
        if not (isinstance(family, type) and issubclass(family, Model)):
            raise TypeError("it must be a subclass of omni_rl.models.base.Model")
        if inspect.isabstract(family):
            raise TypeError(f"it must define {', '.join(sorted(family.__abstractmethods__))}")
    except (Exception, SystemExit) as error:
        raise UserError(
            f"The model family {model_type}, from the package {packages}, failed to load "
            f"{entries[0].value}: {type(error).__name__}: {error}\nFix or uninstall that package."
        ) from error
    return family


def _package(entry: metadata.EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module
