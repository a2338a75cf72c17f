"""Maps Megatron's parameters to the tensors in a model's files. It does not import Megatron."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from omni_rl.models.dimensions import DecoderShape

_OUTER = {"embedding.weight": "model.embed_tokens.weight", "head.weight": "lm_head.weight"}
# Replicated on all tensor-parallel ranks. Transformer Engine fuses a norm into the next linear.
_WHOLE = {
    "input_layernorm.weight": "input_layernorm",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm",
    "self_attention.q_layernorm.weight": "self_attn.q_norm",
    "self_attention.k_layernorm.weight": "self_attn.k_norm",
    "pre_mlp_layernorm.weight": "post_attention_layernorm",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm",
    "mlp.router.weight": "mlp.gate",
}
_MLP = re.compile(
    r"mlp\.(?:experts\.(?:local_experts\.(?P<single>\d+)\.)?)?"
    r"linear_fc(?P<matrix>[12])\.weight(?P<grouped>\d+)?"
)


@dataclass(frozen=True)
class ShardSpec:
    """Converts between the tensors in the files and one Megatron parameter's shards."""

    sources: tuple[str, ...]  # names in the files
    dim: int | None = None  # the tensor-parallel dimension; None if it is replicated
    fused_rows: tuple[int, ...] = ()  # rows per source in each interleaved block
    expert: bool = False  # sharded over the expert-tensor-parallel group instead

    def shard(self, tensors: Sequence[Tensor], rank: int, ranks: int) -> Tensor:
        if self.dim is not None:
            tensors = [tensor.chunk(ranks, self.dim)[rank] for tensor in tensors]
        if not self.fused_rows:
            return tensors[0]
        blocks = [
            t.unflatten(0, (-1, rows)) for t, rows in zip(tensors, self.fused_rows, strict=True)
        ]
        return torch.cat(blocks, dim=1).flatten(0, 1)

    def whole(self, shards: Sequence[Tensor]) -> dict[str, Tensor]:
        joined = shards[0] if len(shards) == 1 else torch.cat(list(shards), self.dim or 0)
        if not (rows := list(self.fused_rows)):
            return {self.sources[0]: joined}
        blocks = joined.unflatten(0, (-1, sum(rows))).split(rows, dim=1)
        return {name: block.flatten(0, 1) for name, block in zip(self.sources, blocks, strict=True)}


@dataclass(frozen=True)
class WeightMap:
    shape: DecoderShape
    prefix: str  # of the names in the files
    mlp_ranks: int = 1  # the ranks across which an MLP or an expert is split
    first_expert: int = 0  # the global index of this rank's first expert

    def link(self, name: str) -> ShardSpec:
        """The link for a parameter name of `Stage`."""
        if name in _OUTER:
            source = _OUTER["embedding.weight" if self.shape.tied_head else name]
            return ShardSpec((self.prefix + source,), 0)
        kind, _, rest = name.partition(".")
        if kind == "towers":
            return ShardSpec((self.prefix + rest,))
        if kind == "norm":
            return ShardSpec((f"{self.prefix}model.{name}",))
        number, _, rest = rest.partition(".")
        return self._layer_link(f"{self.prefix}model.layers.{number}", rest)

    def _layer_link(self, layer: str, name: str) -> ShardSpec:
        shape = self.shape
        if name in _WHOLE:
            return ShardSpec((f"{layer}.{_WHOLE[name]}.weight",))
        if name == "self_attention.linear_proj.weight":
            return ShardSpec((f"{layer}.self_attn.o_proj.weight",), 1)
        owner, _, leaf = name.rpartition(".")
        if owner == "self_attention.linear_qkv":
            # Megatron fuses them per KV head: its query heads, then its key, then its value.
            head = shape.head_width
            fused_rows = (shape.heads // shape.kv_heads * head, head, head)
            return ShardSpec(
                tuple(f"{layer}.self_attn.{part}_proj.{leaf}" for part in "qkv"), 0, fused_rows
            )
        if not (match := _MLP.fullmatch(name)):
            raise KeyError(f"Megatron's {name} has no counterpart in {layer}.")
        mlp, local = f"{layer}.mlp", match["single"] or match["grouped"]
        if expert := local is not None:
            mlp += f".experts.{self.first_expert + int(local)}"
        if match["matrix"] == "2":
            return ShardSpec((f"{mlp}.down_proj.weight",), 1, expert=expert)
        # Each shard is its part of the gate, then its part of the up projection.
        rows = shape.mlp_width // self.mlp_ranks
        return ShardSpec(
            (f"{mlp}.gate_proj.weight", f"{mlp}.up_proj.weight"), 0, (rows, rows), expert
        )
