"""Gives every call to a worker a deadline, and says which ranks the driver is waiting for."""

from __future__ import annotations

import logging
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from omni_rl.cluster.calls import StuckError

log = logging.getLogger(__name__)

_REPORTS = 6  # a slow call is logged each time this share of its limit has passed
_FRAMES = 12


@dataclass
class _Wait:
    rank: str
    method: str
    ticks: int = 0  # counted and not timed, so that a suspended job is not taken for a stuck one


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._report_ticks = max(2, round(seconds / _REPORTS))
        self._tick = seconds / _REPORTS / self._report_ticks
        self._waits: dict[Future[Any], _Wait] = {}
        self._lock = threading.Lock()
        self._is_running = False

    def watch(
        self, call: Future[Any], rank: str, method: str, unwrap: Callable[[Any], Any] = lambda e: e
    ) -> Future[Any]:
        """A future with `call`'s result or `unwrap` of its error, or `StuckError` once overdue."""
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()

        def pass_on(done: Future[Any]) -> None:
            with self._lock:
                self._waits.pop(outcome, None)
            with suppress(InvalidStateError):  # it was overdue
                if (error := done.exception()) is None:
                    outcome.set_result(done.result())
                else:
                    outcome.set_exception(unwrap(error))

        with self._lock:
            self._waits[outcome] = _Wait(rank, method)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, daemon=True).start()
        call.add_done_callback(pass_on)
        return outcome

    def _run(self) -> None:
        while True:
            time.sleep(self._tick)
            with self._lock:
                self._waits = {call: w for call, w in self._waits.items() if not call.done()}
                if not (waits := dict(self._waits)):
                    self._is_running = False
                    return
            for wait in waits.values():
                wait.ticks += 1
            longest = max(wait.ticks for wait in waits.values())
            if longest % self._report_ticks:
                continue
            slow = {call: wait for call, wait in waits.items() if 2 * wait.ticks >= longest}
            names = _names(slow.values())
            if longest < _REPORTS * self._report_ticks:
                log.warning("Waited %.0f s so far for %s.", longest * self._tick, names)
                continue
            error = StuckError(
                f"No answer within cluster.call_timeout={self.seconds:g} s from {names}. Each "
                "has logged where it is, unless its process is frozen. If the work is only slow, "
                "raise the limit."
            )
            for call in slow:
                with suppress(InvalidStateError):
                    call.set_exception(error)


def _names(waits: Iterable[_Wait]) -> str:
    current: dict[str, str] = {}
    for wait in waits:
        current.setdefault(wait.rank, wait.method)  # its later calls are only queued
    ranks = defaultdict(list)
    for rank, method in current.items():
        ranks[method].append(rank)
    return "; ".join(f"{', '.join(names)} (in {method})" for method, names in ranks.items())


@contextmanager
def showing_stack_after(seconds: float, rank: str) -> Iterator[None]:
    """In a worker: print where a slow block is. That tells a stuck rank from those it holds up."""
    thread = threading.get_ident()

    def show() -> None:
        stack = "".join(traceback.format_stack(sys._current_frames()[thread], _FRAMES))
        print(f"{rank} has been busy for {seconds:g} s, and is at:\n{stack}", file=sys.stderr)

    timer = threading.Timer(seconds, show)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
