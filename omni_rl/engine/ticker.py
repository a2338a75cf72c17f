"""Progress through a long job: a bar on a terminal, a line now and then in a log."""

from __future__ import annotations

import logging
import time
from typing import Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

log = logging.getLogger(__name__)

_LINE_SECONDS = 30.0


class Ticker:
    def __init__(self, label: str, total: int) -> None:
        console = Console(stderr=True)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self._bar = Progress(*columns, console=console, transient=True, refresh_per_second=2)
        self._task = self._bar.add_task(label, total=total)
        self._label, self._total, self._done = label, total, 0
        self._on_terminal = console.is_terminal
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        if self._on_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal:
            self._bar.stop()

    def tick(self) -> None:
        self._done += 1
        if self._on_terminal:
            self._bar.advance(self._task)
        elif (now := time.monotonic()) - self._last_line > _LINE_SECONDS:
            self._last_line = now
            log.info("%s: %d/%d", self._label, self._done, self._total)
