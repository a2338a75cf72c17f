"""The signals that ask a run or a sweep to save and stop."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from omni_rl.core.errors import StoppedError

# Ctrl-C; a scheduler's preemption; submitit's warning of the time limit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


def stopped(number: int, outcome: str) -> StoppedError:
    name = signal.Signals(number).name
    return StoppedError(f"{name}: {outcome}. The same command resumes.", number)


def on_main_thread() -> bool:
    """Python runs signal handlers only there."""
    return threading.current_thread() is threading.main_thread()


@contextmanager
def handling(numbers: Collection[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for number in numbers if on_main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def blocking(numbers: Collection[int]) -> Iterator[None]:
    """Children started in the block never get these signals. This process gets them after it."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


@dataclass
class StopRequest:
    signal_number: int = 0  # 0 until a signal has come

    def raise_if_signalled(self, step: int) -> None:
        """`Checkpointer.guard` then saves `step`."""
        if self.signal_number:
            raise stopped(self.signal_number, f"saved step {step}")


# A run that gets a signal in its last step just ends. Its sweep learns of the signal from this.
last_deferred = StopRequest()


@contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    """Inside the block, a signal is only recorded. A second Ctrl-C stops at once."""
    request = StopRequest()

    def record(number: int, _: object) -> None:
        if request.signal_number == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal_number = last_deferred.signal_number = request.signal_number or number
        # Not through logging, whose lock the interrupted code may hold.
        os.write(2, b"\nStopping: this step will finish and be saved.\n")

    with handling(STOP_SIGNALS, record):
        yield request
