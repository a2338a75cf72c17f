"""Starts a learner and a sampler on Ray, and transfers weights between them."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from omni_rl.backend import LearnerOptions, LearnerSetup, LocalSamplerOptions, RankedSamplerOptions
from omni_rl.cluster.buckets import Transport, WeightChannel
from omni_rl.cluster.calls import CircuitBreaker, StuckError, results
from omni_rl.cluster.colocated import ColocatedWorkers
from omni_rl.cluster.network import CONFLICT
from omni_rl.cluster.ray_options import RayClusterOptions
from omni_rl.cluster.ray_ranks import RayRanks, reserve
from omni_rl.cluster.remote_sampler import RemoteSampler
from omni_rl.core.errors import require_extra
from omni_rl.core.objective import StepResult
from omni_rl.core.protocols import Loss, Sampler, Which, Workers
from omni_rl.core.types import Example, Floats
from omni_rl.models.base import Model

log = logging.getLogger(__name__)


def start_workers(
    options: RayClusterOptions,
    learner: LearnerOptions,
    sampler: LocalSamplerOptions,
    setup: LearnerSetup,
) -> Workers:
    model, colocate, sampler = setup.model, options.colocate, sampler.for_training()
    learner.check_layout(model, options.learner_ranks)
    size = _replica_ranks(sampler, model, options.sampler_ranks)
    with ExitStack() as stack:
        placement = reserve(options, model, stack)
        transport: Transport = ("ipc" if colocate else "nccl") if placement.on_gpu else "memory"
        if transport == "nccl":
            require_extra("vllm", "vllm")  # any sampler uses vLLM's NCCL transfer group
        model.files  # noqa: B018 (fetches the weights once, before every rank asks for them)
        log.info(
            "Starting %d learner and %d sampler ranks.",
            options.learner_ranks,
            options.sampler_ranks,
        )
        learners = RayRanks.start(placement, "Learner", range(options.learner_ranks), stack)
        slots = range(options.workers - options.sampler_ranks, options.workers)
        samplers = RayRanks.start(
            placement, "Sampler", slots, stack, learners if colocate else None
        )
        if transport == "ipc":
            _prepare_ipc(learners, samplers)
        calls = learners.join(model) + _join_replicas(samplers, size, model)
        calls += learners.call("build_learner", learner, setup)
        if colocate:
            calls += learners.call("learner.sleep")
        if transport == "ipc":
            results(calls)  # vLLM sizes its KV cache from free memory
        results(calls + samplers.call("build_sampler", sampler, model, colocate))
        if transport == "nccl":
            _join_nccl(learners, samplers)
        limit = round(options.bucket_megabytes * 2**20)
        workers = RayWorkers(learners, samplers, size, transport, limit, stack.pop_all().close)
    return ColocatedWorkers(workers) if colocate else workers


def start_sampler(
    options: RayClusterOptions, sampler: LocalSamplerOptions, model: Model
) -> Sampler:
    size = _replica_ranks(sampler, model, options.workers)
    with ExitStack() as stack:
        placement = reserve(options, model, stack)
        model.files  # noqa: B018
        ranks = RayRanks.start(placement, "Sampler", range(options.workers), stack)
        calls = _join_replicas(ranks, size, model)
        results(calls + ranks.call("build_sampler", sampler, model, False))
        return RemoteSampler(ranks, size, stack.pop_all().close)


def _replica_ranks(sampler: LocalSamplerOptions, model: Model, ranks: int) -> int:
    sampler.check_layout(model, ranks)
    if not isinstance(sampler, RankedSamplerOptions):
        return 1
    sampler.require_installed()
    return sampler.replica_ranks


def _prepare_ipc(*groups: RayRanks) -> None:
    changed = results([actor.call("prepare_ipc") for ranks in groups for actor in ranks.actors])
    for name in sorted({name for names in changed for name in names}):
        log.warning("%s %s. The workers run without that setting.", name, CONFLICT)


def _join_replicas(ranks: RayRanks, size: int, model: Model) -> list[Future[Any]]:
    starts = range(0, len(ranks), size)
    return [call for start in starts for call in ranks[start : start + size].join(model)]


def _join_nccl(learners: RayRanks, samplers: RayRanks) -> None:
    members = [learners[:1], *(samplers[rank : rank + 1] for rank in range(len(samplers)))]
    meeting = learners.places[0].ip, learners.free_port()
    calls = []
    for rank, member in enumerate(members):
        calls += member.call("channel.join_nccl", *meeting, rank, len(members))
    results(calls)


class RayWorkers:
    def __init__(
        self,
        learners: RayRanks,
        samplers: RayRanks,
        replica_ranks: int,
        transport: Transport,
        bucket_bytes: int,
        close: Callable[[], None],
    ) -> None:
        self._learners, self._samplers, self._transport = learners, samplers, transport
        self.learner = RayLearner(learners, bucket_bytes)
        self.sampler = RemoteSampler(samplers, replica_ranks, close)
        self.close = close

    def publish(self, version: int) -> None:
        """Send the learner's weights to the sampler. The driver handles only object refs."""
        self.learner.breaker.check()
        self.learner.breaker.results(self._learners.call("channel.empty_cache"))
        with self.sampler.updating(version):
            for buckets in self.learner.buckets(self._transport):
                calls = [
                    actor.call("take", buckets[rank if self._transport == "ipc" else 0])
                    for rank, actor in enumerate(self._samplers.actors)
                ]
                sent = (
                    self._learners[:1].call("channel.broadcast")
                    if self._transport == "nccl"
                    else []
                )
                with self.learner.breaker.guarding(sent), self.sampler.breaker.guarding(calls):
                    results(calls + sent)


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
