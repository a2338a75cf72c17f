"""Running points on this machine."""

from __future__ import annotations

import gc
import logging
import os
import signal
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import submitit

from omni_rl.core.errors import StoppedError
from omni_rl.core.signals import blocking, deferred_stop, last_deferred, stopped
from omni_rl.sweeps.options import LocalLauncher
from omni_rl.sweeps.points import Outcome, Point
from omni_rl.sweeps.submitters import LocalSubmitter

log = logging.getLogger(__name__)

_PAUSE = 0.1  # seconds between polls of the jobs


def run_sequentially(points: Sequence[Point]) -> None:
    """Run the points in this process. A failure ends one point; a stop signal ends the sweep."""
    last_deferred.signal_number = 0
    for point in points:
        if number := last_deferred.signal_number:  # it came in the previous point's last step
            raise stopped(number, "the sweep has stopped")
        log.info("%s", point.title)
        try:
            point.run(point.options())
            point.record_outcome(Outcome("finished"))
        except StoppedError as stop:
            point.record_outcome(Outcome("stopped", str(stop), stop.exit_status))
            raise
        except Exception as error:
            point.record_outcome(Outcome.of(error))
        gc.collect()  # the next point needs the memory of this one's model


def run_in_processes(points: Sequence[Point], launcher: LocalLauncher, logs: Path) -> None:
    """One job per point, started once its GPUs are free. submitit would start all at once."""
    keys = launcher.model_dump(include={"timeout_min", "stderr_to_stdout", "max_num_timeout"})
    gpus = _visible_gpus()
    at_once = min(launcher.array_parallelism, len(gpus) or len(os.sched_getaffinity(0)))
    running: dict[submitit.Job[Any], list[str]] = {}

    def wait_for_room(count: int, limit: int) -> list[str]:
        while not stop.signal_number:
            for job in [job for job in running if job.done()]:
                del running[job]
            free = [gpu for gpu in gpus if not any(gpu in held for held in running.values())]
            if len(running) < limit and len(free) >= count:
                return free[:count]
            time.sleep(_PAUSE)
        _stop_jobs(running)
        raise stopped(stop.signal_number, "the sweep has stopped")

    with deferred_stop() as stop:
        for point in points:
            wanted = launcher.gpus_per_node
            wanted = point.gpus_per_node if wanted is None else wanted
            devices = wait_for_room(min(wanted, len(gpus)), at_once)
            submitter = LocalSubmitter(",".join(devices), submitit_folder=logs, **keys)
            # On Ctrl-C, submitit's controller would kill its task within a second.
            with blocking([signal.SIGINT]):
                (job,) = submitter.submit([point], launcher.warning_seconds)
            running[job] = devices
            point.record_job(job.job_id, False, job.paths.stdout)
            log.info("%s has started. Log: %s", point.title, job.paths.stdout)
        wait_for_room(0, 1)


def _stop_jobs(jobs: Collection[submitit.Job[Any]]) -> None:
    """A local job's id is the pid of submitit's controller, which forwards SIGTERM to the task."""
    for job in jobs:
        if not job.done():
            os.kill(int(job.job_id), signal.SIGTERM)
    while not all(job.done() for job in jobs):
        time.sleep(_PAUSE)


def _visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]
