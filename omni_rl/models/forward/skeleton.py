"""A network whose parameters take no memory until they are filled, piece by piece."""

from __future__ import annotations

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.modeling_layers import GradientCheckpointingLayer

from omni_rl.models.base import Model, quiet_transformers
from omni_rl.models.forward.network import Network


def skeleton(model: Model, dtype: torch.dtype) -> Network:
    """Parameters are zero-stride views of one zero. Buffers are real, as no file holds RoPE's."""

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:  # a tied weight, which must stay one object
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(on_meta), quiet_transformers():
        module = model.network_class._from_config(deepcopy(model.network_config), dtype=dtype)
    # Leave the meta device, or LoRA adapters would be created on it and lose their init.
    for parameter in module.parameters():
        hollow = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
        replace_values(parameter, hollow)
    return model.network(module)


def replace_values(parameter: Tensor, values: Tensor) -> None:
    """Swap a parameter's data in place, even across devices, so that tied weights stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))


def towers(network: Network) -> dict[str, nn.Module]:
    """The audio and vision towers, by their names in the module."""
    parts = network.model.parts(network.module)
    wanted = [*parts.get("audio", ()), *parts.get("vision", ())]
    return {name: part for name, part in network.module.named_modules() if part in wanted}


def repeated_layers(network: Network) -> Iterable[nn.Module]:
    """The transformer layers of the decoder and of the towers."""
    return [layer for layer in network.modules() if isinstance(layer, GradientCheckpointingLayer)]
