"""Claiming a run's folder, and its config.yaml."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from omni_rl import __version__
from omni_rl.core.errors import UserError
from omni_rl.core.files import locked_run_folder, write_atomically
from omni_rl.engine.checkpoints import FORMAT_VERSION, Checkpoints, refuse_newer_format
from omni_rl.engine.options import TrainOptions
from omni_rl.engine.resume import changes

_OWN_NAMES = ("config.yaml", "metrics.jsonl", "rollouts.jsonl", "checkpoints", "model", "samples")
_PACKAGES = ("torch", "transformers", "peft", "datasets", "vllm", "megatron-core", "ray")


@contextmanager
def claim(folder: Path, options: TrainOptions) -> Iterator[str]:
    """Hold the folder for this run, record its options, and yield its lasting id."""
    with locked_run_folder(folder):
        saved = _earlier_config(folder)
        if saved and (changed := list(changes(saved, options))):
            lines = "".join(f"\n  {line}" for line in changed)
            raise UserError(
                f"{folder} holds a run with other options:{lines}\n"
                "Put them back to resume it, or give a new run.dir."
            )
        run_id = str(saved.get("id") or secrets.token_hex(8))
        config = {"format_version": FORMAT_VERSION, "id": run_id, "versions": _versions()}
        config |= options.model_dump(mode="json")
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        write_atomically(folder / "config.yaml", text)
        yield run_id


def _earlier_config(folder: Path) -> dict[str, Any]:
    """The config of the run in `folder`; empty if none has taken a step there."""
    present = [name for name in _OWN_NAMES if (folder / name).exists()]
    if not present:
        return {}
    try:
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
    except (OSError, yaml.YAMLError):
        config = None
    if not isinstance(config, dict) or not {"format_version", "algo"} <= config.keys():
        raise UserError(
            f"{folder} has a {present[0]} that is not from a training run. Give another run.dir."
        )
    refuse_newer_format(folder, config["format_version"])
    metrics = folder / "metrics.jsonl"
    started = Checkpoints(folder).steps() or (metrics.is_file() and metrics.stat().st_size)
    return config if started else {}


def _versions() -> dict[str, str]:
    versions = {"omni_rl": __version__}
    for name in _PACKAGES:
        for distribution in metadata.distributions(name=name):
            versions[name] = distribution.version
    return versions
