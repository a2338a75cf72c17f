"""The one training loop, for every algorithm and back end."""

from __future__ import annotations

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from omni_rl.core.errors import OmniError, StoppedError, UserError
from omni_rl.core.protocols import RunInfo
from omni_rl.engine.checkpoints import LEARNER_FOLDER, Checkpoints, Progress, require_same_base
from omni_rl.engine.display import Display
from omni_rl.engine.feed import Rows
from omni_rl.engine.journal import Journal
from omni_rl.engine.options import TrainOptions
from omni_rl.engine.parts import Parts
from omni_rl.engine.preflight import default_tolerance, preflight, probe_prompts
from omni_rl.engine.sources import Batch, given_examples, roll_out
from omni_rl.engine.stopping import deferred_stop
from omni_rl.engine.updates import learning_rate, run_updates, shares, with_logprobs
from omni_rl.engine.validation import Answer, Validation, validate_answers, validate_loss

log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self, options: TrainOptions, parts: Parts, run_id: str, resumed: Progress | None
    ) -> None:
        assert options.run.dir is not None
        self.options, self.parts = options, parts
        self.step = 0  # the last one finished
        self.last_step = _last_step(options, len(parts.feed.rows.split))
        self._bad_steps = 0
        self._published: int | None = None
        self._times: dict[str, float] = {}
        self._checkpoints = Checkpoints(options.run.dir)
        if resumed is not None:
            self._restore(resumed)
        config = options.model_dump(mode="json")
        run = RunInfo(options.run.dir, run_id, config, self.step + 1, options.run.sweep)
        sizes = resumed.log_sizes if resumed else {}
        self._journal = Journal(run, parts.model, options.logger, sizes)
        self._display = Display(options.algo.plugin, self.step, self.last_step)

    def run(self, until: Callable[[Trainer], bool] | None = None) -> None:
        run = self.options.run
        if self._is_over() or (self.step and until and until(self)):
            log.info("The run ended at step %d. A larger run.steps continues it.", self.step)
            return
        self._preflight()
        if self.step == 0 and run.eval_at_start and self.parts.validation:
            start = self._validate()
            self._journal.start(start)
            self._display.validation(0, start.metrics)
        finished = False
        with deferred_stop() as stop:
            while not finished:
                self._times = {}
                with self._timed("step"):
                    metrics = self._train_one_step()
                finished = self._is_over() or bool(until and until(self))
                validation = Validation({})
                with self._saving_on_error():
                    try:
                        if self.parts.validation and (finished or self._due(run.eval_every)):
                            with self._timed("validation"):
                                validation = self._validate()
                    finally:
                        metrics |= {**validation.metrics, **self._times}
                        self._journal.step(self.step, metrics, validation.samples)
                self._display.step(self.step, metrics)
                stopping = stop.signal_number and not finished
                if finished or stopping or self._due(run.save_every):
                    self._save(self._progress(validation))
                    self._checkpoints.prune(run.keep_last, run.keep_best)
                if stopping:
                    name = signal.Signals(stop.signal_number).name
                    message = f"{name}: saved step {self.step}. The same command resumes."
                    raise StoppedError(message, stop.signal_number)

    def _train_one_step(self) -> dict[str, float]:
        options, parts, step = self.options, self.parts, self.step + 1
        learner, updates = parts.workers.learner, options.algo.updates_per_step
        with self._saving_on_error():
            batch = self._next_batch(step)
            if batch.failure:
                self._count_bad_step(step, batch.failure)
        with self._timed("logprobs"):
            # With one update, the old policy is the one being trained, and needs no pass.
            needs = options.algo.needs | (parts.loss.needs - ({"old"} if updates == 1 else set()))
            examples = parts.algo.annotate(with_logprobs(learner, batch.examples, needs))
        with self._timed("train"):
            lr = learning_rate(options.optim, step, self.last_step)
            metrics = run_updates(learner, parts.algo, parts.loss, shares(examples, updates), lr)
        self.step = step
        self._journal.rollouts(step, batch.trajectories, examples)
        if metrics["updates/skipped"]:
            self._count_bad_step(step, "the gradient was not finite.")
        elif not batch.failure:
            self._bad_steps = 0
        return {
            **metrics,
            **batch.metrics,
            "epoch": self._epoch,
            "data/skipped_rows": parts.feed.skipped,
        }

    def _next_batch(self, step: int) -> Batch:
        options, parts = self.options, self.parts
        if options.algo.source != "rollouts":
            with self._timed("data"):
                return Batch(given_examples(parts.feed.take(options.algo.prompts_per_step)))
        with self._timed("publish"):
            self._publish()
        with self._timed("rollout"):
            return parts.loop.run(roll_out(options, parts.feed, parts.episodes, parts.algo, step))

    def _publish(self) -> None:
        if self._published != self.step:
            self.parts.workers.publish(self.step)
            self._published = self.step

    def answer(self, rows: Rows, control: bool = True) -> Validation:
        """Answer `rows` greedily with the current weights."""
        self._publish()
        limit = self.options.sampler.max_new_tokens
        return self.parts.loop.run(validate_answers(rows, self.parts.episodes, limit, control))

    def _validate(self) -> Validation:
        parts, source = self.parts, self.options.algo.source
        metrics: dict[str, float] = {}
        samples: list[Answer] = []
        for name, rows in parts.validation.items():
            results = [self.answer(rows)] if source != "pairs" else []
            if source != "rollouts":
                loss = parts.algo.objective(parts.loss)
                results.append(validate_loss(rows, parts.model, parts.workers.learner, loss))
            prefix = "val" if len(parts.validation) == 1 else f"val/{name}"
            for result in results:
                metrics |= {f"{prefix}/{key}": value for key, value in result.metrics.items()}
                samples += result.samples
        return Validation(metrics, samples)

    def _preflight(self) -> None:
        parts = self.parts
        if prompts := probe_prompts(parts.feed):
            self._publish()
            tolerance = self.options.run.preflight_tolerance or default_tolerance(parts.model)
            temperature = self.options.sampler.temperature
            parts.loop.run(preflight(parts.model, parts.workers, prompts, temperature, tolerance))

    def _count_bad_step(self, step: int, cause: str) -> None:
        self._bad_steps += 1
        if self._bad_steps >= self.options.run.max_bad_steps:
            raise OmniError(
                f"Stopping at step {step}, after {self._bad_steps} bad steps in a row "
                f"(run.max_bad_steps): {cause}"
            )
        log.warning("Step %d skipped an update: %s", step, cause)

    def _progress(self, validation: Validation | None = None) -> Progress:
        parts = self.parts
        return Progress(
            step=self.step,
            position=parts.feed.position,
            skipped_rows=parts.feed.skipped,
            bad_steps=self._bad_steps,
            train_rows=len(parts.feed.rows.split),
            score=validation.score(self.options.algo.source) if validation else None,
            algo=parts.algo.state(),
        )

    def _save(self, progress: Progress) -> None:
        base = self.parts.model.files.fingerprint()
        progress = replace(progress, base=base, log_sizes=self._journal.sizes())
        options = self.options.model_dump(mode="json")
        self._checkpoints.save(progress, options, self.parts.workers.learner.save)

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """For work that leaves the weights alone: a bad row or reward costs no finished step."""
        before = self._progress()
        try:
            yield
        except OmniError:
            if before.step and before.step not in self._checkpoints.steps():
                with suppress(OmniError, OSError):  # the first error is the one to report
                    self._save(before)
                    log.info("Saved step %d.", before.step)
            raise

    def _restore(self, progress: Progress) -> None:
        parts = self.parts
        if progress.train_rows != (rows := len(parts.feed.rows.split)):
            raise UserError(
                f"The data had {progress.train_rows} training rows when this run began, and has "
                f"{rows} now. Put it back to resume, or give a new run.dir."
            )
        require_same_base(progress, parts.model)
        parts.workers.learner.load(self._checkpoints.folder(progress.step) / LEARNER_FOLDER)
        parts.algo.restore(progress.algo)
        parts.feed.position, parts.feed.skipped = progress.position, progress.skipped_rows
        self.step, self._bad_steps = progress.step, progress.bad_steps
        log.info("Resuming after step %d.", self.step)

    @property
    def _epoch(self) -> float:
        return self.parts.feed.position / len(self.parts.feed.rows.split)

    def _is_over(self) -> bool:
        # Skipped rows and redrawn prompts can use up the epochs before the last step.
        run = self.options.run
        epochs = run.epochs or (math.inf if run.steps else 1)
        return self.step >= self.last_step or self._epoch >= epochs

    def _due(self, period: int) -> bool:
        return period > 0 and self.step % period == 0

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._times[f"time/{name}"] = time.perf_counter() - started

    def close(self) -> None:
        self._display.close()
        self._journal.close()


def _last_step(options: TrainOptions, rows: int) -> int:
    steps, epochs = options.run.steps, options.run.epochs
    if steps is not None and epochs is None:
        return steps
    by_epochs = math.ceil((epochs or 1) * rows / options.algo.prompts_per_step)
    return min(by_epochs, steps or by_epochs)
