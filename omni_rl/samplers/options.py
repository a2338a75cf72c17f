"""The options of the samplers that hold weights. Importing this does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import PositiveInt

from omni_rl.backend import DecodingOptions, RoutedSamplerOptions
from omni_rl.core.protocols import Sampler

if TYPE_CHECKING:
    from omni_rl.models.base import Model
    from omni_rl.models.forward.network import Network


class TorchSamplerOptions(DecodingOptions, RoutedSamplerOptions):
    """Decodes with the transformers model, against one copy of each prompt's keys and values."""

    max_batch: PositiveInt = 256
    """Sequences that are decoded together. A larger group is split."""
    max_prompt_batch_tokens: PositiveInt = 32768
    """The most prompt tokens in one batch. A longer prompt still runs, alone."""

    free_on_resume = frozenset({"max_batch", "max_prompt_batch_tokens"})

    def check_layout(self, model: Model, ranks: int) -> None:
        model.require_backend("sampler", "torch")

    def build(self, model: Model, shared: Network | None = None) -> Sampler:
        from omni_rl.samplers.torch_sampler import TorchSampler

        return TorchSampler(self, model, shared)
