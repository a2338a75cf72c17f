"""The options of the torch learner. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from omni_rl.backend import LearnerSetup, ReplayingLearnerOptions
from omni_rl.core.protocols import Learner
from omni_rl.learners.memory import torch_memory
from omni_rl.models.options import ModelSize

if TYPE_CHECKING:
    from torch import Tensor

    from omni_rl.models.base import Model


class TorchLearnerOptions(ReplayingLearnerOptions):
    """Trains the transformers model on packed groups, sharded by FSDP2 on several ranks."""

    def check_layout(self, model: Model, ranks: int) -> None:
        model.require_backend("learner", "torch")
        super().check_layout(model, ranks)

    def memory(self, size: ModelSize, ranks: int, reference: bool) -> Mapping[str, float]:
        return torch_memory(self, size, ranks, reference)

    def build(self, setup: LearnerSetup) -> Learner:
        import torch.distributed as dist

        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            from omni_rl.learners.fsdp_learner import FsdpLearner

            return FsdpLearner(self, setup)

        from omni_rl.learners.torch_learner import TorchLearner

        return TorchLearner(self, setup)

    def read_checkpoint(self, folder: Path, model: Model) -> Mapping[str, Tensor]:
        from omni_rl.learners.checkpoints import saved_weights

        return saved_weights(folder, model)
