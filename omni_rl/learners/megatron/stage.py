"""This rank's part of the network: its pipeline stage's layers, and its shard of each."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.transformer.spec_utils import build_module
from torch import Tensor, nn

from omni_rl.learners.megatron.experts import adapt_experts, follow, own_routing
from omni_rl.learners.megatron.layers import (
    Norm,
    RowContext,
    layer_spec,
    transformer_config,
    uses_transformer_engine,
)
from omni_rl.learners.megatron.options import MegatronLearnerOptions
from omni_rl.learners.megatron.weight_map import ShardSpec, WeightMap
from omni_rl.models.base import Model
from omni_rl.models.dimensions import decoder_shape
from omni_rl.models.forward.head import TargetLogprobs, score_targets
from omni_rl.models.forward.network import encode_spans, replace_values, skeleton, towers
from omni_rl.models.forward.packing import PackedBatch, PackedRow, Targets
from omni_rl.models.forward.routing import Routing


class Stage(nn.Module):
    """The first stage also holds the embedding and the towers, and the last holds the LM head.

    Parameters start uninitialised. `links` maps each to its tensors in the model's files.
    """

    model_type = ModelType.encoder_or_decoder

    def __init__(self, options: MegatronLearnerOptions, model: Model) -> None:
        super().__init__()
        self._model, self._recomputes = model, options.activation_checkpointing
        self._shape = shape = decoder_shape(model)
        self.config = config = transformer_config(options, model, shape)
        self.pre_process = parallel_state.is_pipeline_first_stage()
        self.post_process = parallel_state.is_pipeline_last_stage()
        self.share_embeddings_and_output_weights = shape.tied_head
        self._received: Tensor | None = None

        network = skeleton(model, model.dtype)
        if self._recomputes:
            network.checkpoint_activations()
        # Only `network`'s towers and rotary embedding are used, so only they are submodules.
        self._encode = partial(encode_spans, model.encode_media, network.module)
        self.rotary: Any = model.decoder(network.module).rotary_emb
        self.towers = nn.ModuleDict(towers(network) if self.pre_process else {})
        for parameter in self.towers.parameters():
            replace_values(parameter, parameter.new_empty(parameter.shape, dtype=model.dtype))

        table = partial(
            tensor_parallel.VocabParallelEmbedding,
            shape.vocabulary,
            shape.width,
            init_method=config.init_method,
            config=config,
        )
        if self.pre_process:
            self.embedding = table()
        spec = layer_spec(config, uses_transformer_engine(options, model.device))
        count = shape.layers // options.pipeline_parallel
        layers = [build_module(spec, config=config, layer_number=n + 1) for n in range(count)]
        self.layers = nn.ModuleDict({str(layer.layer_number - 1): layer for layer in layers})
        for layer in layers if shape.experts else ():
            adapt_experts(layer.mlp)
        if self.post_process:
            self.norm = Norm(config, shape.width, shape.norm_eps)
            self.head = self.embedding if shape.tied_head and self.pre_process else table()

        held_experts = shape.experts // options.expert_parallel
        weight_map = WeightMap(
            shape,
            model.name_prefix,
            options.expert_tensor_parallel if shape.experts else options.tensor_parallel,
            parallel_state.get_expert_model_parallel_rank() * held_experts,
        )
        self.links: dict[Tensor, ShardSpec] = {
            parameter: weight_map.link(name) for name, parameter in self.named_parameters()
        }
        self._mark_parameters()

    def _mark_parameters(self) -> None:
        """Set the attributes by which Megatron decides how to reduce and count each gradient."""
        in_towers = set(self.towers.parameters())
        tied_across_stages = self._shape.tied_head and self.pre_process != self.post_process
        for parameter, link in self.links.items():
            is_table = link.sources[0].endswith(".embed_tokens.weight")
            marks = {
                "tensor_model_parallel": link.dim is not None,
                # Under sequence parallelism, a norm or a router sees only its rank's tokens.
                "sequence_parallel": link.dim is None and parameter not in in_towers,
                # Even with expert_parallel=1, experts reduce over their own data-parallel group.
                "allreduce": not link.expert,
                # GPU kernels are not deterministic, and the copies of a tower must stay equal.
                "average_gradients_across_tp_domain": parameter in in_towers,
                "shared_embedding": is_table and tied_across_stages,
                "shared": is_table and not self.pre_process,
            }
            vars(parameter).update(marks)
            if link.sources[0].endswith(".mlp.gate.weight"):
                parameter.requires_grad_("router" not in self._model.options.freeze)

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        """Called by Megatron's pipeline schedule with the previous stage's output."""
        (self._received,) = received

    def shared_embedding_or_output_weight(self) -> Tensor:
        return (self.embedding if self.pre_process else self.head).weight

    def forward(self, batch: PackedBatch, entropy: bool = False) -> Tensor | TargetLogprobs:
        """The last stage's scores, or the states [T, 1, width] for the next stage."""
        states, deepstack = self._embed(batch.row) if self.pre_process else (self._received, [])
        self._received = None
        assert states is not None
        # The family's own tables, so M-RoPE's sections, Qwen3's interleaving and any scaling hold.
        cosines, sines = self.rotary(states, self._model.position_ids(batch.row.positions))
        row = RowContext(layout=batch.layout, cosines=cosines.squeeze(0), sines=sines.squeeze(0))
        routing = own_routing(batch.row.routing, self.config.sequence_parallel)
        for number, layer in enumerate(self.layers.values()):
            run = partial(_run_layer, layer, row, routing)
            recomputes = self._recomputes and states.requires_grad
            states = tensor_parallel.checkpoint(run, False, states) if recomputes else run(states)
            if number < len(deepstack):
                states = states + deepstack[number]
        return self._score(states, batch.targets, entropy) if self.post_process else states

    def _embed(self, row: PackedRow) -> tuple[Tensor, list[Tensor]]:
        """The input embeddings, and the deepstack features to add after the first layers."""
        states, deepstack = self.embedding(row.ids), []
        if row.spans:
            media = self._encode(row.spans)
            places = media.offsets.to(states.device)
            states = states.index_copy(0, places, media.values.to(states.dtype))
            for features in () if media.deepstack is None else media.deepstack.to(states.dtype):
                deepstack.append(states.new_zeros(states.shape).index_copy(0, places, features))
        return self._own_tokens(states), list(map(self._own_tokens, deepstack))

    def _own_tokens(self, states: Tensor) -> Tensor:
        if self.config.sequence_parallel:
            # A copy, or the slice would keep the whole row alive.
            return tensor_parallel.scatter_to_sequence_parallel_region(states[:, None]).clone()
        return states[:, None]

    def _score(self, states: Tensor, targets: Targets, entropy: bool) -> TargetLogprobs:
        states = self.norm(states)
        if self.config.sequence_parallel:
            # All ranks compute the same loss, so backward slices the gradient instead of summing.
            states = tensor_parallel.gather_from_sequence_parallel_region(
                states, tensor_parallel_output_grad=False
            )
        predictors = states.squeeze(1).index_select(0, targets.predictors)
        return score_targets(
            self._logits,
            tensor_parallel.copy_to_tensor_model_parallel_region(predictors),
            targets,
            vocabulary=self._shape.vocabulary,
            banned=self._model.banned_ids,
            entropy=entropy,
        )

    def _logits(self, states: Tensor) -> Tensor:
        """Logits for one chunk of targets, gathered from each rank's slice of the vocabulary."""
        own = F.linear(states, self.head.weight)
        return tensor_parallel.gather_from_tensor_model_parallel_region(own)


def _run_layer(
    layer: nn.Module, row: RowContext, routing: Routing | None, states: Tensor
) -> Tensor:
    follow(layer, routing)
    output, _ = layer(states, attention_mask=None, packed_seq_params=row)
    return output
