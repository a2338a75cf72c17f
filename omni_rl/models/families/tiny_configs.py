"""The sizes of the tiny models.

Heads are 32 wide and come in even numbers, as vLLM's CPU kernels and tensor parallelism need.
The speech modules are as small as their classes allow: they are only ever copied.
"""

from __future__ import annotations

from typing import Any

_WIDTH = 128
_SPEECH_LAYERS = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


def _thinker(tokenizer: Any) -> dict[str, Any]:
    return {
        "audio_token_id": tokenizer.audio_token_id,
        "image_token_id": tokenizer.image_token_id,
        "video_token_id": tokenizer.video_token_id,
        "audio_start_token_id": tokenizer.audio_bos_token_id,
        "audio_end_token_id": tokenizer.audio_eos_token_id,
        "vision_start_token_id": tokenizer.vision_bos_token_id,
        "vision_end_token_id": tokenizer.vision_eos_token_id,
        "seconds_per_chunk": 2,
        "text_config": {
            "vocab_size": -(-len(tokenizer) // 64) * 64,
            "hidden_size": _WIDTH,
            "intermediate_size": 384,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 32768,
            "tie_word_embeddings": False,  # vLLM reads it here, as the real configs have it
            "rope_parameters": _rope(4, 6, 6),
        },
        "audio_config": {
            "d_model": 128,
            "encoder_layers": 2,
            "encoder_attention_heads": 4,
            "encoder_ffn_dim": 512,
            "output_dim": _WIDTH,
        },
        "vision_config": {
            "depth": 2,
            "hidden_size": 64,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": _WIDTH,
        },
    }


def _rope(*sections: int) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}


def qwen25_omni_config(tokenizer: Any) -> dict[str, Any]:
    thinker = _thinker(tokenizer)
    for kind in ("audio", "image", "video"):
        thinker[f"{kind}_token_index"] = thinker.pop(f"{kind}_token_id")
    thinker["vision_config"]["fullatt_block_indexes"] = [1]
    talker = {"vocab_size": 8, "embedding_size": _WIDTH, "head_dim": 8}
    dit = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": 8,
        "emb_dim": 8,
        "num_embeds": 8,
        "mel_dim": 8,
        "enc_emb_dim": 8,
        "enc_dim": 8,
        "enc_channels": [4, 4, 4, 4, 12],
        "enc_attention_channels": 4,
        "enc_se_channels": 4,
    }
    vocoder = {
        "mel_dim": 8,
        "upsample_initial_channel": 4,
        "upsample_rates": [2],
        "upsample_kernel_sizes": [4],
        "resblock_kernel_sizes": [3],
        "resblock_dilation_sizes": [[1, 3, 5]],
    }
    return {
        "thinker_config": thinker,
        "talker_config": {**_SPEECH_LAYERS, **talker, "rope_parameters": _rope(2, 1, 1)},
        "token2wav_config": {"dit_config": dit, "bigvgan_config": vocoder},
    }


def qwen3_omni_config(tokenizer: Any) -> dict[str, Any]:
    thinker = _thinker(tokenizer)
    thinker["position_id_per_seconds"] = 13
    thinker["text_config"] |= {
        "head_dim": 32,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
        "norm_topk_prob": True,
        "shared_expert_intermediate_size": 0,
        "rope_parameters": {**_rope(6, 5, 5), "mrope_interleaved": True, "interleaved": True},
    }
    thinker["audio_config"] |= {
        "encoder_ffn_dim": 256,
        "downsample_hidden_size": 16,
        "n_window": 50,
        "n_window_infer": 800,
    }
    thinker["vision_config"] |= {
        "deepstack_visual_indexes": [0],
        "num_position_embeddings": 16,
        "image_size": 64,
        "apply_vit_abs_pos_embed": True,
    }
    experts = {
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    }
    layers = {**_SPEECH_LAYERS, "vocab_size": 8, "head_dim": 8}
    return {
        "thinker_config": thinker,
        "talker_config": {
            "text_config": {**layers, **experts, "rope_parameters": _rope(2, 1, 1)},
            "code_predictor_config": {**layers, "num_code_groups": 2},
            "num_code_groups": 2,
            "thinker_hidden_size": _WIDTH,
            "spatial_merge_size": 2,
        },
        "code2wav_config": {
            **_SPEECH_LAYERS,
            "codebook_size": 8,
            "num_quantizers": 2,
            "decoder_dim": 8,
            "upsample_rates": [2],
            "upsampling_ratios": [2],
        },
    }
