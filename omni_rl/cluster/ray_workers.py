"""A learner and a sampler on Ray, and the way that weights take from one to the other."""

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

from omni_rl.cluster.buckets import Carrier, Route
from omni_rl.cluster.calls import results
from omni_rl.cluster.ray_options import RayClusterOptions
from omni_rl.cluster.ray_placement import reserve
from omni_rl.cluster.ray_ranks import RayRanks
from omni_rl.cluster.remote_sampler import RemoteSampler
from omni_rl.cluster.turns import TakingTurns
from omni_rl.core.errors import require_extra
from omni_rl.core.objective import StepResult
from omni_rl.core.options import (
    LearnerOptions,
    LearnerSetup,
    LocalSamplerOptions,
    RankedSamplerOptions,
)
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
    model, colocate = setup.model, options.colocate
    learner.check_layout(model, options.learner_ranks)
    size = _replica_ranks(sampler, model, options.sampler_ranks)
    with ExitStack() as stack:
        placement = reserve(options, model, stack)
        route: Route = ("ipc" if colocate else "nccl") if placement.on_gpu else "memory"
        if route == "nccl":
            require_extra("vllm", "vllm")  # for its transfer group, whichever the sampler is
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
        calls = learners.join(model) + _join_replicas(samplers, size, model)
        calls += learners.call("build_learner", learner, setup)
        if colocate:
            calls += learners.call("learner.sleep")
        if route == "ipc":
            results(calls)  # the sampler sizes its cache by the memory that is free
        results(calls + samplers.call("build_sampler", sampler, model, colocate))
        if route == "nccl":
            _join_nccl(learners, samplers)
        limit = round(options.bucket_megabytes * 2**20)
        workers = RayWorkers(learners, samplers, size, route, limit, stack.pop_all().close)
    return TakingTurns(workers) if colocate else workers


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


def _join_replicas(ranks: RayRanks, size: int, model: Model) -> list[Future[Any]]:
    starts = range(0, len(ranks), size)
    return [call for start in starts for call in ranks[start : start + size].join(model)]


def _join_nccl(learners: RayRanks, samplers: RayRanks) -> None:
    members = [learners[:1], *(samplers[rank : rank + 1] for rank in range(len(samplers)))]
    meeting = learners.places[0].ip, learners.free_port()
    calls = []
    for rank, member in enumerate(members):
        calls += member.call("carrier.join_nccl", *meeting, rank, len(members))
    results(calls)


class RayWorkers:
    def __init__(
        self,
        learners: RayRanks,
        samplers: RayRanks,
        replica_ranks: int,
        route: Route,
        bucket_bytes: int,
        close: Callable[[], None],
    ) -> None:
        self._learners, self._samplers, self._route = learners, samplers, route
        self.learner = RayLearner(learners, bucket_bytes)
        self.sampler = RemoteSampler(samplers, replica_ranks, close)
        self.close = close

    def publish(self, version: int) -> None:
        """The driver passes on references to the buckets, and never fetches one."""
        results(self._learners.call("carrier.make_room"))
        with self.sampler.updating(version):
            for buckets in self.learner.buckets(self._route):
                calls = [
                    actor.call("take", buckets[rank if self._route == "ipc" else 0])
                    for rank, actor in enumerate(self._samplers.actors)
                ]
                if self._route == "nccl":
                    calls += self._learners[:1].call("carrier.broadcast")
                results(calls)


class RayLearner:
    """Every rank gets the whole call and gives the whole result."""

    def __init__(self, ranks: RayRanks, bucket_bytes: int) -> None:
        self._ranks, self._bucket_bytes = ranks, bucket_bytes

    def logprobs(self, examples: Sequence[Example], which: Which = "policy") -> list[Floats]:
        return [column.copy() for column in self._call("logprobs", examples, which)]

    def train_step(self, examples: Sequence[Example], loss: Loss, lr: float) -> StepResult:
        return self._call("train_step", examples, loss, lr)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """For looking at them from the driver. Publishing does not come this way."""
        first, carrier = self._ranks.actors[0], Carrier(torch.device("cpu"))
        for buckets in self.buckets("memory"):
            yield from carrier.unpack(first.watch(buckets[0]).result())

    def buckets(self, route: Route) -> Iterator[Sequence[Any]]:
        """A reference to each rank's next bucket. Rank 0 alone sends, except on a shared GPU."""
        calls = self._ranks[:1].call("open_weights", route, self._bucket_bytes)
        if others := self._ranks[1:]:
            their_route = route if route == "ipc" else None
            calls += others.call("open_weights", their_route, self._bucket_bytes)
        results(calls)
        actors = self._ranks.actors
        while True:
            runs = (actor.handle.run.options(num_returns=2) for actor in actors)
            pairs = [run.remote("next_bucket", pickle.dumps(())) for run in runs]
            found, buckets = zip(*pairs, strict=True)
            if not all(results([a.watch(each) for a, each in zip(actors, found, strict=True)])):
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
        return results(self._ranks.call(f"learner.{method}", *arguments))[0]
