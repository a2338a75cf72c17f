"""The commands that need the options saved in a checkpoint, which only `config` can restore."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from omni_rl.config import restore
from omni_rl.engine.checkpoints import is_checkpoint, saved_options

if TYPE_CHECKING:
    from omni_rl.engine.eval_options import EvalOptions
    from omni_rl.engine.export_options import ExportOptions


def evaluate(options: EvalOptions) -> None:
    from omni_rl.engine.evaluation import evaluate

    if options.model.path and is_checkpoint(folder := Path(options.model.path)):
        from omni_rl.engine.export import checkpoint_model

        model = checkpoint_model(options.model, restore(saved_options(folder)))
        options = options.model_copy(update={"model": model})
    evaluate(options)


def export(options: ExportOptions) -> None:
    run = restore(saved_options(options.checkpoint))
    from omni_rl.engine.export import export  # imports torch, so a bad path is reported first

    export(options, run)
