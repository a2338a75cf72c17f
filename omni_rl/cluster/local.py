"""Everything in this process, on one device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from omni_rl.core.options import ClusterOptions, LearnerOptions, LearnerSetup, LocalSamplerOptions
from omni_rl.core.protocols import Learner, Sampler, Workers

if TYPE_CHECKING:
    from omni_rl.models.base import Model


class LocalClusterOptions(ClusterOptions):
    """One process and one device. The torch sampler reads the torch learner's weights in place."""

    @model_validator(mode="after")
    def _one_worker(self) -> Self:
        if self.nodes * self.workers_per_node > 1:
            raise ValueError("cluster=local is one worker on one machine.")
        return self

    def build(
        self, learner: LearnerOptions, sampler: LocalSamplerOptions, setup: LearnerSetup
    ) -> Workers:
        built = learner.build(setup)
        return LocalWorkers(built, sampler.build(setup.model, getattr(built, "network", None)))

    def build_sampler(self, sampler: LocalSamplerOptions, model: Model) -> Sampler:
        return sampler.build(model)


@dataclass(frozen=True)
class LocalWorkers:
    learner: Learner
    sampler: Sampler

    def publish(self, version: int) -> None:
        self.sampler.load_weights(self.learner.weights(), version)

    def close(self) -> None:
        self.sampler.close()
