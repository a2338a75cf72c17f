"""Adapts any `Sampler` to the `SamplerRank` protocol, as a replica of one rank."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Queue

from torch import Tensor

from omni_rl.backend import Request
from omni_rl.core.errors import OmniError
from omni_rl.core.protocols import Sampler
from omni_rl.core.types import Turn

_SECONDS = 0.05  # how long `advance` generates before it returns for new requests


class PlainRank:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._loop = asyncio.new_event_loop()
        self._tasks: dict[int, asyncio.Task[Turn]] = {}
        self._update: _Update | None = None
        self._asleep = False

    def advance(
        self, new: Sequence[Request], dropped: Sequence[int]
    ) -> Mapping[int, Turn | OmniError]:
        for id in self._tasks.keys() & dropped:
            self._tasks.pop(id).cancel()
        for request in new:
            sampling = self._sampler.sample(request.prompt, request.params)
            self._tasks[request.id] = self._loop.create_task(sampling)
        if self._tasks:
            self._loop.run_until_complete(asyncio.wait(self._tasks.values(), timeout=_SECONDS))
        results: dict[int, Turn | OmniError] = {}
        for id in [id for id, task in self._tasks.items() if task.done()]:
            try:
                results[id] = self._tasks.pop(id).result()
            except OmniError as error:
                results[id] = error
        return results

    def begin_update(self, version: int) -> None:
        self._drop_all()
        self.wake()
        if self._update is not None:
            with suppress(OmniError):
                self._update.finish()
        self._update = _Update(self._sampler, version)

    def take(self, tensors: Sequence[tuple[str, Tensor]]) -> None:
        assert self._update is not None
        self._update.take(tensors)

    def finish_update(self) -> None:
        update, self._update = self._update, None
        assert update is not None
        update.finish()

    def sleep(self) -> None:
        self._drop_all()
        if not self._asleep:
            self._sampler.sleep()
        self._asleep = True

    def wake(self) -> None:
        if self._asleep:
            self._sampler.wake()
        self._asleep = False

    def _drop_all(self) -> None:
        self._tasks.clear()
        while tasks := asyncio.all_tasks(self._loop):  # including the sampler's internal tasks
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks))


class _Update:
    """Runs `load_weights` on a thread, feeding its iterator from the buckets that `take` gets."""

    def __init__(self, sampler: Sampler, version: int) -> None:
        self._queue: Queue[Sequence[tuple[str, Tensor]] | None] = Queue()
        self._outcome: Future[None] = Future()
        threading.Thread(target=self._load, args=(sampler, version), daemon=True).start()

    def take(self, tensors: Sequence[tuple[str, Tensor]]) -> None:
        self._queue.put(tensors)
        self._queue.join()  # so that one bucket is held at a time

    def finish(self) -> None:
        self._queue.put(None)
        self._outcome.result()

    def _load(self, sampler: Sampler, version: int) -> None:
        stream = self._stream()
        try:
            sampler.load_weights(stream, version)
            self._outcome.set_result(None)
        except Exception as error:
            self._outcome.set_exception(error)
        for _ in stream:  # drain the rest, or `take` would block
            pass

    def _stream(self) -> Iterator[tuple[str, Tensor]]:
        while (tensors := self._queue.get()) is not None:
            yield from tensors
            self._queue.task_done()
