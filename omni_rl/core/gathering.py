"""Sharing one event loop: among concurrent requests, and with code that starts its own."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any


async def let_requests_gather(waiting: Mapping[Any, Sized]) -> None:
    """Returns once other tasks have stopped adding to the lists in `waiting`.

    It counts turns of the event loop, not time, so that batches are the same in every run.
    """
    seen = -1
    while seen != (seen := sum(map(len, waiting.values()))):
        for _ in range(4):
            await asyncio.sleep(0)


@contextmanager
def outside_event_loop() -> Iterator[None]:
    """asyncio allows one running loop a thread. The caller's is blocked in this block anyway."""
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(outer)
