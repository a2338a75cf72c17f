"""Megatron's transformer layer, configured to match transformers' and to run packed groups."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from omni_rl.core.errors import UserError
from omni_rl.learners.megatron.options import MegatronLearnerOptions
from omni_rl.models.base import Model
from omni_rl.models.dimensions import DecoderShape
from omni_rl.models.forward.attention import PackedLayout

# Without Transformer Engine, the router of 0.16.1 reads this name before anything has set it.
if not hasattr(moe_utils, "te_general_gemm"):
    moe_utils.te_general_gemm = None


@dataclass(kw_only=True)
class RowContext(PackedSeqParams):
    """Passed to each layer as `packed_seq_params`, so that recomputation also gets it."""

    layout: PackedLayout
    cosines: Tensor  # [T, head width]
    sines: Tensor


class PackedAttention(nn.Module):
    """Packed attention that also applies RoPE, since Megatron lacks Qwen3's interleaved M-RoPE."""

    def __init__(self, layer_number: int, **unused: Any) -> None:
        super().__init__()
        self._layer = layer_number - 1

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None,
        *,
        packed_seq_params: RowContext,
        **unused: Any,
    ) -> Tensor:
        """[T, 1, heads * d] from [T, 1, heads, d]."""
        row = packed_seq_params

        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, dim=-1)
            return (
                heads * row.cosines[:, None] + torch.cat([-second, first], -1) * row.sines[:, None]
            )

        query, key, value = query.squeeze(1), key.squeeze(1), value.squeeze(1)
        scale = query.shape[-1] ** -0.5
        output = row.layout.attend(self._layer, rotated(query), rotated(key), value, scale)
        return output.flatten(1).unsqueeze(1)


class Norm(nn.RMSNorm):
    """Replaces Megatron's torch norm, which rejects sequence parallelism. `Stage` handles that."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)


def uses_transformer_engine(options: MegatronLearnerOptions, device: torch.device) -> bool:
    usable = device.type == "cuda" and importlib.util.find_spec("transformer_engine") is not None
    if options.transformer_engine and not usable:
        raise UserError(
            "learner.transformer_engine=true needs a GPU and the transformer_engine package. "
            "Install it, or use learner.transformer_engine=false."
        )
    return usable and options.transformer_engine is not False


def transformer_config(
    options: MegatronLearnerOptions, model: Model, shape: DecoderShape
) -> TransformerConfig:
    experts = {
        "num_moe_experts": shape.experts,
        "moe_ffn_hidden_size": shape.mlp_width,
        "moe_router_topk": shape.experts_per_token,
        # Softmax after top-k equals softmax before it followed by renormalisation.
        "moe_router_pre_softmax": not shape.renormalises_experts,
        "moe_router_dtype": options.router_dtype,
        "moe_router_load_balancing_type": "none",
        "moe_grouped_gemm": uses_transformer_engine(options, model.device),
    }
    return TransformerConfig(
        num_layers=shape.layers,
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        num_query_groups=shape.kv_heads,
        kv_channels=shape.head_width,
        ffn_hidden_size=shape.mlp_width,
        normalization="RMSNorm",
        layernorm_epsilon=shape.norm_eps,
        qk_layernorm=shape.qk_norm,
        add_bias_linear=False,
        add_qkv_bias=shape.qkv_bias,
        gated_linear_unit=True,
        activation_func=F.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=model.dtype,
        pipeline_dtype=model.dtype,
        bf16=model.dtype == torch.bfloat16,
        cuda_graph_scope=None,  # its default warns
        perform_initialization=False,
        use_cpu_initialization=model.device.type == "cpu",
        tensor_model_parallel_size=options.tensor_parallel,
        pipeline_model_parallel_size=options.pipeline_parallel,
        expert_model_parallel_size=options.expert_parallel,
        expert_tensor_parallel_size=options.expert_tensor_parallel,
        sequence_parallel=options.splits_sequences(shape),
        # Rows differ in length between passes and between ranks.
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        # Gradients are added, never averaged: the loss has the whole batch's denominator.
        calculate_per_token_loss=True,
        **(experts if shape.experts else {}),
    )


def layer_spec(config: TransformerConfig, transformer_engine: bool) -> ModuleSpec:
    shared = {"num_experts": config.num_moe_experts, "qk_layernorm": config.qk_layernorm}
    if transformer_engine:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            moe_grouped_gemm=config.moe_grouped_gemm, **shared
        )
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm", **shared)
        spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = Norm
        if config.qk_layernorm:
            attention = spec.submodules.self_attention.submodules
            attention.q_layernorm = attention.k_layernorm = Norm
    spec.submodules.self_attention.submodules.core_attention = PackedAttention
    return spec
