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
from omni_rl.models.families.tiny_configs import qwen3_omni_config, qwen25_omni_config

REVISION = 2  # part of the cache folder's name; raise it whenever the built model changes
_VOCABULARY = 512  # at most

_FAMILIES = {
    "qwen2_5_omni": ("Qwen2_5Omni", qwen25_omni_config, 14),
    "qwen3_omni_moe": ("Qwen3OmniMoe", qwen3_omni_config, 16),
}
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
    class_stem, make_config, patch_size = _FAMILIES[model_type]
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
