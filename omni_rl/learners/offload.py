"""Freeing a device's memory without disturbing the views that a library holds of it."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Offload:
    """Empties storages in place. Their tensors must not be used until `restore`."""

    def __init__(self) -> None:
        self._emptied: list[tuple[UntypedStorage, int, UntypedStorage | None]] = []

    def release(self, keep: Iterable[Tensor], discard: Iterable[Tensor] = ()) -> None:
        """`keep` moves to the host. `discard` comes back as zeros."""
        for tensors, kept in ((discard, False), (keep, True)):
            for tensor in tensors:
                storage = tensor.untyped_storage()
                if size := storage.nbytes():  # 0 if another view of it came first
                    copy = UntypedStorage(size, device="cpu").copy_(storage) if kept else None
                    self._emptied.append((storage, size, copy))
                    storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        while self._emptied:
            storage, size, copy = self._emptied.pop()
            storage.resize_(size)
            if copy is None:
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()
            else:
                storage.copy_(copy)
