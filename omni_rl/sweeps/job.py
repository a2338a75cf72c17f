"""A job's entry point. Rank 0 runs the point, and other ranks join its Ray cluster as nodes."""

from __future__ import annotations

import hashlib
import logging
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from submitit.local.local import LOCAL_REQUEUE_RETURN_CODE

from omni_rl.cluster.network import LOOPBACK, address_towards
from omni_rl.cluster.ray_node import RayNode
from omni_rl.cluster.ray_options import RayClusterOptions
from omni_rl.core.errors import OmniError, UserError, require_extra
from omni_rl.core.files import write_atomically
from omni_rl.core.logs import set_up_logging
from omni_rl.core.signals import StopRequest, handling, stopped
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
_TOKEN = "RAY_AUTH_TOKEN"
# A line for the batch script. The token is generated in the job and never written to disk.
MAKE_TOKEN = f"export {_TOKEN}=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')"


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


@contextmanager
def ray_head(point: Point) -> Iterator[Any]:
    """On rank 0: start Ray's head if the point needs one, and yield options with its address."""
    options = point.options()
    if not _needs_head(cluster := options.cluster):
        yield options
        return
    rendezvous, here = _Rendezvous(point), socket.gethostname()
    try:
        hosts = [
            rendezvous.read(f"host.{n}", cluster.start_timeout) for n in range(1, cluster.nodes)
        ]
        others = [host for host in hosts if host != here]
        ip = address_towards(others[0]) if others else LOOPBACK
        with closing(RayNode(cluster.workers_per_node, ip)) as head:
            log.info("Ray's head for %d nodes is at %s.", cluster.nodes, head.address)
            rendezvous.write("head", head.address)
            joined = cluster.model_copy(update={"address": head.address})
            yield options.model_copy(update={"cluster": joined})
    finally:
        rendezvous.write("end", "")


def run_ray_node(point: Point, rank: int) -> None:
    """On ranks above 0: run a Ray node until rank 0 has finished, including any last save."""
    if not _needs_head(cluster := point.options().cluster):
        return
    # Before this node joins, no checkpoint depends on it, so SIGTERM may kill it at once.
    on_sigterm = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    rendezvous = _Rendezvous(point)
    rendezvous.write(f"host.{rank}", socket.gethostname())
    # No timeout is needed: Slurm kills this task if rank 0 fails.
    head = rendezvous.read("head")
    ip = address_towards(head.rpartition(":")[0])
    with closing(RayNode(cluster.workers_per_node, ip, head)):
        signal.signal(signal.SIGTERM, on_sigterm)
        log.info("Rank %d has joined Ray at %s. Rank 0's log has the run.", rank, head)
        rendezvous.read("end")


def _needs_head(cluster: Any) -> bool:
    return isinstance(cluster, RayClusterOptions) and cluster.nodes > 1 and not cluster.is_remote


class _Rendezvous:
    """Small files through which a job's nodes exchange addresses, new after each requeue."""

    def __init__(self, point: Point) -> None:
        require_extra("ray", "ray")
        if not os.environ.get(_TOKEN):
            raise UserError(f"A job of several nodes needs this before srun: {MAKE_TOKEN}")
        names = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID", _TOKEN)
        start = hashlib.sha256(str([os.environ.get(name) for name in names]).encode()).hexdigest()
        self._folder: Path = point.launch_folder / f"nodes-{start[:12]}"
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def write(self, name: str, text: str) -> None:
        write_atomically(self._folder / name, text)

    def read(self, name: str, seconds: float = math.inf) -> str:
        path, deadline = self._folder / name, time.monotonic() + seconds
        # List the folder instead of calling exists(): NFS caches a miss for up to a minute.
        while path not in self._folder.iterdir():
            if time.monotonic() > deadline:
                raise OmniError(
                    f"No other node wrote {path} within cluster.start_timeout={seconds:g} s. "
                    "run.dir must be on storage that all nodes share."
                )
            time.sleep(0.5)
        return path.read_text(encoding="utf-8")
