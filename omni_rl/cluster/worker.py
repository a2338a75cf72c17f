"""What runs in each worker process, however it was started."""

from __future__ import annotations

import asyncio
import pickle
import re
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from operator import attrgetter
from queue import Queue
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from omni_rl.backend import (
    LearnerOptions,
    LearnerSetup,
    LocalSamplerOptions,
    RankedSamplerOptions,
    Request,
    SamplerRank,
)
from omni_rl.cluster.buckets import Bucket, Transport, WeightChannel
from omni_rl.cluster.calls import PeerLostError, WorkerError, showing_stack_after
from omni_rl.core.errors import OmniError
from omni_rl.core.protocols import Learner, Sampler
from omni_rl.core.types import Prompt, Turn
from omni_rl.models.base import Model

_PEER_LOST = re.compile(r"Connection (closed|reset) by peer|Broken pipe|ncclRemoteError")
_ADVANCE_SECONDS = 0.05  # how long `PlainRank` generates before it takes new requests


class Worker:
    """One rank of a learner or of a sampler. The driver calls its methods by name."""

    learner: Learner
    sampler: SamplerRank
    channel: WeightChannel
    call_timeout: float  # seconds; set before the first call
    _stream: Iterator[Any]

    def __init__(self, name: str) -> None:
        self._name = name

    def run(self, method: str, arguments: bytes) -> Any:
        """Call `method`, such as `learner.save`. Any failure is raised as a picklable error."""
        with self.reporting():
            return attrgetter(method)(self)(*pickle.loads(arguments))

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            with showing_stack_after(self.call_timeout / 2, self._name):
                yield
        except OmniError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.filename:  # such as a full disk
                raise
            kind = PeerLostError if _PEER_LOST.search(str(error)) else WorkerError
            raise kind(f"{self._name} failed.\n{traceback.format_exc().rstrip()}") from None

    def join(self, model: Model, rendezvous: str, rank: int, size: int) -> None:
        """Form torch.distributed's default group."""
        on_gpu = model.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(model.device)
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        # Longer than a call, so that the driver, which knows every rank, reports a hang first.
        timeout = timedelta(seconds=max(3600, 2 * self.call_timeout))
        dist.init_process_group(backend, rendezvous, timeout, size, rank)
        self.channel = WeightChannel(model.device)

    def build_learner(self, options: LearnerOptions, setup: LearnerSetup) -> None:
        self.learner = options.build(setup)

    def build_sampler(self, options: LocalSamplerOptions, model: Model, sleeps: bool) -> None:
        if isinstance(options, RankedSamplerOptions):
            self.sampler = options.build_rank(model, sleeps)
        else:
            self.sampler = PlainRank(options.build(model))

    def advance(
        self, new: Sequence[Request], dropped: Sequence[int]
    ) -> dict[int, Turn | OmniError]:
        """Prompts are stripped from the results: they hold media, and the driver has them."""
        return {
            id: replace(result, prompt=Prompt(())) if isinstance(result, Turn) else result
            for id, result in self.sampler.advance(new, dropped).items()
        }

    def open_weights(self, transport: Transport | None, limit: int) -> None:
        self._stream = self.channel.pack(self.learner.weights(), transport, limit)

    def next_bucket(self) -> tuple[bool, Bucket | None]:
        """Whether there was another bucket, and that bucket if this rank sends it."""
        for bucket in self._stream:
            return True, bucket
        return False, None

    def take(self, bucket: Bucket) -> None:
        self.sampler.take(self.channel.unpack(bucket))


class PlainRank:
    """Adapts any `Sampler` to the `SamplerRank` protocol, as a replica of one rank."""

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
            self._loop.run_until_complete(
                asyncio.wait(self._tasks.values(), timeout=_ADVANCE_SECONDS)
            )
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
