"""The network of a family whose decoder hears its clip through cross-attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from omni_rl.models.forward.attention import AttentionLayout
from omni_rl.models.forward.network import Network, encode_once
from omni_rl.models.forward.packing import PackedRow


class EncoderDecoderNetwork(Network):
    """Each prompt has one clip, and every clip's encoding has the same length."""

    def decoder_inputs(self, row: PackedRow) -> dict[str, Any]:
        embeddings = self.module.get_input_embeddings()(row.ids)
        if row.spans:
            clips = encode_once(self.encode_media, self.module, row.spans)
            states = torch.stack([clip.values for clip in clips])
        else:
            # A decoding step, whose layout has the keys and values. None would skip the attention.
            states = embeddings.new_empty(0, 0, embeddings.shape[1])
        return {"inputs_embeds": embeddings[None], "encoder_hidden_states": states}


def cross_attention(
    module: Any,
    hidden_states: Tensor,
    key_value_states: Tensor,
    layout: AttentionLayout,
    **others: Any,
) -> tuple[Tensor, None]:
    """A `forward` for transformers' cross-attention, which would need a clip for each sequence.

    `hidden_states` is [1, T, width], and `key_value_states` is [prompts, frames, width].
    """

    def project() -> tuple[Tensor, Tensor]:
        keys, values = (
            layer(key_value_states).unflatten(2, (module.num_heads, -1)).transpose(1, 2)
            for layer in (module.k_proj, module.v_proj)
        )
        return keys, values

    query = module.q_proj(hidden_states.squeeze(0)).unflatten(1, (module.num_heads, -1))
    output = layout.cross_attend(module.layer_idx, query, project, module.scaling)
    return module.out_proj(output.flatten(1))[None], None
