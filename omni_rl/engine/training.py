"""The `train` command: all that comes before and after the loop."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from omni_rl.engine.checkpoints import Checkpoints
from omni_rl.engine.options import TrainOptions
from omni_rl.engine.resources import check_memory, check_resources
from omni_rl.engine.resume import pinned
from omni_rl.engine.run_folder import claim
from omni_rl.engine.splits import open_splits

if TYPE_CHECKING:
    from omni_rl.engine.loop import Trainer

log = logging.getLogger(__name__)


def train(options: TrainOptions, until: Callable[[Trainer], bool] | None = None) -> Path:
    """Train, or resume, and return the run's folder. `until` may end the run after any step."""
    # The cheap checks come first, and no weights are fetched until all have passed.
    options = pinned(options)
    folder = options.run.dir
    assert folder is not None
    check_resources(options)
    splits = open_splits(options.data)
    model = options.model.build()
    check_memory(options, model)

    from omni_rl.engine.export import export_model
    from omni_rl.engine.loop import Trainer
    from omni_rl.engine.parts import build_parts
    from omni_rl.engine.report import write_report

    with claim(folder, options) as run_id:
        log.info("Run folder: %s", folder)
        checkpoints = Checkpoints(folder)
        with ExitStack() as stack:
            resumed = checkpoints.latest()
            parts = build_parts(options, splits, model, stack)
            trainer = Trainer(options, parts, run_id, resumed)
            stack.callback(trainer.close)
            trainer.run(until)
        if options.run.export:
            export_model(checkpoints.folder(trainer.step), folder / "model", options, model)
            log.info("Model: %s", folder / "model")
        log.info("Report: %s", write_report([folder]))
    return folder
