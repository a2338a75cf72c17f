"""AdamW on fp32 copies of the weights, whatever the precision of computation."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from omni_rl.core.options import OptimOptions

MOMENTS = ("exp_avg", "exp_avg_sq")


def zero_state(master: Tensor) -> dict[str, Tensor]:
    moments = {kind: torch.zeros_like(master) for kind in MOMENTS}
    return {"step": torch.zeros((), dtype=torch.float32, device=master.device), **moments}


class MasterOptimizer:
    """AdamW on fp32 master weights. In bf16, a 1e-6 update or a small gradient would round away."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], dtype: torch.dtype, options: OptimOptions
    ) -> None:
        """Copy `parameters` to fp32 masters, then cast the parameters to `dtype`."""
        self._parameters = parameters
        self._max_norm = options.max_grad_norm
        self.masters: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            master: Tensor = parameter
            if dtype != torch.float32:
                master = parameter.detach().to(torch.float32, copy=True)
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
            if parameter.dtype != dtype:
                parameter.data = parameter.data.to(dtype)
            self.masters[name] = master
        masters = self.masters.values()
        groups = [
            {"params": [m for m in masters if m.ndim > 1], "weight_decay": options.weight_decay},
            {"params": [m for m in masters if m.ndim <= 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, options.lr, options.betas, options.eps, fused=True)

    def step(self, lr: float) -> float:
        """Update, unless the gradient is not finite. Returns its norm before clipping."""
        masters = list(self.masters.values())
        total = nn.utils.get_total_norm([m.grad for m in masters if m.grad is not None])
        if hasattr(total, "full_tensor"):  # a DTensor, under FSDP
            total = total.full_tensor()
        if math.isfinite(norm := float(total)):
            if self._max_norm is not None:
                nn.utils.clip_grads_with_norm_(masters, self._max_norm, total)
            for group in self._adam.param_groups:
                group["lr"] = lr
            self._adam.step()
            self.refresh_parameters()
        self._adam.zero_grad()
        return norm

    @torch.no_grad()
    def refresh_parameters(self) -> None:
        for name, parameter in self._parameters.items():
            if self.masters[name] is not parameter:
                parameter.copy_(self.masters[name])

    def state_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Adam's state. A weight that never had a gradient has none."""
        for name, master in self.masters.items():
            for kind, tensor in self._adam.state.get(master, {}).items():
                yield f"{name}.{kind}", tensor

    def blank_state(self, saved: Container[str]) -> dict[str, Tensor]:
        """Reset Adam's state. Returns zero tensors to load into, for weights found in `saved`."""
        self._adam.state.clear()
        for name, master in self.masters.items():
            if f"{name}.step" in saved:
                self._adam.state[master] = zero_state(master)
        return dict(self.state_tensors())


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    if master.grad is None:
        master.grad = parameter.grad.float()
    else:
        master.grad += parameter.grad
    parameter.grad = None
