"""Untrained models of the real Omni classes, saved in the Hub's layout."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock
from tokenizers import pre_tokenizers, trainers

from omni_rl.core.errors import UserError
from omni_rl.core.files import atomic_folder
from omni_rl.models.base import quiet_transformers

REVISION = 2  # part of the cache folder's name; raise it whenever the built model changes
_VOCABULARY = 512  # at most

_MEDIA_TOKENS = {
    "audio_token": "<|audio_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
}
_TEMPLATE = """\
{%- if tools -%}
<|im_start|>system{{ '\\n' }}Tools: {{ tools | tojson }}<|im_end|>{{ '\\n' }}
{%- endif -%}
{%- for message in messages -%}
<|im_start|>{{ message.role + '\\n' }}
{%- if message.content is string -%}{{ message.content }}
{%- else -%}{%- for part in message.content -%}
{%- if part.type == 'text' -%}{{ part.text }}
{%- elif part.type == 'audio' -%}<|audio_start|><|audio_pad|><|audio_end|>
{%- else -%}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>
{%- endif -%}{%- endfor -%}{%- endif -%}
{%- for call in message.tool_calls or [] -%}
<tool_call>{{ (call.function or call) | tojson }}</tool_call>
{%- endfor -%}
<|im_end|>{{ '\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}<|im_start|>assistant{{ '\\n' }}{%- endif -%}"""
_STOCK_TEXT = (
    "system\nuser\nassistant\n<think></think><answer></answer> ['a', 'b'] Which What is the "
    "sound answer options one of these in and your you hear it"
)
_WIDTH = 128
# The speech modules are as small as their classes allow: they are only ever copied.
_SPEECH_LAYERS = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


def build_tiny(
    model_type: str,
    folder: Path,
    seed: int = 0,
    texts: Iterable[str] = (),
    thinker: Mapping[str, Mapping[str, Any]] | None = None,
) -> None:
    """Build a model in `folder`, unless one is there.

    Its byte-level tokenizer learns the words of `texts`. `thinker` overrides sizes, by the name of
    the thinker's sub-config.
    """
    if (folder / "config.json").is_file():
        return
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} holds other files. Give an empty or new folder for the model.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if not (folder / "config.json").is_file():
            with atomic_folder(folder) as scratch, quiet_transformers():
                _write(model_type, scratch, seed, texts, thinker or {})


def _write(
    model_type: str,
    folder: Path,
    seed: int,
    texts: Iterable[str],
    thinker: Mapping[str, Mapping[str, Any]],
) -> None:
    class_stem, make_config, patch_size = {
        "qwen2_5_omni": ("Qwen2_5Omni", qwen25_omni_config, 14),
        "qwen3_omni_moe": ("Qwen3OmniMoe", qwen3_omni_config, 16),
    }[model_type]
    tokenizer = _train_tokenizer(texts)
    tokenizer.save_pretrained(folder)
    settings = make_config(tokenizer)
    for name, sizes in thinker.items():
        settings["thinker_config"][name].update(sizes)
    config = getattr(transformers, f"{class_stem}Config")(**settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        whole = getattr(transformers, f"{class_stem}ForConditionalGeneration")(config)
        for name, parameter in whole.talker.named_parameters():
            if ".experts." in name:  # transformers leaves these uninitialised
                torch.nn.init.normal_(parameter, std=0.02)
    whole.save_pretrained(folder, max_shard_size="2MB")
    if model_type == "qwen2_5_omni":
        torch.save({}, folder / "spk_dict.pt")  # the full class refuses to load without it

    preprocessor = {
        "processor_class": f"{class_stem}Processor",
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": 128,
        "chunk_length": 300,
        "return_attention_mask": True,
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": patch_size,
        "min_pixels": (4 * patch_size) ** 2,
        "max_pixels": (16 * patch_size) ** 2,
    }
    files = {"preprocessor_config": preprocessor, "chat_template": {"chat_template": _TEMPLATE}}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2), encoding="utf-8")


def _train_tokenizer(texts: Iterable[str]) -> Any:
    backend = transformers.Qwen2Tokenizer().backend_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY - len(_MEDIA_TOKENS) - 3,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([_STOCK_TEXT, *texts], trainer)
    learnt = json.loads(backend.to_str())["model"]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=learnt["vocab"],
        merges=[tuple(pair) for pair in learnt["merges"]],
        unk_token=None,
        eos_token="<|im_end|>",
        extra_special_tokens=_MEDIA_TOKENS,
    )
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    return tokenizer


def _thinker(tokenizer: Any) -> dict[str, Any]:
    """Heads are 32 wide and even in number, as vLLM's CPU kernels and tensor parallelism need."""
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
