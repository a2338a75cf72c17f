"""The driver's proxy for a learner whose ranks are Ray actors."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from omni_rl.cluster.buckets import Transport, WeightChannel
from omni_rl.cluster.calls import CircuitBreaker, StuckError, results
from omni_rl.cluster.ray_ranks import RayRanks
from omni_rl.core.objective import StepResult
from omni_rl.core.protocols import Loss, Which
from omni_rl.core.types import Example, Floats


class RayLearner:
    """Every rank gets the same arguments and returns the full result, so rank 0's is used."""

    def __init__(self, ranks: RayRanks, bucket_bytes: int) -> None:
        self._ranks, self._bucket_bytes = ranks, bucket_bytes
        self.breaker = CircuitBreaker("learner")

    def logprobs(self, examples: Sequence[Example], which: Which = "policy") -> list[Floats]:
        return [column.copy() for column in self._call("logprobs", examples, which)]

    def train_step(self, examples: Sequence[Example], loss: Loss, lr: float) -> StepResult:
        return self._call("train_step", examples, loss, lr)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Fetch the weights to the driver, for inspection. `publish` uses `buckets` instead."""
        first, channel = self._ranks.actors[0], WeightChannel(torch.device("cpu"))
        for buckets in self.buckets("memory"):
            yield from channel.unpack(first.watch(buckets[0], "next_bucket").result())

    def buckets(self, transport: Transport) -> Iterator[Sequence[Any]]:
        """Yield an object ref per rank for each bucket. Only rank 0 sends, except over IPC."""
        self.breaker.check()
        calls = self._ranks[:1].call("open_weights", transport, self._bucket_bytes)
        if others := self._ranks[1:]:
            their_transport = transport if transport == "ipc" else None
            calls += others.call("open_weights", their_transport, self._bucket_bytes)
        self._results(calls)
        actors = self._ranks.actors
        while True:
            runs = (actor.handle.run.options(num_returns=2) for actor in actors)
            pairs = [run.remote("next_bucket", pickle.dumps(())) for run in runs]
            found, buckets = zip(*pairs, strict=True)
            calls = [a.watch(each, "next_bucket") for a, each in zip(actors, found, strict=True)]
            if not all(self._results(calls)):
                return
            yield buckets

    def save(self, folder: Path) -> None:
        self._call("save", folder.resolve())

    def load(self, folder: Path) -> None:
        self._call("load", folder.resolve())

    def sleep(self) -> None:
        self._call("sleep")

    def wake(self) -> None:
        self._call("wake")

    def _call(self, method: str, *arguments: Any) -> Any:
        self.breaker.check()
        return self._results(self._ranks.call(f"learner.{method}", *arguments))[0]

    def _results(self, calls: Sequence[Future[Any]]) -> list[Any]:
        if len(calls) > 1:
            return self.breaker.results(calls)
        try:  # a lone rank that raises leaves no peer waiting, and can still save
            return results(calls)
        except StuckError as error:
            self.breaker.failure = error
            raise
