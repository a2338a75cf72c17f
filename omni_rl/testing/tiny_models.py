"""Untrained audio language models and Whisper, saved by their stock classes and processors."""

from __future__ import annotations

import base64
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import AddedToken, pre_tokenizers

from omni_rl.models.base import quiet_transformers

# By `model_type`: the stem of its classes' names, and its audio token before any markers.
_FAMILIES = {
    "qwen2_audio": ("Qwen2Audio", ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]),
    "qwen3_asr": ("Qwen3ASR", ["<|audio_pad|>", "<|audio_start|>", "<|audio_end|>"]),
    "audioflamingo3": ("AudioFlamingo3", ["<sound>"]),
    "glmasr": ("GlmAsr", ["<|pad|>", "<|begin_of_audio|>", "<|end_of_audio|>"]),
    "voxtral": ("Voxtral", ["[AUDIO]", "[BEGIN_AUDIO]"]),
    "musicflamingo": ("MusicFlamingo", ["<sound>", "<|sound_bos|>", "<|sound_eos|>"]),
}

# These have the traits of the published templates. Qwen2-Audio's processor brings its own.
# A message has one placeholder, in front, wherever its clips are.
_FLAMINGO = """\
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.content is string %}{{ m.content }}{% else %}<sound>\
{{ m.content | selectattr('text') | join(attribute='text') }}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
_TEMPLATES = {
    "audioflamingo3": _FLAMINGO,
    "musicflamingo": _FLAMINGO,
    # No token ends a turn but the next one's role.
    "glmasr": """\
{% for m in messages %}<|{{ m.role }}|>
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}\
{{ part.text or '<|begin_of_audio|><|pad|><|end_of_audio|><|user|>\\n' }}{% endfor %}{% endif %}\
{% endfor %}{% if add_generation_prompt %}<|assistant|>
{% endif %}""",
    # The user's text is left out.
    "qwen3_asr": """\
{% macro words(m) %}{{ m.content if m.content is string else m.content[0].text }}{% endmacro %}\
<|im_start|>system
{% for m in messages if m.role == 'system' %}{{ words(m) }}{% endfor %}<|im_end|>
<|im_start|>user
<|audio_start|><|audio_pad|><|audio_end|><|im_end|>
{% for m in messages if m.role == 'assistant' %}<|im_start|>assistant
{{ words(m) }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}""",
}
_BYTES = {token: id for id, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
_ROLES = ["<|im_start|>", "<|system|>", "<|user|>", "<|assistant|>"]
_WIDTH, _TOWER_WIDTH = 64, 32  # vLLM's CPU attention needs heads of at least 32
_WHISPER_LANGUAGES = ("en", "de", "zh", "no")
_WHISPER_TASKS = ("translate", "transcribe")


def build_audio_lm(model_type: str, folder: Path) -> None:
    """Windows have their real length of 30 s. Voxtral's processor needs mistral-common."""
    stem, tokens = _FAMILIES[model_type]
    folder.mkdir(parents=True, exist_ok=True)
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        if model_type == "qwen3_asr":
            extractor = transformers.Qwen3ASRFeatureExtractor()
        else:
            extractor = transformers.WhisperFeatureExtractor(feature_size=128)
        if model_type == "voxtral":
            tokenizer, template = _tekken(folder), {}
        else:
            tokenizer = _tokenizer(model_type, tokens)
            template = {"chat_template": _TEMPLATES.get(model_type)}
        processor = getattr(transformers, f"{stem}Processor")(extractor, tokenizer, **template)
        processor.save_pretrained(folder)
        config = getattr(transformers, f"{stem}Config")(**_sizes(model_type, len(tokenizer)))
        names = ("audio_token_id", "audio_bos_token_id", "audio_eos_token_id")
        for name, id in zip(names, tokenizer.convert_tokens_to_ids(tokens), strict=False):
            if hasattr(config, name):
                setattr(config, name, id)
        torch.manual_seed(0)
        module = getattr(transformers, f"{stem}ForConditionalGeneration")(config)
        module.generation_config = transformers.GenerationConfig(
            eos_token_id=tokenizer.eos_token_id
        )
        module.save_pretrained(folder)


def _sizes(model_type: str, vocabulary: int) -> dict[str, Any]:
    text = {
        "vocab_size": vocabulary,
        "hidden_size": _WIDTH,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "eos_token_id": None,
    }
    tower: dict[str, Any] = {
        "model_type": f"{model_type}_encoder",
        "hidden_size": _TOWER_WIDTH,
        "intermediate_size": 4 * _TOWER_WIDTH,  # two of the projectors take four frames of this
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "dropout": 0.1,  # a fine-tuned model may set it, and it must stay off
    }
    sizes: dict[str, Any] = {"text_config": text, "audio_config": tower}
    if model_type == "qwen3_asr":
        tower |= {"downsample_hidden_size": 4, "output_dim": _WIDTH}
        text["tie_word_embeddings"] = True
        sizes |= {"pad_token_id": 0, "eos_token_id": 0}
    if model_type.startswith("qwen"):
        names = {"hidden_size": "d_model", "intermediate_size": "encoder_ffn_dim"}
        names |= {"num_hidden_layers": "encoder_layers"}
        names |= {"num_attention_heads": "encoder_attention_heads"}
        sizes["audio_config"] = {names.get(name, name): value for name, value in tower.items()}
    return sizes


def _tokenizer(model_type: str, tokens: list[str]) -> Any:
    """One token for each byte. As in some published ones, the audio's are not marked special."""
    names = ("audio_token", "audio_bos_token", "audio_eos_token")
    named = dict(zip(names, tokens, strict=True)) if model_type == "qwen3_asr" else None
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=_BYTES,
        merges=[],
        unk_token=None,
        eos_token="<|im_end|>",
        extra_special_tokens=named,
    )
    tokenizer.add_tokens(_ROLES, special_tokens=True)
    plain = ["<asr_text>"] if named else tokens
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in plain])
    return tokenizer


def _tekken(folder: Path) -> Any:
    """Mistral's format, with one token for each byte."""
    from mistral_common.tokens.tokenizers.base import SpecialTokens

    special = ["<unk>", "<s>", "</s>"]
    audio = ["[AUDIO]", "[BEGIN_AUDIO]"]
    special += [token.value for token in SpecialTokens if token.value not in special + audio]
    special[24:24] = audio  # the processor takes 24 for the audio token
    spec = {
        "config": {
            "pattern": r" ?\S+|\s+",
            "num_vocab_tokens": 256,
            "default_vocab_size": 256 + len(special),
            "default_num_special_tokens": len(special),
            "version": "v7",
        },
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None}
            for n in range(256)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True}
            for rank, token in enumerate(special)
        ],
        "audio": {
            "sampling_rate": 16000,
            "frame_rate": 12.5,
            "chunk_length_s": 30.0,
            "audio_encoding_config": {"num_mel_bins": 128, "hop_length": 160, "window_size": 400},
        },
    }
    (folder / "tekken.json").write_text(json.dumps(spec), encoding="utf-8")
    return transformers.MistralCommonBackend(folder / "tekken.json")


def build_whisper(folder: Path, multilingual: bool = True, **sizes: Any) -> None:
    """`sizes` override the config's. As in a distilled model, the decoder is the shallower half."""
    tokenizer = _whisper_tokenizer()

    def id_of(name: str) -> int:
        return int(tokenizer.convert_tokens_to_ids(f"<|{name}|>"))

    ids = {f"{role}_token_id": id_of("endoftext") for role in ("bos", "eos", "pad")}
    ids["decoder_start_token_id"] = id_of("startoftranscript")
    settings = {
        "vocab_size": len(tokenizer),
        "num_mel_bins": 80,
        "d_model": 32,
        "encoder_layers": 3,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 48,
        "decoder_layers": 2,
        "decoder_attention_heads": 4,
        "decoder_ffn_dim": 48,
        "max_source_positions": 100,  # a window of 2 s
        "max_target_positions": 64,
        # Fine-tuned models often set these, and they must stay off.
        "dropout": 0.1,
        "activation_dropout": 0.1,
        "attention_dropout": 0.1,
        "begin_suppress_tokens": None,
    }
    config = transformers.WhisperConfig(**{**settings, **ids, **sizes})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = transformers.WhisperForConditionalGeneration(config)
    choices = {
        "lang_to_id": {f"<|{code}|>": id_of(code) for code in _WHISPER_LANGUAGES},
        "task_to_id": {task: id_of(task) for task in _WHISPER_TASKS},
        "forced_decoder_ids": [[1, None], [2, id_of("transcribe")]],
    }
    module.generation_config = transformers.GenerationConfig(
        **ids,
        **(choices if multilingual else {}),
        is_multilingual=multilingual,
        no_timestamps_token_id=id_of("notimestamps"),
        suppress_tokens=tokenizer.convert_tokens_to_ids(list('"#()')),
        return_timestamps=False,
        max_length=config.max_target_positions,
    )
    extractor = transformers.WhisperFeatureExtractor(
        feature_size=config.num_mel_bins, chunk_length=config.max_source_positions // 50
    )
    with quiet_transformers():
        module.save_pretrained(folder)
        transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)


def _whisper_tokenizer() -> Any:
    """One token for each byte, then the control tokens in the order of the real ones."""
    tokenizer = transformers.WhisperTokenizer(vocab=_BYTES | {"<|endoftext|>": 256}, merges=[])
    names = ["startoftranscript", *_WHISPER_LANGUAGES, *_WHISPER_TASKS]
    names += ["startofprev", "nospeech", "notimestamps"]
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{name}|>" for name in names]})
    tokenizer.add_tokens([AddedToken(f"<|{0.02 * n:.2f}|>", special=False) for n in range(8)])
    return tokenizer
