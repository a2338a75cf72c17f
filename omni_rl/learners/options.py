"""The options of the torch learner. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from omni_rl.core.options import LearnerOptions, LearnerSetup
from omni_rl.core.protocols import Learner

if TYPE_CHECKING:
    from torch import Tensor

    from omni_rl.models.base import Model


class TorchLearnerOptions(LearnerOptions):
    """Trains the transformers model on packed groups."""

    def build(self, setup: LearnerSetup) -> Learner:
        from omni_rl.learners.torch_learner import TorchLearner

        return TorchLearner(self, setup)

    def read_checkpoint(self, folder: Path, model: Model) -> Mapping[str, Tensor]:
        from omni_rl.models.tensor_files import TensorFiles

        return TensorFiles(folder / "weights")
