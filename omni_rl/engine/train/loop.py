"""The one training loop, for every algorithm and back end."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from omni_rl.core.errors import OmniError
from omni_rl.core.objective import Needs
from omni_rl.core.options import OptimOptions
from omni_rl.core.signals import StopRequest, deferred_stop
from omni_rl.engine.options.run import RunOptions
from omni_rl.engine.storage.run_logger import RunLogger, Validation
from omni_rl.engine.train.checkpointer import Checkpointer
from omni_rl.engine.train.sources import Batch, BatchSource, timed
from omni_rl.engine.train.updates import Updater, learning_rate, minibatches
from omni_rl.engine.train.validator import Validator

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    source: BatchSource
    updater: Updater
    needs: Needs  # the columns that the algorithm and the loss read
    validator: Validator
    checkpointer: Checkpointer
    logger: RunLogger
    options: RunOptions
    optim: OptimOptions
    updates_per_step: int
    last_step: int
    before_step: Callable[[], None] = lambda: None
    until: Callable[[Trainer], bool] | None = None  # may end the run after any step

    @property
    def step(self) -> int:
        """The last one trained."""
        return self.checkpointer.finished.step

    def run(self) -> None:
        with deferred_stop() as stop, self.checkpointer.guard(self.logger):
            # A run that was stopped before a step's validation resumes with that validation.
            last = bool(self.checkpointer.finished.unlogged) and self._finish_step(stop)
            while not last:
                self.before_step()
                self._train_step(self.step + 1)
                last = self._finish_step(stop)

    def _train_step(self, step: int) -> None:
        metrics: dict[str, float] = {}
        bad_steps = self.checkpointer.finished.bad_steps + 1  # if this one is bad too
        with timed(metrics, "step"):
            batch = self.source.next(step)
            self._limit_bad_steps(step, bad_steps, batch.failure)
            updates = self.source.while_training(step, lambda: self._learn(step, batch, metrics))
        fault = "the gradient was not finite." if updates["updates/skipped"] else batch.failure
        self.checkpointer.trained(
            step, batch, bad_steps if fault else 0, {**updates, **batch.metrics, **metrics}
        )
        if fault:
            log.warning("Step %d skipped an update: %s", step, fault)
            self._limit_bad_steps(step, bad_steps, fault)

    def _learn(self, step: int, batch: Batch, times: dict[str, float]) -> dict[str, float]:
        with timed(times, "logprobs"):
            examples = self.updater.add_columns(batch.examples, self.needs)
            examples = self.updater.algo.annotate(examples)
        self.logger.rollouts(step, batch.trajectories, examples)
        lr = learning_rate(self.optim, step, self.last_step)
        self.checkpointer.begin_update()
        with timed(times, "train"):
            return self.updater.update(minibatches(examples, self.updates_per_step), lr)

    def _finish_step(self, stop: StopRequest) -> bool:
        """Validate, log and save the step that was just trained. Returns whether it is the last."""
        step, metrics, last = self.step, dict(self.checkpointer.finished.unlogged), self.is_over()
        validation = Validation({})
        if self.validator.sets and (last or self.is_due(self.options.eval_every)):
            is_first = step == self.options.eval_every and not self.options.eval_at_start
            swap = is_first or last or self._may_stop_early()
            with timed(metrics, "validation"):
                validation = self.validator.run(
                    step, swap, may_stop=lambda: stop.raise_if_signalled(step)
                )
        self.logger.step(step, metrics, validation)
        last = last or self.stops_early()
        self.checkpointer.logged(validation, save=last or self.is_due(self.options.save_every))
        if not last:
            stop.raise_if_signalled(step)
        return last

    def is_due(self, period: int) -> bool:
        return period > 0 and self.step % period == 0

    def stops_early(self) -> bool:
        """It follows from the logs, so the same command stops again and trains no further."""
        is_ruined = self.options.stop_if_ruined and self.logger.watch.ruin() is not None
        return is_ruined or self.is_out_of_patience()

    def _may_stop_early(self) -> bool:
        """Whether the next validation can be the run's last."""
        is_failing = self.options.stop_if_ruined and self.logger.watch.ruin(is_last=True)
        return bool(is_failing) or self.is_out_of_patience(after=1)

    def is_out_of_patience(self, after: int = 0) -> bool:
        """`after` so many more validations without a gain."""
        return self.logger.watch.validations_without_gain + after >= (
            self.options.patience or math.inf
        )

    def is_over(self) -> bool:
        # Skipped rows and resampled prompts can use up the epochs before the last step.
        epochs = self.options.epochs or (math.inf if self.options.steps else 1)
        if self.step >= self.last_step or self.source.epoch >= epochs or self.stops_early():
            return True
        return bool(self.step and self.until and self.until(self))

    def _limit_bad_steps(self, step: int, count: int, fault: str) -> None:
        if fault and count >= self.options.max_bad_steps:
            raise OmniError(
                f"Stopping at step {step}, after {count} bad steps in a row "
                f"(run.max_bad_steps): {fault}"
            )
