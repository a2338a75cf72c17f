"""The options of the Megatron learner. Importing this imports neither torch nor Megatron."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import PositiveInt, model_validator

from omni_rl.backend import LearnerOptions, LearnerSetup, ReplayingLearnerOptions
from omni_rl.core.errors import require_extra
from omni_rl.core.protocols import Learner
from omni_rl.learners.megatron.layout import check_layout, megatron_memory
from omni_rl.models.options import ModelSize

if TYPE_CHECKING:
    from torch import Tensor

    from omni_rl.models.base import Model

# Every rank would print these.
_HARMLESS_WARNINGS = (
    r"`torch\.distributed\.\w+_tensor` is deprecated",  # Megatron calls two old names
    r"`sequence_parallel` is set to `True`, but",  # harmless for experts
    r".* CUDA_DEVICE_MAX_CONNECTIONS",  # printed too late to act on
)


class MegatronLearnerOptions(ReplayingLearnerOptions):
    """Trains on megatron-core, with tensor, pipeline, expert and sequence parallelism."""

    tensor_parallel: PositiveInt = 1
    """Ranks across which each layer's heads and matrices are split."""
    pipeline_parallel: PositiveInt = 1
    """Pipeline stages across which the layers are split."""
    expert_parallel: PositiveInt = 1
    """Ranks across which a layer's experts are distributed."""
    expert_tensor_parallel: PositiveInt = 1
    """Ranks across which each expert's matrices are split."""
    sequence_parallel: bool | None = None
    """Split the tokens over the tensor-parallel ranks between layers. null turns it on where it
    is needed: for a mixture of experts with tensor parallelism."""
    distributed_optimizer: bool = True
    """Shard the fp32 weights and Adam's state over the data-parallel ranks."""
    router_dtype: Literal["fp32", "fp64"] = "fp32"
    """The precision in which experts are chosen and weighted."""
    transformer_engine: bool | None = False
    """Use Transformer Engine's layers, which are untested. null uses them on a GPU if it is
    installed."""

    training_layout = frozenset(
        {"tensor_parallel", "pipeline_parallel", "expert_parallel", "expert_tensor_parallel"}
    )
    # Checkpoints hold unsharded tensors, so any layout can resume them.
    free_on_resume = LearnerOptions.free_on_resume | {
        "tensor_parallel",
        "pipeline_parallel",
        "expert_parallel",
        "expert_tensor_parallel",
        "sequence_parallel",
        "distributed_optimizer",
        "transformer_engine",
    }

    @model_validator(mode="after")
    def _trains_the_weights(self) -> Self:
        if self.lora.rank:
            raise ValueError(
                f"learner=megatron does not train adapters (learner.lora.rank={self.lora.rank}). "
                "Use learner=torch, which shards over the same GPUs, or learner.lora.rank=0."
            )
        return self

    @property
    def tensor_shards(self) -> int:
        return self.tensor_parallel

    def check_layout(self, model: Model, ranks: int) -> None:
        check_layout(self, model, ranks)
        super().check_layout(model, ranks)

    def memory(self, size: ModelSize, ranks: int, reference: bool) -> Mapping[str, float]:
        return megatron_memory(self, size, ranks, reference)

    def require_installed(self) -> None:
        require_extra("megatron", "megatron")

    def build(self, setup: LearnerSetup) -> Learner:
        self.require_installed()
        for message in _HARMLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # one for each optional package that is absent
            from omni_rl.learners.megatron.learner import MegatronLearner

        return MegatronLearner(self, setup)

    def read_checkpoint(self, folder: Path, model: Model) -> Mapping[str, Tensor]:
        from omni_rl.learners.megatron.checkpoints import WEIGHTS, read_rank_files

        return read_rank_files(folder / WEIGHTS)
