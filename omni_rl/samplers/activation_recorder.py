"""Noting where each token's activations are, while the torch sampler generates a batch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from omni_rl.core.types import Prompt
from omni_rl.models.activations import NO_SLOT, ActivationCache, Recording


class ActivationRecorder:
    def __init__(self, cache: ActivationCache, most_tokens: int) -> None:
        self._cache = cache
        self._replies: dict[int, list[int]] = defaultdict(list)  # slots, by request
        cache.reserve(most_tokens)

    def prefill(self, prompts: Sequence[Prompt]) -> Recording | None:
        if recording := self._cache.record(sum(map(len, prompts))):
            start = recording.slots.start
            for prompt in prompts:
                self._cache.add(np.arange(start, start := start + len(prompt)), prompt)
        return recording

    def decode(self, requests: Sequence[int]) -> Recording | None:
        """`requests` are the rows of the pass."""
        recording = self._cache.record(len(requests))
        for row, request in enumerate(requests):
            self._replies[request].append(recording.slots[row] if recording else NO_SLOT)
        return recording

    def finish(self, request: int, prompt: Prompt, ids: Sequence[int]) -> None:
        slots = self._replies.pop(request, [])[: len(ids) - 1]
        self._cache.add(np.array(slots, np.int64), prompt, tuple(ids))
