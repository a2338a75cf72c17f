"""The `train` command: all that comes before and after the loop."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from omni_rl.core.errors import RuinedError
from omni_rl.core.hub import fixed_commits, record_commits
from omni_rl.core.logs import counted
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
                    trainer.logger.start(trainer.validator.run(0, swap=True))
                trainer.run()
            elif not trainer.stops_early():
                log.info("The run ended at step %d. A larger run.steps continues it.", trainer.step)
        _conclude(trainer, options, folder)
    return folder


def _conclude(trainer: Trainer, options: TrainOptions, folder: Path) -> None:
    """Export unless the run is ruined, write the report, and end with the verdict."""
    checkpoints, watch = Checkpoints(folder), trainer.logger.watch
    ruin = watch.ruin(is_last=True) if options.run.stop_if_ruined else None
    if trainer.is_out_of_patience():
        count = counted(watch.validations_without_gain, "validation")
        log.info(
            "The run ends at step %d, after %s with no gain (run.patience).", trainer.step, count
        )
    if options.run.export and not ruin:
        export_run(checkpoints.folder(trainer.step), folder, options)
    log.info("Report: %s", write_report([folder]))
    for finding in watch.findings():
        log.warning("%s", finding)
    log.info("%s", watch.verdict())
    if ruin:
        best = f" For the best one: omni-rl export checkpoint={checkpoints.best} to=FOLDER"
        best *= watch.is_best_useful and checkpoints.best.is_symlink()
        raise RuinedError(
            f"Stopped at step {trainer.step}. {ruin.text}\nThe checkpoints are kept, and this step "
            f"is not exported.{best}\nChanged options need a new "
            "run.dir. To go on as it is, add run.stop_if_ruined=false."
        )
