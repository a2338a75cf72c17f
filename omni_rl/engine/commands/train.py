"""The `train` command: all that comes before and after the loop."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from omni_rl.core.garbage import paused_collection
from omni_rl.core.hub import fixed_commits, read_commits, record_commits
from omni_rl.engine.commands.export import export_model
from omni_rl.engine.commands.options import TrainOptions
from omni_rl.engine.commands.paths import resolve_paths
from omni_rl.engine.commands.resources import check_installed, check_memory, check_resources
from omni_rl.engine.dataset.chunks import while_workers_read
from omni_rl.engine.dataset.splits import open_splits
from omni_rl.engine.report import write_report
from omni_rl.engine.storage.checkpoints import Checkpoints
from omni_rl.engine.storage.run_folder import lock_run_dir

if TYPE_CHECKING:
    from omni_rl.engine.train.loop import Trainer

log = logging.getLogger(__name__)


def train(options: TrainOptions, until: Callable[[Trainer], bool] | None = None) -> Path:
    """Train, or resume, and return the run's folder. `until` may end the run after any step."""
    # The cheap checks come first, and no weights are fetched until all have passed.
    options = resolve_paths(options)
    folder = options.run.dir
    assert folder is not None
    check_resources(options)
    with fixed_commits(read_commits(folder)) as commits:
        check_installed(options)
        with while_workers_read(_import_components):
            splits = open_splits(options.data)
        with paused_collection():
            model = options.model.build()
    check_memory(options, model)
    build_trainer = _import_components().build_trainer

    with lock_run_dir(folder, options) as run_id:
        log.info("Run folder: %s", folder)
        record_commits(folder, commits)
        with ExitStack() as stack:
            trainer, preflight = build_trainer(options, splits, model, folder, run_id, stack)
            trainer.until = until
            if trainer.checkpointer.finished.unlogged or not trainer.is_over():
                preflight()
                if trainer.step == 0 and options.run.eval_at_start and splits.validation:
                    trainer.logger.start(trainer.validator.run(0))
                trainer.run()
            else:
                log.info("The run ended at step %d. A larger run.steps continues it.", trainer.step)
        if options.run.export:
            last = Checkpoints(folder).folder(trainer.step)
            export_model(last, folder / "model", options.learner, model)
            log.info("Model: %s", folder / "model")
        log.info("Report: %s", write_report([folder]))
    return folder


def _import_components() -> ModuleType:
    """It imports torch, which takes seconds."""
    with paused_collection():
        from omni_rl.engine.commands import components
    return components
