"""Replacing the weights of a running vLLM engine, in place and a few tensors at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)

from omni_rl.core.errors import OmniError
from omni_rl.models.base import Model


class WeightUpdate:
    """One layerwise reload: vLLM buffers a layer's tensors, then overwrites the old ones.

    vLLM silently keeps the old values of a missing tensor, so this class tracks the names.
    """

    def __init__(self, engine: Any, model: Model, shapes: dict[str, torch.Size]) -> None:
        self._served_name = model.served_name
        self._config = engine.vllm_config
        self._module = engine.model_executor.driver_worker.get_model()
        self._unfilled = dict(shapes)
        self._open = True
        self._on_cpu = self._config.device_config.device_type == "cpu"
        if self._on_cpu:
            _unpack_for_cpu(self._module)
        with set_current_vllm_config(self._config):
            initialize_layerwise_reload(self._module)

    @torch.no_grad()
    def take(self, tensors: Sequence[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            if (shape := self._unfilled.pop(name, None)) is None:
                raise OmniError(f"The weight update holds {name} twice, or the model lacks it.")
            if tensor.shape != shape:
                raise OmniError(
                    f"The weight update gives {name} the shape {tuple(tensor.shape)}, "
                    f"not {tuple(shape)}."
                )
        with set_current_vllm_config(self._config):
            self._module.load_weights([(self._served_name(name), each) for name, each in tensors])

    def finish(self) -> None:
        self.close()
        if self._unfilled:
            raise OmniError(f"The weight update lacks {', '.join(list(self._unfilled)[:3])}.")
        if self._on_cpu:
            _pack_for_cpu(self._module)

    @torch.no_grad()
    def close(self) -> None:
        """End the reload, complete or not, so that another can begin."""
        if self._open:
            self._open = False
            with set_current_vllm_config(self._config):
                finalize_layerwise_reload(self._module, self._config.model_config)


# CPU kernels read repacked weights. vLLM 0.32 repacks experts and a tied head only on first load.


def _unpack_for_cpu(module: nn.Module) -> None:
    """Resize the experts to their unpadded shapes, which incoming weights have."""
    for layer, experts in _expert_layers(module):
        count, _, width = layer.w13_weight.shape
        inner = experts.moe_config.intermediate_size_per_partition
        layer.w13_weight.data = layer.w13_weight.new_empty(count, 2 * inner, width)
        layer.w2_weight.data = layer.w2_weight.new_empty(count, width, inner)


def _pack_for_cpu(module: nn.Module) -> None:
    for layer, experts in _expert_layers(module):
        experts.process_weights_after_loading(layer)
    for layer in module.modules():
        if isinstance(layer, ParallelLMHead):  # a tied head was never loaded itself
            layer.quant_method.process_weights_after_loading(layer)


def _expert_layers(module: nn.Module) -> Iterator[tuple[Any, Any]]:
    for layer in module.modules():
        kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
        if kernel is not None and hasattr(layer, "w13_weight"):
            yield layer, kernel.fused_experts
