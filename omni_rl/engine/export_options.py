"""The options of `export`."""

from __future__ import annotations

from pathlib import Path

from omni_rl.core.options import Options


class ExportOptions(Options):
    checkpoint: Path
    """A folder such as RUN/checkpoints/step_100."""
    to: Path
    """The folder to write: a new or empty one, or an earlier export."""
    adapter: bool = False
    """Write a LoRA run's adapter alone, for peft and vLLM, rather than merging it."""
    base: str | None = None
    """The base model, if it has moved since the run."""
