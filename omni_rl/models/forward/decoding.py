"""Decoding many sequences against one copy of each prompt's keys and values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from omni_rl.models.forward.attention import AttentionLayout, PackedLayout, Project

_FIRST_CAPACITY = 32  # new tokens; the cache doubles when it is full


@dataclass(frozen=True)
class Prefilled:
    """By layer, the keys and values of each prompt."""

    tokens: dict[int, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)  # [P, kv heads, d]
    # [heads, frames, d], in a model with cross-attention.
    clips: dict[int, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)


class PrefillLayout(PackedLayout):
    """Runs prompts, and appends each one's keys and values to `kept`."""

    def __init__(self, lengths: Sequence[int], device: torch.device, kept: Prefilled) -> None:
        super().__init__([(length, ()) for length in lengths], device)
        self._lengths = list(lengths)
        self._kept = kept

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        pieces = zip(key.split(self._lengths), value.split(self._lengths), strict=True)
        self._kept.tokens.setdefault(layer, []).extend(pieces)
        return super().attend(layer, query, key, value, scale)

    def cross_attend(self, layer: int, query: Tensor, project: Project, scale: float) -> Tensor:
        keys, values = project()
        self._kept.clips.setdefault(layer, []).extend(zip(keys, values, strict=True))
        return super().cross_attend(layer, query, lambda: (keys, values), scale)


class DecodeLayout(AttentionLayout):
    """Decodes one token for each of N live sequences, which continue B prompts.

    All sequences of a prompt attend to its shared KV cache in one matmul. Keys are kept in fp32,
    because Qwen's attention scores are too large to round to bf16 before the softmax.
    """

    def __init__(self, kept: Prefilled, owners: Sequence[int]) -> None:
        """`kept` is the prefill's KV cache, and is consumed. Sequence i has prompt `owners[i]`."""
        first = next(iter(kept.tokens.values()))
        lengths = [len(key) for key, _ in first]
        self._device = first[0][0].device
        self._prompts = len(lengths)
        self._prompt_length = self.longest = max(lengths)
        self._padding = None  # [B, 1, 1, P], true beyond a prompt's end
        if min(lengths) < max(lengths):
            beyond = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
            self._padding = beyond[:, None, None].to(self._device)
        self._shared: dict[int, tuple[Tensor, Tensor]] = {}  # [B, kv heads, P, d]
        self._own: dict[int, tuple[Tensor, Tensor]] = {}  # [N, kv heads, capacity, d]
        for layer in list(kept.tokens):
            keys, values = (
                pad_sequence(list(tensors), batch_first=True).transpose(1, 2).contiguous()
                for tensors in zip(*kept.tokens.pop(layer), strict=True)
            )
            self._shared[layer] = (keys.float(), values)
            shape = (len(owners), keys.shape[1], _FIRST_CAPACITY, keys.shape[3])
            self._own[layer] = (keys.new_zeros(shape, dtype=torch.float32), values.new_zeros(shape))
        self._clips: dict[int, tuple[Tensor, Tensor]] = {}  # [B, heads, frames, d]
        for layer in list(kept.clips):
            keys, values = map(torch.stack, zip(*kept.clips.pop(layer), strict=True))
            self._clips[layer] = (keys, values)
        self._length = 0
        self._assign_slots(owners)

    def advance(self) -> None:
        """Make room for the next token. Call it before each pass."""
        self._length += 1
        self.longest += 1
        for layer, (keys, values) in self._own.items():
            if self._length > keys.shape[2]:
                more = (0, 0, 0, keys.shape[2])
                self._own[layer] = (F.pad(keys, more), F.pad(values, more))

    def keep(self, rows: Sequence[int]) -> None:
        """Drop every sequence but these."""
        index = torch.tensor(rows, device=self._device)
        for layer, (keys, values) in self._own.items():
            self._own[layer] = (keys.index_select(0, index), values.index_select(0, index))
        self._assign_slots([self._owners[row] for row in rows])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        shared_keys, shared_values = self._shared[layer]
        keys, values = (tensor[:, :, : self._length] for tensor in self._own[layer])
        keys[:, :, -1], values[:, :, -1] = key, value
        # [N, kv heads, queries per kv head, d]
        queries = (query.float() * scale).unflatten(1, (key.shape[1], -1))
        shared_scores = self._to_prompts(queries) @ shared_keys.mT
        if self._padding is not None:
            shared_scores.masked_fill_(self._padding, -torch.inf)
        scores = torch.cat([self._to_sequences(shared_scores), queries @ keys.mT], dim=-1)
        weights = scores.softmax(dim=-1).to(values.dtype)
        shared_weights, own_weights = weights.split([self._prompt_length, self._length], dim=-1)
        from_prompt = self._to_sequences(self._to_prompts(shared_weights) @ shared_values)
        return (from_prompt + own_weights @ values).flatten(1, 2)

    def cross_attend(self, layer: int, query: Tensor, project: Project, scale: float) -> Tensor:
        queries = self._to_prompts(query[:, :, None])
        output = F.scaled_dot_product_attention(queries, *self._clips[layer], scale=scale)
        return self._to_sequences(output).squeeze(2)

    def _assign_slots(self, owners: Sequence[int]) -> None:
        """Assign each sequence a slot in a [B, largest group] grid, to batch them by prompt."""
        self._owners = list(owners)
        taken = [0] * self._prompts
        ranks = []
        for owner in owners:
            ranks.append(taken[owner])
            taken[owner] += 1
        self._width = max(taken)
        slots = [owner * self._width + rank for owner, rank in zip(owners, ranks, strict=True)]
        in_order = slots == list(range(self._prompts * self._width))
        self._slots = None if in_order else torch.tensor(slots, device=self._device)

    def _to_prompts(self, tensor: Tensor) -> Tensor:
        """[N, kv heads, r, x] to [B, kv heads, width * r, x]."""
        if self._slots is not None:
            grid = tensor.new_zeros(self._prompts * self._width, *tensor.shape[1:])
            tensor = grid.index_copy_(0, self._slots, tensor)
        return tensor.unflatten(0, (self._prompts, self._width)).transpose(1, 2).flatten(2, 3)

    def _to_sequences(self, tensor: Tensor) -> Tensor:
        """The inverse of `_to_prompts`."""
        grid = tensor.unflatten(2, (self._width, -1)).transpose(1, 2).flatten(0, 1)
        return grid if self._slots is None else grid.index_select(0, self._slots)
