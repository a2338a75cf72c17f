"""A Qwen2.5-Omni folder with trained weights: Whisper's encoder hears, and SmolLM2 speaks.

Both have the architecture of their part of the thinker. The projector between them is random, so
the model is deaf until it is trained. The vision tower and the speech modules are the tiny model's.
"""

import json

import torch
import transformers

from omni_rl.models.base import quiet_transformers
from omni_rl.models.families.tiny import qwen25_omni_config

WHISPER = "openai/whisper-tiny"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_MARKERS = {
    "audio_token": "<|AUDIO|>",
    "audio_bos_token": "<|audio_bos|>",
    "audio_eos_token": "<|audio_eos|>",
    "image_token": "<|IMAGE|>",
    "video_token": "<|VIDEO|>",
    "vision_bos_token": "<|vision_bos|>",
    "vision_eos_token": "<|vision_eos|>",
}
# SmolLM2's turns, without its default system prompt, which would double the cost of a row.
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{{ '<|audio_bos|><|AUDIO|><|audio_eos|>' if part.type == 'audio' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
    "rms_norm_eps",
)
_AUDIO_SIZES = (
    "num_mel_bins",
    "d_model",
    "encoder_layers",
    "encoder_attention_heads",
    "encoder_ffn_dim",
)


def donors():
    """Whisper's encoder and the language model, in fp32."""
    with quiet_transformers():
        whisper = transformers.WhisperModel.from_pretrained(WHISPER, dtype=torch.float32)
        lm = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    return whisper.encoder, lm


def assemble(folder):
    """Write the model to `folder`. Like Qwen's, its files are bf16 and its head is not tied."""
    encoder, lm = donors()
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        LANGUAGE_MODEL, extra_special_tokens=_MARKERS, chat_template=_TEMPLATE
    )
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = _config(tokenizer, encoder.config, lm.config)
        whole = transformers.Qwen2_5OmniForConditionalGeneration(config)
        _take_encoder(whole.thinker.audio_tower, encoder)
        _take_language_model(whole.thinker, lm)
        whole.to(torch.bfloat16).save_pretrained(folder, max_shard_size="200MB")
    tokenizer.save_pretrained(folder)
    torch.save({}, folder / "spk_dict.pt")  # the full class loads its voices from this
    preprocessor = {
        "processor_class": "Qwen2_5OmniProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "max_pixels": 224 * 224,
        "min_pixels": 56 * 56,
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": encoder.config.num_mel_bins,
        "chunk_length": 30,
        "return_attention_mask": True,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return folder


def _config(tokenizer, audio, text):
    settings = qwen25_omni_config(tokenizer)
    thinker, width = settings["thinker_config"], text.hidden_size
    thinker["text_config"] |= {name: getattr(text, name) for name in _TEXT_SIZES}
    # A head has 32 rotary frequencies. With text and sound alone, any split of them is plain RoPE.
    thinker["text_config"]["rope_parameters"] = text.rope_parameters | {
        "mrope_section": [8, 12, 12]
    }
    thinker["audio_config"] |= {name: getattr(audio, name) for name in _AUDIO_SIZES}
    # One attention window spans Whisper's 30 s. Qwen's own span 2 s.
    thinker["audio_config"] |= {"n_window": audio.max_source_positions, "output_dim": width}
    thinker["vision_config"]["out_hidden_size"] = width
    settings["talker_config"]["embedding_size"] = width
    return transformers.Qwen2_5OmniConfig(**settings)


def _take_encoder(tower, encoder):
    for name in ("conv1", "conv2", "layers"):
        getattr(tower, name).load_state_dict(getattr(encoder, name).state_dict())
    tower.ln_post.load_state_dict(encoder.layer_norm.state_dict())


@torch.no_grad()
def _take_language_model(thinker, lm):
    tensors = lm.state_dict()
    for name, parameter in thinker.named_parameters():
        if name in ("model.embed_tokens.weight", "lm_head.weight"):
            # The markers and the padding get the mean row, whose logit is never the largest.
            rows = tensors.pop(name)
            parameter[: len(rows)], parameter[len(rows) :] = rows, rows.mean(0)
        elif name in tensors:
            parameter.copy_(tensors.pop(name))
        elif name.startswith("model."):
            assert name.endswith("_proj.bias"), name  # Qwen's attention has these, and Llama's not
            parameter.zero_()
    assert not tensors, list(tensors)
