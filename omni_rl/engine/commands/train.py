"""The `train` command: all that comes before and after the loop."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from omni_rl.core.hub import fixed_commits, record_commits
from omni_rl.engine.commands.export import export_run
from omni_rl.engine.options.train import TrainOptions
from omni_rl.engine.plan.plan import plan_run
from omni_rl.engine.report import write_report
from omni_rl.engine.storage.checkpoints import Checkpoints
from omni_rl.engine.storage.run_folder import lock_run_dir, read_config
from omni_rl.engine.upgrade import kept_words

if TYPE_CHECKING:
    from omni_rl.engine.train.loop import Trainer

log = logging.getLogger(__name__)


def train(options: TrainOptions, until: Callable[[Trainer], bool] | None = None) -> Path:
    """Train, or resume, and return the run's folder. `until` may end the run after any step."""
    plan = plan_run(options)
    options, folder, commits = plan.options, plan.folder, plan.commits
    from omni_rl.engine.plan.components import build_trainer  # it imports torch

    with lock_run_dir(folder, options) as run_id, fixed_commits(commits):
        log.info("Run folder: %s", folder)
        if kept := kept_words(read_config(folder, "algo") or {}):
            log.info("It keeps the defaults of the release that began it: %s", kept)
        record_commits(folder, commits)
        with ExitStack() as stack:
            trainer, preflight = build_trainer(plan, run_id, stack)
            trainer.until = until
            if trainer.checkpointer.finished.unlogged or not trainer.is_over():
                preflight()
                if trainer.step == 0 and options.run.eval_at_start and plan.splits.validation:
                    trainer.logger.start(trainer.validator.run(0))
                trainer.run()
            else:
                log.info("The run ended at step %d. A larger run.steps continues it.", trainer.step)
        checkpoints = Checkpoints(folder)
        if checkpoints.best.is_symlink():
            log.info("Best validated step: %s (%s)", checkpoints.best, checkpoints.best.readlink())
        if options.run.export:
            export_run(checkpoints.folder(trainer.step), folder, options)
        log.info("Report: %s", write_report([folder]))
    return folder
