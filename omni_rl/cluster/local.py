"""Everything on one device: in this process, or with the sampler in a child of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from omni_rl.backend import (
    LearnerOptions,
    LearnerSetup,
    LocalSamplerOptions,
    RankedSamplerOptions,
    WatchedClusterOptions,
)
from omni_rl.cluster.colocated import ColocatedWorkers
from omni_rl.cluster.network import CONFLICT, without_expandable_segments
from omni_rl.core.errors import UserError
from omni_rl.core.protocols import Learner, Sampler, Workers

if TYPE_CHECKING:
    from omni_rl.models.base import Model


class LocalClusterOptions(WatchedClusterOptions):
    """One device, without Ray. The torch sampler reads the torch learner's weights in place."""

    @model_validator(mode="after")
    def _one_worker(self) -> Self:
        if self.nodes * self.workers_per_node > 1:
            raise ValueError(
                "cluster=local is one worker on one machine. For more, use cluster=ray."
            )
        return self

    def can_overlap(self, sampler: LocalSamplerOptions) -> bool:
        return not isinstance(sampler, RankedSamplerOptions)

    def build(
        self, learner: LearnerOptions, sampler: LocalSamplerOptions, setup: LearnerSetup
    ) -> Workers:
        if not isinstance(sampler, RankedSamplerOptions):
            built = learner.build(setup)
            shared = None if setup.beside_sampler else getattr(built, "network", None)
            return LocalWorkers(built, sampler.build(setup.model, shared))
        if setup.model.device.type == "cuda" and (names := list(without_expandable_segments())):
            raise UserError(
                f"{names[0]} {CONFLICT}. Remove that setting, or use sampler=torch or cluster=ray."
            )
        sampler.require_installed()
        built = learner.build(setup)
        built.sleep()  # vLLM sizes its KV cache from free memory
        child = _in_a_child(sampler.for_training(), setup.model, self.call_timeout, sleeps=True)
        return ColocatedWorkers(LocalWorkers(built, child))

    def build_sampler(self, sampler: LocalSamplerOptions, model: Model) -> Sampler:
        if not isinstance(sampler, RankedSamplerOptions):
            return sampler.build(model)
        sampler.require_installed()
        return _in_a_child(sampler, model, self.call_timeout, sleeps=False)


@dataclass(frozen=True)
class LocalWorkers:
    learner: Learner
    sampler: Sampler

    def publish(self, version: int) -> None:
        self.sampler.load_weights(self.learner.weights(), version)

    def close(self) -> None:
        self.sampler.close()


def _in_a_child(
    options: RankedSamplerOptions, model: Model, call_timeout: float, sleeps: bool
) -> Sampler:
    from omni_rl.cluster.calls import results
    from omni_rl.cluster.process import ChildRank
    from omni_rl.cluster.remote_sampler import RemoteSampler

    options.check_layout(model, 1)
    child = ChildRank(call_timeout)
    try:
        results(child.call("join", model, child.rendezvous, 0, 1))
        results(child.call("build_sampler", options, model, sleeps))
    except BaseException:
        child.close()
        raise
    return RemoteSampler(child, 1, child.close, "ipc" if model.device.type == "cuda" else "memory")
