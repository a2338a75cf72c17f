"""A model's dimensions under uniform names, for learners that build the decoder themselves."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from omni_rl.models.base import Model
from omni_rl.models.options import AudioWidths, DecoderWidths, ModelSize

# Decoders made of RMS norms, rotary grouped-query attention and SwiGLU, and of nothing else.
_LLAMA_LIKE = {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen2_5_omni", "qwen3_omni_moe"}


@dataclass(frozen=True)
class DecoderShape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int  # of each expert, in a mixture
    vocabulary: int
    norm_eps: float
    qkv_bias: bool
    qk_norm: bool
    tied_head: bool
    experts: int  # 0 in a dense model
    experts_per_token: int
    renormalises_experts: bool  # the chosen experts' weights add up to 1
    deepstack_layers: int  # how many of the first layers have visual features added after them


def unusual_feature(model: Model) -> str | None:
    """What `DecoderShape` cannot describe in this model, if anything."""
    config = model.text_config
    if model.config.model_type.removesuffix("_thinker") not in _LLAMA_LIKE:
        return f"the {model.config.model_type} architecture"
    if config.hidden_act != "silu":
        return f"hidden_act={config.hidden_act}"
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    if getattr(config, "sliding_window", None) and "sliding_attention" in kinds:
        return "sliding-window attention"
    if getattr(config, "mlp_only_layers", None) or getattr(config, "decoder_sparse_step", 1) > 1:
        return "dense layers among layers of experts"
    biases = (name for name in ("attention_bias", "mlp_bias") if getattr(config, name, False))
    return next(biases, None)


def decoder_shape(model: Model) -> DecoderShape:
    """Valid only if `unusual_feature(model)` is None."""
    config, family = model.text_config, model.config.model_type
    vision = getattr(model.network_config, "vision_config", None)
    return DecoderShape(
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_width=getattr(config, "head_dim", 0)
        or config.hidden_size // config.num_attention_heads,
        mlp_width=config.moe_intermediate_size if model.expert_count else config.intermediate_size,
        vocabulary=config.vocab_size,
        norm_eps=config.rms_norm_eps,
        qkv_bias=family.startswith("qwen2"),
        qk_norm=family.startswith("qwen3"),
        tied_head=bool(getattr(model.network_config, "tie_word_embeddings", False)),
        experts=model.expert_count,
        experts_per_token=getattr(config, "num_experts_per_tok", 0),
        renormalises_experts=getattr(config, "norm_topk_prob", False),
        deepstack_layers=len(getattr(vision, "deepstack_visual_indexes", ())),
    )


def model_size(model: Model) -> ModelSize:
    """Count parameters from the config, without loading weights."""
    module = model.empty_module()
    parts = model.parts(module)

    def count(names: Iterable[str]) -> int:
        chosen: list[nn.Module] = [part for name in names for part in parts.get(name, ())]
        return sum(parameter.numel() for part in chosen for parameter in part.parameters())

    return ModelSize(
        total=sum(parameter.numel() for parameter in module.parameters()),
        towers=count(("audio", "vision")),
        experts=sum(p.numel() for name, p in module.named_parameters() if ".experts." in name),
        width=model.text_config.hidden_size,
        # In an encoder-decoder these are the encoder's, whose frames fill most of a micro-batch.
        layers=model.text_config.num_hidden_layers,
        frozen=count(set(model.options.freeze)),
        widths=_decoder_widths(model, _linear_widths([model.decoder(module)])),
        audio=_audio_widths(model, _linear_widths(parts.get("audio", ()))),
    )


def _linear_widths(roots: Iterable[nn.Module]) -> int:
    layers = [layer for root in roots for layer in root.modules() if isinstance(layer, nn.Linear)]
    return sum(layer.in_features + layer.out_features for layer in layers)


def _decoder_widths(model: Model, linears: int) -> DecoderWidths:
    config = model.text_config

    def first(*names: str, default: int) -> int:
        return next((value for name in names if (value := getattr(config, name, 0))), default)

    heads = first("num_attention_heads", default=1)
    head = first("head_dim", default=config.hidden_size // heads)
    routes = first("num_experts_per_tok", default=1) if model.expert_count else 0
    mlp = first("intermediate_size", "encoder_ffn_dim", default=4 * config.hidden_size)
    return DecoderWidths(
        queries=heads * head,
        keys=first("num_key_value_heads", default=heads) * head,
        mlp=routes * first("moe_intermediate_size", default=mlp) if routes else mlp,
        routes=routes,
        vocabulary=config.vocab_size,
        linears=linears,
    )


def _audio_widths(model: Model, linears: int) -> AudioWidths:
    # Only a tower whose output takes the place of tokens has a config of its own.
    if (config := getattr(model.network_config, "audio_config", None)) is None:
        return AudioWidths(linears=linears)
    width = getattr(config, "d_model", 0) or config.hidden_size
    mlp = getattr(config, "encoder_ffn_dim", 0) or config.intermediate_size
    # Each convolution's output is saved before and after its GELU.
    if channels := getattr(config, "downsample_hidden_size", 0):
        # Qwen3's three halve time and frequency, from eight mel frames to the token's one.
        frames, stem = 1, 2 * channels * config.num_mel_bins * (4 / 2 + 2 / 4 + 1 / 8)
    else:  # Whisper's two halve the mel frames, which are pooled after the last layer
        frames = model.frames_per_token
        stem = 2 * width * (2 * frames + frames)
    # Two norms' inputs and outputs, queries, keys, values, attention's output and its copy.
    saved = 9 * width + 2 * mlp
    return AudioWidths(
        trained="audio" not in model.options.freeze,
        layers=getattr(config, "encoder_layers", 0) or config.num_hidden_layers,
        stem=stem,
        inputs=frames * width,
        saved=frames * saved,
        linears=linears,
    )
