"""Linear layers by oneDNN on AMD CPUs, where it beats MKL."""

from __future__ import annotations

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


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    operands = inputs, layer.weight, layer.bias
    if inputs.numel() * layer.out_features < LEAST_PRODUCTS:
        return nn.functional.linear(*operands)
    return _Linear.apply(*operands)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    """`gradient.T @ inputs`. oneDNN copies its first operand, so the narrower one goes first."""
    if gradient.shape[1] <= inputs.shape[1]:
        return _product(gradient.T.contiguous(), inputs.T)
    return _product(inputs.T.contiguous(), gradient.T).T.contiguous()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        of_inputs, of_weight, of_bias = context.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            _product(gradient, weight.T) if of_inputs else None,
            _weight_gradient(rows, inputs.flatten(0, -2)) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )
