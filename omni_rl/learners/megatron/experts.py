"""Megatron's mixture of experts: made repeatable, run without a loop, and routed as sampled."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor

from omni_rl.models.forward.routing import Routing


def adapt_experts(mixture: Any) -> None:
    """`mixture` is Megatron's `MoELayer`. Its parameters stay as they are."""
    dispatcher, experts = mixture.token_dispatcher, mixture.experts
    dispatcher.combine_postprocess = partial(_combine, dispatcher)
    if isinstance(experts, SequentialMLP):
        experts.forward = partial(_run_experts, experts)


def sum_by_token(outputs: Tensor, tokens: Tensor, routes: int) -> Tensor:
    """[T, width] from `outputs` [T * routes, width], whose rows belong to `tokens` [T * routes].

    Megatron scatters and adds them. On a GPU that is atomic additions in no fixed order, whose
    rounding differs between two passes and can flip the routing of later layers.
    """
    return outputs.index_select(0, tokens.argsort(stable=True)).unflatten(0, (-1, routes)).sum(1)


def _combine(dispatcher: Any, outputs: Tensor) -> Tensor:
    tokens = dispatcher.reversed_local_input_permutation_mapping
    # Megatron keeps these until the next pass, and the graph of `probs` holds the layer's input.
    dispatcher.probs = dispatcher.routing_map = None
    dispatcher.reversed_local_input_permutation_mapping = None
    combined = sum_by_token(outputs, tokens, dispatcher.config.moe_router_topk)
    return combined.view(dispatcher.hidden_shape)


def _run_experts(
    experts: Any, states: Tensor, counts: Tensor, probs: Tensor
) -> tuple[Tensor, Tensor | None]:
    """`states` [rows, width] is sorted by expert, and `counts`, on the CPU, has each one's rows."""
    members = experts.local_experts
    if len(members) == 1 or not len(states) or not _can_group(members[0].linear_fc2.weight):
        return SequentialMLP.forward(experts, states, counts, probs)
    ends = counts.cumsum(0, dtype=torch.int32).to(states.device, non_blocking=True)
    first = torch.stack([member.linear_fc1.weight for member in members])
    second = torch.stack([member.linear_fc2.weight for member in members])
    gate, up = F.grouped_mm(states, first.mT, offs=ends).chunk(2, dim=-1)
    inner = (F.silu(gate) * up * probs[:, None]).to(states.dtype)
    return F.grouped_mm(inner, second.mT, offs=ends), None


def _can_group(weight: Tensor) -> bool:
    """`grouped_mm` needs rows of whole 16-byte blocks, and on a GPU, Ampere or later."""
    if weight.is_cuda and torch.cuda.get_device_capability(weight.device) < (8, 0):
        return False
    return all(size * weight.itemsize % 16 == 0 for size in weight.shape)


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
