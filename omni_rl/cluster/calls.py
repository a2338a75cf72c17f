"""Calls several workers at once, under a deadline, and reports the root cause when some fail."""

from __future__ import annotations

import logging
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

from omni_rl.core.errors import OmniError

log = logging.getLogger(__name__)

_GRACE = 10.0  # seconds to wait for the other ranks after a failure
_REPORTS = 6  # a slow call is logged each time this share of its limit has passed
_FRAMES = 12


class WorkerError(OmniError):
    """A worker died or raised. The message names it and holds its traceback."""


class PeerLostError(WorkerError):
    """A collective lost its connection, probably because another worker failed first."""


class StuckError(WorkerError):
    """A call outlasted `cluster.call_timeout`. The message names the ranks that were in it."""


class Ranks(Protocol):
    """Worker processes. Each runs its calls in the order they were made."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice) -> Ranks: ...

    def call(self, method: str, *arguments: Any) -> list[Future[Any]]:
        """Start a method of `Worker` in every rank. Each call ends, if only by `StuckError`."""

    def kill(self) -> None:
        """End the processes, whatever they are doing, and wait until their memory is free."""


def results(calls: Sequence[Future[Any]]) -> list[Any]:
    """The calls' results. Raises on the first failure, since its peers may hang forever."""
    pending, symptom, deadline = set(calls), None, None
    while pending and (deadline is None or time.monotonic() < deadline):
        done, pending = wait(pending, deadline and deadline - time.monotonic(), FIRST_EXCEPTION)
        for error in filter(None, (call.exception() for call in calls if call in done)):
            if not isinstance(error, PeerLostError):
                raise error
            symptom, deadline = symptom or error, deadline or time.monotonic() + _GRACE
    if symptom:
        raise symptom
    return [call.result() for call in calls]


class CircuitBreaker:
    """Trips when a failure may have left ranks in a collective. Later calls then fail at once."""

    def __init__(self, role: str, on_trip: Callable[[], None] = lambda: None) -> None:
        self._role, self._on_trip = role, on_trip
        self.failure: Exception | None = None

    def check(self) -> None:
        if self.failure is not None:
            raise WorkerError(f"The {self._role} was lost to an earlier failure: {self.failure}")

    @contextmanager
    def guarding(self, calls: Sequence[Future[Any]]) -> Iterator[None]:
        """Wait for `calls` inside the block."""
        try:
            yield
        except Exception as error:
            if self.failure is None and not _all_ranks_idle(calls):
                self.failure = error
                self._on_trip()
            raise

    def results(self, calls: Sequence[Future[Any]]) -> list[Any]:
        with self.guarding(calls):
            return results(calls)


def _all_ranks_idle(calls: Sequence[Future[Any]]) -> bool:
    """Whether every rank is idle again, and none has crashed, died or hung."""

    def broke() -> bool:
        return any(isinstance(call.exception(), WorkerError) for call in calls if call.done())

    return not broke() and not wait(calls, _GRACE).not_done and not broke()


@dataclass
class _Wait:
    rank: str
    method: str
    ticks: int = 0  # counted and not timed, so that a suspended job is not taken for a stuck one


class Watchdog:
    """Gives every call a deadline, and says which ranks the driver is waiting for."""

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
            for each in waits.values():
                each.ticks += 1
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
    for each in waits:
        current.setdefault(each.rank, each.method)  # its later calls are only queued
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
