"""A job's entry point. Rank 0 runs the point, and other ranks join its Ray cluster as nodes."""

from __future__ import annotations

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from submitit.local.local import LOCAL_REQUEUE_RETURN_CODE

from omni_rl.core.errors import OmniError
from omni_rl.core.logs import set_up_logging
from omni_rl.core.signals import StopRequest, handling, stopped
from omni_rl.sweeps.job_nodes import ray_head, run_ray_node
from omni_rl.sweeps.points import Outcome, Point

log = logging.getLogger(__name__)

# The variable names a file that the task creates to have the batch script requeue the job. The task
# cannot do so itself: its container may lack scontrol, and srun may report another rank's exit
# status.
REQUEUE_FILE = "OMNI_RL_REQUEUE_FILE"
_SIGNALS = (signal.SIGTERM, signal.SIGUSR2)
_MAX_STALLED_REQUEUES = 2  # time limits in a row; one may be lost to a cold cache or a slow disk
_NO_PROGRESS = (
    f"Not requeued: {_MAX_STALLED_REQUEUES} time limits in a row passed with no step or reply "
    "saved. The log shows how far it got. If it is only slow, raise the limit "
    "(hydra.launcher.timeout_min)."
)


def run_local_task(point: Point, max_timeouts: int, devices: str) -> NoReturn:
    os.environ["CUDA_VISIBLE_DEVICES"] = devices
    sys.exit(_run(point, max_timeouts, os.environ["SUBMITIT_LOCAL_JOB_ID"], 0))


def run_slurm_task(point: Point, max_timeouts: int) -> NoReturn:
    status = _run(point, max_timeouts, os.environ["SLURM_JOB_ID"], int(os.environ["SLURM_PROCID"]))
    if status == LOCAL_REQUEUE_RETURN_CODE and REQUEUE_FILE in os.environ:
        Path(os.environ[REQUEUE_FILE]).touch()
    sys.exit(status)


def _run(point: Point, max_timeouts: int, job_id: str, rank: int) -> int:
    # submitit's own handlers would requeue without saving.
    for number in (*_SIGNALS, signal.SIGCONT):
        signal.signal(number, lambda *_: None)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    set_up_logging()
    point.record_outcome(None, rank)
    at_start = point.progress()
    try:
        if rank:
            run_ray_node(point, rank)
            return 0
        with _stop_at_once(), ray_head(point) as options:
            point.run(options)
        outcome = Outcome("finished")
    except Exception as error:
        outcome = Outcome.of(error)
    if rank:
        outcome = replace(outcome, cause=f"Rank {rank}: {outcome.cause}")
    elif outcome.exit_status == 128 + signal.SIGUSR2:
        total, in_vain = point.count_timeout(job_id, point.progress() != at_start)
        if total > max_timeouts:
            limit = f"Not requeued, because hydra.launcher.max_num_timeout={max_timeouts}."
            log.warning(limit)
            outcome = replace(outcome, cause=f"{outcome.cause} {limit}")
        elif in_vain >= _MAX_STALLED_REQUEUES:
            outcome = Outcome.of(OmniError(_NO_PROGRESS))
        else:
            log.info("The time limit is near, so job %s is requeued.", job_id)
            outcome = replace(outcome, exit_status=LOCAL_REQUEUE_RETURN_CODE)
    point.record_outcome(outcome, rank)
    return outcome.exit_status


@contextmanager
def _stop_at_once() -> Iterator[None]:
    """Stop immediately on a signal: start-up, export and `eval` have nothing to save.

    The training loop installs its own handler, which checkpoints first.
    """
    request = StopRequest()

    def interrupt(number: int, _: object) -> None:
        if not request.signal_number:
            request.signal_number = number
            raise KeyboardInterrupt  # libraries that catch Exception let this one through

    try:
        with handling(_SIGNALS, interrupt):
            yield
    except BaseException as error:
        if not request.signal_number:
            raise
        raise stopped(request.signal_number, "stopped with nothing unsaved") from error
