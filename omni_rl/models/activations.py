"""Keeping the sampler's forward pass, so that the learner need not compute it again.

A sampler that reads the learner's weights has already put every token of a rollout through every
linear layer. The learner looks those outputs up, and runs the rest of its pass as usual.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from omni_rl.core.types import Prompt
from omni_rl.models.cpu_products import linear_with_known_outputs

NO_SLOT = -1
Slots = NDArray[np.int64]  # for each token, its row in the cache

# The layers that take one row for each token, which experts and cross-attention's keys do not.
_CACHED = re.compile(
    r"\.(self_attn\.(q|k|v|o|out)_proj|mlp\.(gate|up|down)_proj|fc1|fc2)(\.base_layer)?$"
)


@dataclass(frozen=True)
class Recording:
    """A sampler's pass."""

    slots: range  # where its tokens are stored


@dataclass(frozen=True)
class Replay:
    """A learner's pass."""

    slots: Tensor  # [T]; `NO_SLOT` for a token that must be computed
    is_whole: bool  # whether every token has a slot


class ActivationCache:
    """The outputs of a decoder's linear layers. `clear` it when the weights change."""

    def __init__(self, decoder: Any, budget: int) -> None:
        """`budget` is in bytes. Tokens that come after it is spent are not kept."""
        self._outputs: dict[nn.Module, Tensor] = {}  # [slots, features]
        layers = getattr(decoder, "layers", ())
        # The last attention is computed afresh, so that `logprob_gap` still shows a learner that
        # has other audio or positions than the sampler.
        fresh = f"layers.{len(layers) - 1}.self_attn."
        for name, layer in decoder.named_modules():
            if type(layer) is nn.Linear and _CACHED.search(name) and not name.startswith(fresh):
                self._outputs[layer] = layer.weight.new_empty(0, layer.out_features)
                layer.forward = partial(self._forward, layer, layer.forward)  # type: ignore[method-assign]
        for layer in layers:
            # The hook runs again when activation checkpointing recomputes the layer.
            layer.register_forward_pre_hook(self._enter, with_kwargs=True)
            if hasattr(getattr(layer, "mlp", None), "down_proj"):
                layer.mlp.forward = partial(self._run_mlp, layer.mlp, layer.mlp.forward)
        token_bytes = sum(each.shape[1] * each.itemsize for each in self._outputs.values())
        self._most = budget // token_bytes if token_bytes else 0
        self._allocated = self._reserved = self._used = 0  # slots
        self._slots: dict[tuple[Prompt, tuple[int, ...] | None], Slots] = {}
        self._pass: Recording | Replay | None = None
        self._read: Tensor | None = None  # the pass's `PackedRow.read`

    def reserve(self, tokens: int) -> None:
        """Make room for up to `tokens` more. Room that is never written costs a CPU no memory."""
        self._reserved = min(self._used + tokens, self._most)
        if self._reserved > self._allocated:
            self._allocated = self._reserved
            for layer, kept in self._outputs.items():
                self._outputs[layer] = kept.new_empty(self._allocated, kept.shape[1])
                self._outputs[layer][: self._used] = kept[: self._used]

    def record(self, tokens: int) -> Recording | None:
        """The slots for a pass of `tokens`, or None if they do not fit."""
        if self._used + tokens > self._reserved:
            return None
        self._used += tokens
        return Recording(range(self._used - tokens, self._used))

    def add(self, slots: Slots, prompt: Prompt, reply: tuple[int, ...] | None = None) -> None:
        """Note where `prompt` is, or `reply` without its last token, which is never an input."""
        self._slots[prompt, reply] = slots

    def find(self, prompt: Prompt, reply: tuple[int, ...] | None = None) -> Slots | None:
        return self._slots.get((prompt, reply))

    def clear(self) -> None:
        self._slots.clear()
        self._used = 0

    def _enter(self, layer: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
        self._pass, self._read = keywords.get("activations"), keywords.get("read")

    def _run_mlp(self, mlp: Any, compute: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        """Look up the MLP's output alone. Its wide inner tensors wait for the backward pass."""
        if not (isinstance(current := self._pass, Replay) and current.is_whole):
            return compute(states)

        def run(states: Tensor) -> Tensor:
            # The cache lacks what an adapter adds to `down_proj`.
            if torch.is_grad_enabled() or mlp.down_proj not in self._outputs:
                return compute(states)
            slots = current.slots[self._rows(current, states)]
            return self._outputs[mlp.down_proj].index_select(0, slots).view_as(states)

        # A reentrant checkpoint calls `run` without gradients now, and with them in backward.
        return checkpoint(run, states, use_reentrant=True) if states.requires_grad else run(states)

    def _rows(self, current: Recording | Replay, inputs: Tensor) -> slice | Tensor:
        """The pass's tokens that `inputs` holds. The last MLP is given only those that are read."""
        if self._read is None or inputs.shape[-2] == len(current.slots):
            return slice(None)
        return self._read

    def _forward(
        self, layer: nn.Linear, compute: Callable[[Tensor], Tensor], inputs: Tensor
    ) -> Tensor:
        """`inputs` is [tokens, features], perhaps with a batch of 1 in front."""
        if (current := self._pass) is None:
            return compute(inputs)
        kept, rows = self._outputs[layer], self._rows(current, inputs)
        if isinstance(current, Recording):
            outputs = compute(inputs)
            # The last MLP's unread rows stay unwritten. They predict nothing in the learner either.
            kept[current.slots.start : current.slots.stop][rows] = outputs
            return outputs
        slots = current.slots[rows]
        if current.is_whole:
            outputs = kept.index_select(0, slots)
        else:
            outputs, missing = kept.index_select(0, slots.clamp(min=0)), slots == NO_SLOT
            with torch.no_grad():
                outputs[missing] = compute(inputs.flatten(0, -2)[missing])
        known = linear_with_known_outputs(layer, inputs.flatten(0, -2), outputs)
        return known if inputs.ndim == 2 else known[None]
