"""The options of the Ray cluster. Importing this imports neither torch nor Ray."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from omni_rl.backend import (
    ClusterOptions,
    LearnerOptions,
    LearnerSetup,
    LocalSamplerOptions,
    WatchedClusterOptions,
)
from omni_rl.core.errors import require_extra
from omni_rl.core.protocols import Sampler, Workers

if TYPE_CHECKING:
    from omni_rl.models.base import Model


class RayClusterOptions(WatchedClusterOptions):
    """A worker for each GPU, on a private Ray on this machine or on an existing Ray cluster."""

    address: str | None = None
    """HOST:PORT of the cluster to join. By default RAY_ADDRESS; without that, a private one."""
    colocate: bool = True
    """The learner and the sampler take turns on every worker. Otherwise each has its own."""
    sampler_workers: PositiveInt | None = None
    """With `colocate=false`, the workers that sample; null for half of them."""
    bucket_megabytes: Annotated[float, Field(gt=0)] = 512
    """Weights go to the sampler in buckets of this size. A larger tensor gets its own bucket."""
    start_timeout: PositiveFloat = 300.0
    """Seconds to wait for the requested nodes to join and be free."""

    training_layout = ClusterOptions.training_layout | {"colocate", "sampler_workers"}
    free_on_resume = training_layout | {"address", "bucket_megabytes", "start_timeout"}
    free_on_resume |= WatchedClusterOptions.free_on_resume

    @model_validator(mode="after")
    def _both_parts_have_workers(self) -> Self:
        if self.colocate and self.sampler_workers is not None:
            raise ValueError("cluster.sampler_workers needs cluster.colocate=false.")
        if min(self.learner_ranks, self.sampler_ranks) < 1:
            raise ValueError(
                f"cluster.colocate=false leaves {self.learner_ranks} workers for the learner and "
                f"{self.sampler_ranks} for the sampler. Each needs one at least: raise "
                "cluster.workers_per_node, or lower cluster.sampler_workers."
            )
        return self

    @property
    def workers(self) -> int:
        return self.nodes * self.workers_per_node

    @property
    def learner_ranks(self) -> int:
        return self.workers if self.colocate else self.workers - self.sampler_ranks

    @property
    def sampler_ranks(self) -> int:
        return self.workers if self.colocate else self.sampler_workers or self.workers // 2

    @property
    def joined_address(self) -> str | None:
        """The address of the Ray cluster to join, or None to start a private one."""
        return self.address or os.environ.get("RAY_ADDRESS") or None

    @property
    def is_remote(self) -> bool:
        return self.joined_address is not None

    @property
    def shares_devices(self) -> bool:
        return self.colocate

    @property
    def bucket_bytes(self) -> int:
        return round(self.bucket_megabytes * 2**20)

    def can_overlap(self, sampler: LocalSamplerOptions) -> bool:
        return not self.colocate

    def require_installed(self) -> None:
        require_extra("ray", "ray")

    def build(
        self, learner: LearnerOptions, sampler: LocalSamplerOptions, setup: LearnerSetup
    ) -> Workers:
        self.require_installed()
        from omni_rl.cluster.ray_workers import start_workers

        return start_workers(self, learner, sampler, setup)

    def build_sampler(self, sampler: LocalSamplerOptions, model: Model) -> Sampler:
        self.require_installed()
        from omni_rl.cluster.ray_workers import start_sampler

        return start_sampler(self, sampler, model)
