"""Waiting for concurrent requests, so that a sampler can serve them as one batch."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sized
from typing import Any


async def let_requests_gather(waiting: Mapping[Any, Sized]) -> None:
    """Returns once other tasks have stopped adding to the lists in `waiting`.

    It counts turns of the event loop, not time, so that batches are the same in every run.
    """
    seen = -1
    while seen != (seen := sum(map(len, waiting.values()))):
        for _ in range(4):
            await asyncio.sleep(0)
