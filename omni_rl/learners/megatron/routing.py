"""Making Megatron's routers use the experts that the sampler chose."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron.core import parallel_state
from torch import Tensor

from omni_rl.models.forward.routing import Routing


def own_routing(routing: Routing | None, sequence_parallel: bool) -> Routing | None:
    """Under sequence parallelism, a router sees only its rank's share of the tokens."""
    if routing is None or routing.given is None or not sequence_parallel:
        return routing
    shares = routing.given.chunk(parallel_state.get_tensor_model_parallel_world_size())
    return Routing(shares[parallel_state.get_tensor_model_parallel_rank()])


def follow(layer: Any, routing: Routing | None) -> None:
    """Call this before each run of `layer`, recomputed ones too.

    Megatron's own `RouterReplay` queues the routes of passes in global state, and has no way to
    leave some tokens to the router.
    """
    if router := getattr(layer.mlp, "router", None):
        router.router_replay = routing and _Replay(routing, layer.layer_number - 1)


@dataclass(frozen=True)
class _Replay:
    """Megatron's router calls this in place of top-k, unless `moe_router_fusion` is on."""

    routing: Routing
    layer: int

    def get_replay_topk(
        self, scores: Tensor, count: int, groups: None, per_group: None, top_k: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        experts = self.routing.experts(self.layer, top_k(scores, count)[1])
        return scores.gather(1, experts), experts
