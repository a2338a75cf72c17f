"""Text-only causal language models."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from omni_rl.core.errors import UserError
from omni_rl.models.base import Model
from omni_rl.models.options import ModelOptions

# Config keys that change the logits or weights in ways that the packed forward pass ignores.
_UNSUPPORTED = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "logit_scale",
    "logits_scaling",
    "quantization_config",
)


class CausalLM(Model):
    """A decoder whose layers mix tokens by softmax attention alone: Llama, Qwen and the like."""

    def __init__(self, options: ModelOptions, folder: Path) -> None:
        super().__init__(options, folder)
        config = self.config
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or self.text_config is not config:
            raise UserError(
                f"model.path={options.path} is a {config.model_type} model. omni_rl trains "
                "Qwen2.5-Omni, Qwen3-Omni MoE, Qwen2-Audio, Qwen3-ASR, Audio Flamingo 3, GLM-ASR, "
                "Voxtral, Whisper and text-only causal language models. "
                "A plugin can add a family (docs/models.md)."
            )
        require_plain_decoder(options, config)

    @property
    def network_class(self) -> Any:
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]


def require_plain_decoder(options: ModelOptions, config: Any) -> None:
    """Raise `UserError` if `config` has a feature that packed rows cannot honour."""
    features = [name for name in _UNSUPPORTED if getattr(config, name, None)]
    features += set(getattr(config, "layer_types", None) or ()) - {
        "full_attention",
        "sliding_attention",
    }
    if features:
        raise UserError(f"model.path={options.path} uses {features[0]}, which is not supported.")
