"""Recording which experts each token goes to, and making a later pass use the same ones."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_rl.core.types import NO_ROUTE


class Routing:
    """The experts of one pass over T tokens. The decoder passes it to every layer."""

    def __init__(self, given: Tensor | None = None) -> None:
        """`given` is [T, layers, experts per token]. Without it, the routers choose."""
        self.given = given
        self._used: dict[int, Tensor] = {}

    def experts(self, layer: int, chosen: Tensor) -> Tensor:
        """The experts to use in place of the router's own choice. Both are [T, per token]."""
        if self.given is not None:
            given = self.given[:, layer]
            chosen = torch.where(given == NO_ROUTE, chosen, given)
        self._used[layer] = chosen
        return chosen

    def used(self, layers: int) -> Tensor:
        """[T, layers, experts per token], after the pass. A dense layer has `NO_ROUTE`."""
        dense = torch.full_like(next(iter(self._used.values())), NO_ROUTE)
        return torch.stack([self._used.get(n, dense) for n in range(layers)], dim=1).short()


def follow_routing(decoder: Any) -> None:
    """Make the routers of a Qwen mixture of experts obey the `routing` that a pass is given."""
    for number, layer in enumerate(decoder.layers):
        if router := getattr(layer.mlp, "gate", None):
            # The layer's hook runs again when activation checkpointing recomputes the layer.
            layer.register_forward_pre_hook(partial(_hand_over, router), with_kwargs=True)
            router.register_forward_hook(partial(_reroute, number))


def _hand_over(router: Any, layer: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    router.routing = keywords.get("routing")


def _reroute(number: int, router: Any, inputs: Any, output: tuple[Tensor, ...]) -> Any:
    routing: Routing | None = router.routing
    if routing is None:
        return output
    logits, weights, chosen = output
    experts = routing.experts(number, chosen)
    if routing.given is not None:
        # The weights are still the router's own, so that it gets its gradient.
        weights = logits.softmax(dim=-1, dtype=torch.float32).gather(1, experts)
        if router.norm_topk_prob:
            weights = weights / weights.sum(dim=-1, keepdim=True)
    return logits, weights.to(logits.dtype), experts
