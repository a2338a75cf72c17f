"""Replacing the weights of a running vLLM engine, in place and a few tensors at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)

from omni_rl.core.errors import OmniError
from omni_rl.models.base import Model
from omni_rl.models.weight_names import file_views


def expected_shapes(model: Model) -> dict[str, torch.Size]:
    """Of every tensor that a learner publishes."""
    parameters = model.empty_module().named_parameters()
    views = (view for name, tensor in parameters for view in file_views(model, name, tensor))
    return {name: tensor.shape for name, tensor in views}


class WeightUpdate:
    """vLLM holds a layer's tensors until it has them all, then writes them over the old ones.

    It keeps the old values of a tensor that never comes, so the names are counted here.
    """

    def __init__(self, engine: Any, shapes: dict[str, torch.Size]) -> None:
        self._config = engine.vllm_config
        self._module = engine.model_executor.driver_worker.get_model()
        self._unfilled = dict(shapes)
        self._open = True
        with set_current_vllm_config(self._config):
            initialize_layerwise_reload(self._module)

    @torch.no_grad()
    def take(self, tensors: Sequence[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            if (shape := self._unfilled.pop(name, None)) is None:
                raise OmniError(f"The weight update holds {name} twice, or has no use for it.")
            if tensor.shape != shape:
                raise OmniError(
                    f"The weight update gives {name} the shape {tuple(tensor.shape)}, "
                    f"not {tuple(shape)}."
                )
        with set_current_vllm_config(self._config):
            self._module.load_weights(tensors)

    def finish(self) -> None:
        self.close()
        if self._unfilled:
            raise OmniError(f"The weight update lacks {', '.join(list(self._unfilled)[:3])}.")
        if self._config.device_config.device_type == "cpu":
            self._pack_experts()

    @torch.no_grad()
    def close(self) -> None:
        """Leave the module ready for another update, whether or not this one was whole."""
        if self._open:
            self._open = False
            with set_current_vllm_config(self._config):
                finalize_layerwise_reload(self._module, self._config.model_config)

    def _pack_experts(self) -> None:
        # The CPU kernel reads a packed layout, which vLLM 0.32 makes on the first load only.
        for layer in self._module.modules():
            kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
            if kernel is not None and hasattr(layer, "w13_weight"):
                kernel.fused_experts.process_weights_after_loading(layer)
