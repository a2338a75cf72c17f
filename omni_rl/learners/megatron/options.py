"""The options of the Megatron learner. Importing this imports neither torch nor Megatron."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import PositiveInt, model_validator

from omni_rl.backend import LearnerOptions, LearnerSetup, ReplayingLearnerOptions
from omni_rl.core.errors import UserError, require_extra
from omni_rl.core.protocols import Learner
from omni_rl.learners.memory import activation_bytes, attention_values, largest_pass, state_bytes
from omni_rl.models.options import ModelSize

if TYPE_CHECKING:
    from torch import Tensor

    from omni_rl.models.base import Model
    from omni_rl.models.dimensions import DecoderShape

# Every rank would print these.
_HARMLESS_WARNINGS = (
    r"`torch\.distributed\.\w+_tensor` is deprecated",  # Megatron calls two old names
    r"`sequence_parallel` is set to `True`, but",  # harmless for experts
    r".* CUDA_DEVICE_MAX_CONNECTIONS",  # printed too late to act on
)


class MegatronLearnerOptions(ReplayingLearnerOptions):
    """Trains on megatron-core, with tensor, pipeline, expert and sequence parallelism."""

    tensor_parallel: PositiveInt = 1
    """Ranks across which each layer's heads and matrices are split."""
    pipeline_parallel: PositiveInt = 1
    """Pipeline stages across which the layers are split."""
    expert_parallel: PositiveInt = 1
    """Ranks across which a layer's experts are distributed."""
    expert_tensor_parallel: PositiveInt = 1
    """Ranks across which each expert's matrices are split."""
    sequence_parallel: bool | None = None
    """Split the tokens over the tensor-parallel ranks between layers. null turns it on where it
    is needed: for a mixture of experts with tensor parallelism."""
    distributed_optimizer: bool = True
    """Shard the fp32 weights and Adam's state over the data-parallel ranks."""
    router_dtype: Literal["fp32", "fp64"] = "fp32"
    """The precision in which experts are chosen and weighted."""
    transformer_engine: bool | None = False
    """Use Transformer Engine's layers, which are untested. null uses them on a GPU if it is
    installed."""

    training_layout = frozenset(
        {"tensor_parallel", "pipeline_parallel", "expert_parallel", "expert_tensor_parallel"}
    )
    # Checkpoints hold unsharded tensors, so any layout can resume them.
    free_on_resume = LearnerOptions.free_on_resume.union(
        training_layout, {"sequence_parallel", "distributed_optimizer", "transformer_engine"}
    )

    @model_validator(mode="after")
    def _trains_the_weights(self) -> Self:
        if self.lora.rank:
            raise ValueError(
                f"learner=megatron does not train adapters (learner.lora.rank={self.lora.rank}). "
                "Use learner=torch, which shards over the same GPUs, or learner.lora.rank=0."
            )
        return self

    @property
    def tensor_shards(self) -> int:
        return self.tensor_parallel

    def check_layout(self, model: Model, ranks: int) -> None:
        from omni_rl.models.dimensions import decoder_shape, unusual_feature

        model.require_backend("learner", "megatron")
        if feature := unusual_feature(model):
            raise UserError(
                f"learner=megatron does not support {feature}, which {model.options.path} has. "
                "Use learner=torch."
            )
        shape = decoder_shape(model)
        if faults := [*self._model_mismatches(shape), *self._rank_mismatches(ranks)]:
            raise UserError("\n".join(faults))
        super().check_layout(model, ranks)

    def splits_sequences(self, shape: DecoderShape) -> bool:
        wanted = shape.experts if self.sequence_parallel is None else self.sequence_parallel
        return bool(wanted) and self.tensor_parallel > 1

    def memory(self, size: ModelSize, ranks: int, reference: bool) -> dict[str, float]:
        """Bytes on a rank of the first pipeline stage, which also holds the unsharded towers."""
        stages, tensor = self.pipeline_parallel, self.tensor_parallel
        expert_split = self.expert_parallel * self.expert_tensor_parallel * stages
        dense = size.towers + (size.total - size.towers - size.experts) / (tensor * stages)
        experts = size.experts / expert_split
        optimized = trained = dense - size.frozen + experts
        if self.distributed_optimizer:
            optimized = ((dense - size.frozen) * tensor * stages + size.experts) / ranks
        # Pipelining saves no activations: the first stage has one micro-batch in flight per stage.
        # A layer saves both norms' inputs and outputs whole, and five widths of the unfused MLP.
        split = attention_values(size) + 5 * size.widths.mlp + 2 * size.widths.routes * size.width
        stacked = experts * stages / size.layers  # the multiplied copy of a layer's experts
        tokens, heard = largest_pass(self, size.workload, max(ranks // (tensor * stages), 1))
        layer = tokens * (4 * size.width + split / tensor) + stacked
        head = size.widths.vocabulary * size.width / tensor
        activations = activation_bytes(self, size, tokens, heard, layer, head)
        return state_bytes(size, dense + experts, trained, optimized, reference) | activations

    def require_installed(self) -> None:
        require_extra("megatron", "megatron")

    def build(self, setup: LearnerSetup) -> Learner:
        self.require_installed()
        for message in _HARMLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # one for each optional package that is absent
            from omni_rl.learners.megatron.learner import MegatronLearner

        return MegatronLearner(self, setup)

    def read_checkpoint(self, folder: Path, model: Model) -> Mapping[str, Tensor]:
        from omni_rl.learners.checkpoints import WEIGHTS, read_rank_files

        return read_rank_files(folder / WEIGHTS)

    def _model_mismatches(self, shape: DecoderShape) -> Iterator[str]:
        divided = {
            "tensor_parallel": {
                "attention heads": shape.heads,
                "key-value heads": shape.kv_heads,
                "vocabulary entries": shape.vocabulary,
            },
            "pipeline_parallel": {"layers": shape.layers},
        }
        if shape.experts:
            divided["expert_parallel"] = {"experts": shape.experts}
            divided["expert_tensor_parallel"] = {"units in each expert": shape.mlp_width}
        else:
            divided["tensor_parallel"]["MLP units"] = shape.mlp_width
            for key in ("expert_parallel", "expert_tensor_parallel"):
                if (n := getattr(self, key)) > 1:
                    yield f"learner.{key}={n}, but this model has no experts. Use learner.{key}=1."
        for key, counts in divided.items():
            size = getattr(self, key)
            if uneven := [f"{count} {what}" for what, count in counts.items() if count % size]:
                fitting = [n for n in range(1, 129) if not any(c % n for c in counts.values())]
                yield (
                    f"learner.{key}={size} does not divide the model's {' or '.join(uneven)}. "
                    f"Choose from: {', '.join(map(str, fitting))}."
                )
        if 0 < shape.layers // self.pipeline_parallel < shape.deepstack_layers:
            yield (
                f"learner.pipeline_parallel={self.pipeline_parallel} leaves the first stage fewer "
                f"than the {shape.deepstack_layers} layers that take visual features. Use fewer "
                "stages."
            )
        if shape.experts and self.tensor_parallel > 1 and self.sequence_parallel is False:
            yield (
                "Experts with learner.tensor_parallel above 1 need sequence parallelism. "
                "Use learner.sequence_parallel=null."
            )

    def _rank_mismatches(self, ranks: int) -> Iterator[str]:
        # Attention and experts partition the same ranks independently, so both must divide them.
        for keys in (("tensor_parallel",), ("expert_parallel", "expert_tensor_parallel")):
            sizes = {key: getattr(self, key) for key in (*keys, "pipeline_parallel")}
            if ranks % (needed := math.prod(sizes.values())):
                given = " with ".join(f"learner.{key}={n}" for key, n in sizes.items() if n > 1)
                yield (
                    f"{given} needs a multiple of {needed} ranks, and the learner has {ranks}. "
                    "Change the layout, or cluster.nodes and cluster.workers_per_node under "
                    "cluster=ray."
                )
                return
