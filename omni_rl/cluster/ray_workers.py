"""Starts a learner and a sampler on Ray, and transfers weights between them."""

from __future__ import annotations

import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from omni_rl.backend import LearnerOptions, LearnerSetup, LocalSamplerOptions, RankedSamplerOptions
from omni_rl.cluster.allocator import CONFLICT
from omni_rl.cluster.buckets import Transport
from omni_rl.cluster.calls import results
from omni_rl.cluster.colocated import ColocatedWorkers
from omni_rl.cluster.ray_learner import RayLearner
from omni_rl.cluster.ray_options import RayClusterOptions
from omni_rl.cluster.ray_placement import reserve
from omni_rl.cluster.ray_ranks import RayRanks
from omni_rl.cluster.remote_sampler import RemoteSampler
from omni_rl.core.errors import require_extra
from omni_rl.core.protocols import Sampler, Workers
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
