"""Processes that take turns on the machine, so that a drift in its speed slows them all alike."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Turn:
    queue: asyncio.Lock  # shared by the processes; it is handed on in order of arrival
    seconds: float = 1.0


@dataclass(frozen=True)
class Usage:
    turns: list[tuple[float, float]]  # each one's start and end, by `time.perf_counter`
    peak_bytes: int  # resident

    def seconds(self, start: float, end: float) -> float:
        """How long the process ran between two readings of that clock, which processes share."""
        return sum(max(min(end, stop) - max(start, go), 0.0) for go, stop in self.turns)


async def take_turns(process: subprocess.Popen[bytes], turn: Turn) -> Usage:
    """Let `process` run only in its turns, until it ends."""
    turns = []
    try:
        os.kill(process.pid, signal.SIGSTOP)
        while process.returncode is None:
            async with turn.queue:
                start = time.perf_counter()
                os.kill(process.pid, signal.SIGCONT)
                await asyncio.sleep(turn.seconds)
                os.kill(process.pid, signal.SIGSTOP)
                turns.append((start, time.perf_counter()))
            ended, status, usage = os.wait4(process.pid, os.WNOHANG)
            if ended:
                process.returncode = os.waitstatus_to_exitcode(status)
    finally:
        process.kill()  # after a failure or Ctrl-C, it would stay stopped for ever
    return Usage(turns, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
