"""Faster linear layers: by oneDNN on AMD CPUs, where it beats MKL, or with their outputs given."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# Below these sizes, oneDNN's setup costs more than it saves.
LEAST_WEIGHTS = 1 << 16
LEAST_PRODUCTS = 1 << 23  # rows times weights


@cache
def prefers_onednn() -> bool:
    info = Path("/proc/cpuinfo")
    backends = torch.backends
    return (
        backends.mkl.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and backends.cpu.get_cpu_capability() == "AVX512"
        and info.is_file()
        and "AuthenticAMD" in info.read_text()
    )


def route_to_onednn(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.weight.numel() >= LEAST_WEIGHTS:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
            layer.by_onednn = True  # type: ignore[assignment]


def linear_with_known_outputs(layer: nn.Linear, inputs: Tensor, outputs: Tensor) -> Tensor:
    """Returns `outputs`, which equal `layer(inputs)`, with that call's backward pass."""
    onednn = hasattr(layer, "by_onednn") and _is_large(layer, inputs)
    return _Linear.apply(inputs, layer.weight, layer.bias, lambda: outputs, onednn)


def _is_large(layer: nn.Linear, inputs: Tensor) -> bool:
    return inputs.numel() * layer.out_features >= LEAST_PRODUCTS


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    operands = inputs, layer.weight, layer.bias
    if not _is_large(layer, inputs):
        return nn.functional.linear(*operands)
    return _Linear.apply(*operands, partial(_product, *operands), True)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    """`gradient.T @ inputs`. oneDNN copies its first operand, so the narrower one goes first."""
    if gradient.shape[1] <= inputs.shape[1]:
        return _product(gradient.T.contiguous(), inputs.T)
    return _product(inputs.T.contiguous(), gradient.T).T.contiguous()


class _Linear(torch.autograd.Function):
    """A linear layer whose forward pass is `compute`. `onednn` says who does its backward pass."""

    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        compute: Callable[[], Tensor],
        onednn: bool,
    ) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        context.onednn = onednn
        return compute()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        of_inputs, of_weight, of_bias = context.needs_input_grad[:3]
        rows = gradient.flatten(0, -2)
        gradients: list[Tensor | None] = [None, None, rows.sum(0) if of_bias else None, None, None]
        if of_inputs:
            gradients[0] = _product(gradient, weight.T) if context.onednn else gradient @ weight
        if of_weight:
            inputs = inputs.flatten(0, -2)
            gradients[1] = _weight_gradient(rows, inputs) if context.onednn else rows.T @ inputs
        return tuple(gradients)
