"""Caches the outputs of frozen towers, for the sampler, the policy and the reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache

from omni_rl.core.types import Media
from omni_rl.models.base import Encoded, Model

FEATURE_CACHE_BYTES = 256 << 20  # 25 minutes of audio at the 7B's width, in bf16

_TOWERS = {"audio": {"audio"}, "image": {"vision"}, "video": {"audio", "vision"}}


class FrozenTowers:
    def __init__(self, model: Model, policy: Any) -> None:
        """`policy` is the module that is trained, with its adapters."""
        self._model = model
        frozen = {
            name
            for name, parts in model.parts(policy).items()
            if not any(weight.requires_grad for part in parts for weight in part.parameters())
        }
        self._kinds = {kind for kind, towers in _TOWERS.items() if towers <= frozen}
        self._kept = LRUCache[str, Encoded](FEATURE_CACHE_BYTES, _size)  # by digest

    def encode(self, module: Any, media: Sequence[Media]) -> list[Encoded]:
        """As `Model.encode_media`. `module` is the policy's or the reference's."""
        found = {item: self._kept[item.digest] for item in media if item.digest in self._kept}
        trained = [item for item in media if item.kind not in self._kinds]
        missing = [item for item in media if item.kind in self._kinds and item not in found]
        # On a CPU, encode items singly: batching changes rounding, and a resume must be exact.
        calls = [[item] for item in missing] if self._model.device.type == "cpu" else [missing]
        for items in filter(None, [trained, *calls]):
            found.update(zip(items, self._model.encode_media(module, items), strict=True))
        for item in missing:
            if _size(found[item]) <= FEATURE_CACHE_BYTES:
                self._kept[item.digest] = found[item]
        return [found[item] for item in media]

    def forget(self) -> None:
        self._kept.clear()


def _size(item: Encoded) -> int:
    return item.values.nbytes + (0 if item.deepstack is None else item.deepstack.nbytes)
