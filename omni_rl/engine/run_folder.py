"""Claiming a run's folder."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from omni_rl import __version__
from omni_rl.core.errors import UserError
from omni_rl.core.files import locked_run_folder
from omni_rl.engine.checkpoints import FORMAT_VERSION, Checkpoints
from omni_rl.engine.options import TrainOptions
from omni_rl.engine.saved_config import read_config, refuse_changes, write_config

_OWN_NAMES = ("config.yaml", "metrics.jsonl", "rollouts.jsonl", "checkpoints", "model", "samples")
_PACKAGES = ("torch", "transformers", "peft", "datasets", "vllm", "megatron-core", "ray")


@contextmanager
def claim(folder: Path, options: TrainOptions) -> Iterator[str]:
    """Hold the folder for this run, record its options, and yield its lasting id."""
    with locked_run_folder(folder):
        saved = _earlier_config(folder)
        if saved:
            refuse_changes(folder, "a run", saved, options)
        run_id = str(saved.get("id") or secrets.token_hex(8))
        header = {"format_version": FORMAT_VERSION, "id": run_id, "versions": _versions()}
        write_config(folder, header, options)
        yield run_id


def _earlier_config(folder: Path) -> dict[str, Any]:
    """The config of the run in `folder`; empty if none has taken a step there."""
    present = [name for name in _OWN_NAMES if (folder / name).exists()]
    if not present:
        return {}
    if (config := read_config(folder, "algo")) is None:
        raise UserError(
            f"{folder} has a {present[0]} that is not from a training run. Give another run.dir."
        )
    metrics = folder / "metrics.jsonl"
    started = Checkpoints(folder).steps() or (metrics.is_file() and metrics.stat().st_size)
    return config if started else {}


def _versions() -> dict[str, str]:
    versions = {"omni_rl": __version__}
    for name in _PACKAGES:
        for distribution in metadata.distributions(name=name):
            versions[name] = distribution.version
    return versions
