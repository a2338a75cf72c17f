"""Real Qwen configs, tokenizers and templates, with layers small enough for a test."""

import json
import shutil

import torch
import transformers

from omni_rl.testing.cases import randomise

SOURCES = {"qwen2_5_omni": "qwen2.5-omni-7b", "qwen3_omni_moe": "qwen3-omni-30b"}


def shrink(test_data, family, folder, head=16):
    """`head` is the width of a Qwen2.5 head. vLLM's CPU kernels need 32."""
    source = test_data / "qwen-metadata" / SOURCES[family]
    settings = json.loads((source / "config.json").read_text())
    settings["enable_audio_output"] = False
    thinker = settings["thinker_config"]
    text, vision = thinker["text_config"], thinker["vision_config"]
    text |= {"hidden_size": 2 * head, "intermediate_size": 48, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    text.pop("layer_types", None)
    thinker["audio_config"] |= {"d_model": 40, "encoder_attention_heads": 2, "output_dim": 2 * head}
    thinker["audio_config"] |= {"encoder_layers": 1, "num_hidden_layers": 1, "encoder_ffn_dim": 48}
    vision |= {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision["out_hidden_size"] = 2 * head
    if family == "qwen2_5_omni":
        vision["fullatt_block_indexes"] = [1]
        for rope in filter(None, (text.get("rope_scaling"), text.get("rope_parameters"))):
            rope["mrope_section"] = [n * head // 16 for n in (2, 3, 3)]  # half of the head
    else:
        text |= {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
        thinker["audio_config"]["downsample_hidden_size"] = 8
        vision["deepstack_visual_indexes"] = [0, 1]

    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    (folder / "config.json").write_text(json.dumps(settings))
    config = transformers.AutoConfig.from_pretrained(folder)
    whole = getattr(
        transformers, type(config).__name__.replace("Config", "ForConditionalGeneration")
    )
    torch.manual_seed(0)
    whole(config).save_pretrained(weights := folder / "weights", max_shard_size="25MB")
    for path in weights.glob("*.safetensors*"):
        path.rename(folder / path.name)
    shutil.rmtree(weights)
    randomise(folder)
    return folder
