"""The event loop of a run, which a hung thread cannot keep from ending."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


def open_event_loop() -> asyncio.Runner:
    runner = asyncio.Runner()
    runner.get_loop().set_default_executor(_DaemonThreads())
    return runner


class _DaemonThreads(ThreadPoolExecutor):
    """A thread for each call. Hung rewards would fill a pool, and Python waits for one on exit."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future
