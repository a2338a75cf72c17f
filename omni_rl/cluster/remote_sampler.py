"""The driver's proxy for a sampler whose replicas run in other processes."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor

from omni_rl.backend import Request
from omni_rl.cluster.buckets import BUCKET_BYTES, Transport, WeightChannel
from omni_rl.cluster.calls import CircuitBreaker, Ranks, WorkerError
from omni_rl.core.errors import OmniError
from omni_rl.core.gathering import let_requests_gather
from omni_rl.core.types import Prompt, SamplingParams, Turn

log = logging.getLogger(__name__)

_Pending = tuple[SamplingParams, "asyncio.Future[Turn]"]


class RemoteSampler:
    def __init__(
        self,
        ranks: Ranks,
        replica_ranks: int,
        close: Callable[[], None],
        transport: Transport = "memory",
    ) -> None:
        """`transport` is how `load_weights` sends buckets from this process."""
        self._ranks, self._transport, self.close = ranks, transport, close
        # Killing a broken sampler frees its devices, on which the learner must wake to save.
        self.breaker = CircuitBreaker("sampler", ranks.kill)
        starts = range(0, len(ranks), replica_ranks)
        self._replicas = [_Replica(ranks[at : at + replica_ranks], self.breaker) for at in starts]
        self._waiting: dict[Prompt, list[_Pending]] = {}
        self._dispatcher: asyncio.Task[None] | None = None

    async def sample(self, prompt: Prompt, params: SamplingParams) -> Turn:
        self.breaker.check()
        reply = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(prompt, []).append((params, reply))
        if self._dispatcher is None or self._dispatcher.done():
            self._dispatcher = asyncio.create_task(self._dispatch())
        return replace(await reply, prompt=prompt)

    def load_weights(self, stream: Iterable[tuple[str, Tensor]], version: int) -> None:
        channel = WeightChannel(torch.device("cuda" if self._transport == "ipc" else "cpu"))
        channel.empty_cache()
        with self.updating(version):
            for bucket in channel.pack(stream, self._transport, BUCKET_BYTES):
                self._call("take", bucket)

    @contextmanager
    def updating(self, version: int) -> Iterator[None]:
        """Begin and finish a weight update. Send the buckets inside the block."""
        self._require_idle()
        self._call("sampler.begin_update", version)
        yield
        self._call("sampler.finish_update")

    def sleep(self) -> None:
        """A sampler that is lost holds no memory, so that is raised only at its next use."""
        if self.breaker.failure is not None:
            return
        self._require_idle()
        try:
            self._call("sampler.sleep")
        except WorkerError as error:
            log.warning("The sampler was stopped, because it could not sleep: %s", error)

    def wake(self) -> None:
        self._call("sampler.wake")

    def _call(self, method: str, *arguments: Any) -> None:
        self.breaker.check()
        self.breaker.results(self._ranks.call(method, *arguments))

    def _require_idle(self) -> None:
        self.breaker.check()
        if any(replica.load for replica in self._replicas):
            raise OmniError("The sampler was asked to sleep or load weights while generating.")

    async def _dispatch(self) -> None:
        """Give each prompt's requests to the least loaded replica, so they share one prefill.

        A group is split only when replicas would otherwise be idle.
        """
        await let_requests_gather(self._waiting)
        groups, self._waiting = self._waiting, {}
        loads = {replica: replica.load for replica in self._replicas}
        pieces = max(1, sum(load == 0 for load in loads.values()) // len(groups))
        for prompt, asked in groups.items():
            for piece in filter(None, (asked[start::pieces] for start in range(pieces))):
                replica = min(loads, key=loads.__getitem__)
                replica.add(prompt, piece)
                loads[replica] += len(piece)


class _Replica:
    """One copy of the model. Calls `advance` on its ranks for as long as it has requests."""

    def __init__(self, ranks: Ranks, breaker: CircuitBreaker) -> None:
        self._ranks, self._breaker = ranks, breaker
        self._ids, self._groups = count(), count()
        self._new: list[Request] = []
        self._replies: dict[int, asyncio.Future[Turn]] = {}
        self._generating: asyncio.Task[None] | None = None

    @property
    def load(self) -> int:
        return sum(not reply.done() for reply in self._replies.values())

    def add(self, prompt: Prompt, asked: Iterable[_Pending]) -> None:
        group = next(self._groups)
        for params, reply in asked:
            self._new.append(Request(next(self._ids), prompt, params, group))
            self._replies[self._new[-1].id] = reply
        if self._generating is None or self._generating.done():
            self._generating = asyncio.create_task(self._generate())

    async def _generate(self) -> None:
        try:
            while self._replies:
                await self._advance()
        except Exception as error:
            self._new.clear()
            for id in list(self._replies):
                # Other replicas fail too once the sampler is killed, and would hide the cause.
                self._settle(id, self._breaker.failure or error)

    async def _advance(self) -> None:
        dropped = [id for id, reply in self._replies.items() if reply.cancelled()]
        for id in dropped:
            del self._replies[id]
        new, self._new = [request for request in self._new if request.id in self._replies], []
        calls = self._ranks.call("advance", new, dropped)
        # Use `wait`: cancelling a direct await would cancel the call on only some ranks.
        watched = asyncio.gather(*map(asyncio.wrap_future, calls))
        watched.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([watched])
        for ended in self._breaker.results(calls):
            for id, result in ended.items():
                self._settle(id, result)

    def _settle(self, id: int, result: Turn | Exception) -> None:
        reply = self._replies.pop(id, None)
        if reply is None or reply.done():
            return
        if isinstance(result, Exception):
            reply.set_exception(result)
        else:
            reply.set_result(result)
