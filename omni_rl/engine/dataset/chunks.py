"""Working through many rows in chunks, on all cores and under a progress bar."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

from omni_rl.core.errors import OmniError
from omni_rl.engine.report.progress import ProgressBar

T = TypeVar("T")

CHUNK_ROWS = 1000
_MAX_PROCESSES = 16  # more would crowd a shared login node
_work: Callable[[range], Any]  # set in a worker


def map_chunks(work: Callable[[range], T], rows: int, label: str, may_fork: bool) -> Iterator[T]:
    """`work` of each chunk, in order. Workers are forked, since rows cannot be pickled."""
    size = min(CHUNK_ROWS, rows // 100 + 1)  # so that the bar moves on a few slow rows too
    chunks = [range(at, min(at + size, rows)) for at in range(0, rows, size)]
    # Forking is not safe on macOS.
    cores = len(os.sched_getaffinity(0)) if may_fork and sys.platform == "linux" else 1
    with ExitStack() as stack:
        results: Iterator[T] = map(work, chunks)
        if cores > 1:
            fork = multiprocessing.get_context("fork")
            pool = ProcessPoolExecutor(min(cores, _MAX_PROCESSES), fork, _start_worker, (work,))
            stack.callback(pool.shutdown, cancel_futures=True)
            results = pool.map(_run, chunks)  # this forks, so it comes before the bar's thread
        bar = stack.enter_context(ProgressBar(label, rows))
        try:
            for chunk, result in zip(chunks, results, strict=True):
                bar.advance(count=len(chunk))
                yield result
        except BrokenExecutor:
            raise OmniError(
                f"{label}: a worker process was killed, perhaps for its memory. To use one "
                "process, start the command with `taskset --cpu-list 0`."
            ) from None


def _start_worker(work: Callable[[range], Any]) -> None:
    global _work
    _work = work
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # the parent's OpenMP threads do not exist here
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A worker would otherwise wait for ever for a parent that was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run(chunk: range) -> Any:
    return _work(chunk)
