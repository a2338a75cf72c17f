"""A command's own event loop, and calling users' functions on it under a time limit."""

from __future__ import annotations

import asyncio
import inspect
import signal
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, Self, TypeVar

from omni_rl.core.gathering import outside_event_loop
from omni_rl.core.signals import on_main_thread

T = TypeVar("T")


class EventLoop:
    """It runs on the calling thread, so that Ctrl-C and rewards' alarms work in a notebook too."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._runner.get_loop().set_default_executor(DaemonThreads())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with outside_event_loop():
            self._runner.close()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        with outside_event_loop():
            return self._runner.run(coroutine)


class DaemonThreads(ThreadPoolExecutor):
    """A thread for each call, so that none queues behind a hung one, or delays Python's exit."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()  # never marked as running, so it can always be cancelled

        def run() -> None:
            with suppress(InvalidStateError):
                try:
                    future.set_result(function(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


class Overdue(BaseException):
    """Not an Exception, so that a function's own retry loop does not catch it."""


async def call_each(
    calls: Sequence[Callable[[], Any]], seconds: float, fail_fast: bool
) -> dict[int, Any]:
    """By index, each call's result or its error, in the order in which they ended.

    Plain calls run one at a time, and async ones all at once. The time limit starts again whenever
    a call starts or ends, since the others may be waiting for its slot. With `fail_fast`, the
    first error cancels the rest.
    """
    loop, results = asyncio.get_running_loop(), dict[int, Any]()
    deadline, has_alarm = loop.time() + seconds, on_main_thread()

    def ring(*_: object) -> None:
        """asyncio cannot end a call that blocks, and many verifiers refuse to run in a thread."""
        if (at := tasks.get(asyncio.current_task(loop))) is not None:
            results[at] = Overdue()  # whatever it returns after this, it is no result
            raise Overdue

    def restart() -> None:
        nonlocal deadline
        deadline = loop.time() + seconds
        if has_alarm:
            signal.signal(signal.SIGALRM, ring)  # a verifier may have put its own there
            signal.setitimer(signal.ITIMER_REAL, seconds, min(seconds, 1))

    async def run(at: int) -> None:
        try:
            restart()
            result = _call_outside_loop(calls[at], seconds)
            results.setdefault(at, await result if inspect.isawaitable(result) else result)
        except SystemExit as error:
            results.setdefault(at, RuntimeError(f"it called sys.exit({error.code})"))
        except (Exception, Overdue, asyncio.CancelledError) as error:
            results.setdefault(at, error)
        if tasks.pop(asyncio.current_task(), None) is not None:
            restart()
            while fail_fast and tasks and isinstance(results[at], BaseException):
                tasks.popitem()[0].cancel()

    tasks: dict[Any, int] = {asyncio.create_task(run(at)): at for at in range(len(calls))}
    handler, timer = signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)
    try:
        while tasks and loop.time() < deadline:
            await asyncio.wait(list(tasks), timeout=deadline - loop.time())
        return results | {at: Overdue() for at in range(len(calls)) if at not in results}
    finally:
        while tasks:
            tasks.popitem()[0].cancel()
        if has_alarm:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)


def _call_outside_loop(call: Callable[[], Any], seconds: float) -> Any:
    """So that it may start its own. Off the main thread no alarm rings, so a hung call is left."""
    if on_main_thread():
        with outside_event_loop():
            return call()
    if not wait([future := DaemonThreads().submit(call)], seconds).done:
        raise Overdue
    return future.result()
