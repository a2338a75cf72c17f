"""Calls several workers at once, and reports the root cause when some fail."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager
from typing import Any, Protocol

from omni_rl.core.errors import OmniError

_GRACE = 10.0  # seconds to wait for the other ranks after a failure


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
