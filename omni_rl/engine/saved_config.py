"""The config.yaml of a run or an evaluation, by which the same command resumes it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from omni_rl.core.errors import UserError
from omni_rl.core.files import write_atomically
from omni_rl.core.options import Options
from omni_rl.engine.checkpoints import refuse_newer_format
from omni_rl.engine.resume import changes


def write_config(folder: Path, header: Mapping[str, Any], options: Options) -> None:
    config = {**header, **options.model_dump(mode="json")}
    text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    write_atomically(folder / "config.yaml", text)


def read_config(folder: Path, section: str) -> dict[str, Any] | None:
    """None unless it is ours and has `section`, which tells one command's from another's."""
    try:
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
    except (OSError, yaml.YAMLError):
        return None
    if not isinstance(config, dict):
        return None
    refuse_newer_format(folder, config.get("format_version"))
    return config if {"format_version", section} <= config.keys() else None


def refuse_changes(folder: Path, what: str, saved: Mapping[str, Any], options: Options) -> None:
    if lines := "".join(f"\n  {line}" for line in changes(saved, options)):
        raise UserError(
            f"{folder} holds {what} with other options:{lines}\n"
            "Put them back to resume it, or give a new run.dir."
        )
