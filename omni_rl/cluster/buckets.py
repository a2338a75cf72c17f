"""Weights on their way from a learner to a sampler, a bounded bucket at a time."""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from omni_rl.models.tensor_files import buckets

# memory: the bucket holds the bytes. ipc: it holds a handle to them, on a GPU that both sides use.
# nccl: they follow in a broadcast.
Route: TypeAlias = Literal["memory", "ipc", "nccl"]
BUCKET_BYTES = 512 << 20


@dataclass(frozen=True)
class Bucket:
    route: Route
    entries: tuple[tuple[str, torch.dtype, tuple[int, ...]], ...]  # name, dtype and shape
    payload: Any = None

    @property
    def sizes(self) -> list[int]:
        """Of each tensor, in bytes."""
        return [math.prod(shape) * dtype.itemsize for _, dtype, shape in self.entries]


class Carrier:
    """One process's end of the routes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._nccl: Any = None
        self._bytes: Tensor | None = None  # of the bucket that is under way

    def join_nccl(self, ip: str, port: int, rank: int, size: int) -> None:
        """Rank 0 sends. This is vLLM's transfer group, which leaves the default group alone."""
        from vllm.distributed.weight_transfer.nccl_common import stateless_init_process_group

        self._nccl = stateless_init_process_group(ip, port, rank, size, self._device)
        if self._nccl.disabled:  # it would then skip every broadcast without a word
            raise RuntimeError("vLLM could not load NCCL, or VLLM_DISABLE_PYNCCL is set.")

    def make_room(self) -> None:
        """Give back what the sender's activations have left cached, for the sampler's weights."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def pack(
        self, stream: Iterable[tuple[str, Tensor]], route: Route | None, limit: int
    ) -> Iterator[Bucket | None]:
        """A bucket is valid until the next is asked for.

        Without a route this rank sends nothing, and only keeps step with those that do.
        """
        device = {None: "meta", "memory": "cpu"}.get(route, self._device)
        # Copies, since a sharded learner may reuse a tensor's memory for the next.
        copies = ((name, tensor.detach().to(device, copy=True)) for name, tensor in stream)
        for tensors in buckets(copies, limit):
            yield None if route is None else self._bucket(tensors, route)
            self._release()

    def broadcast(self) -> None:
        """On the NCCL route, the sender and every receiver call this for each bucket."""
        self._nccl.broadcast(self._bytes, src=0, stream=torch.cuda.current_stream())
        torch.cuda.synchronize()

    def unpack(self, bucket: Bucket) -> list[tuple[str, Tensor]]:
        if bucket.route == "memory":
            self._bytes = torch.tensor(bucket.payload, device=self._device)
        elif bucket.route == "ipc":
            self._bytes = pickle.loads(bucket.payload)
        else:
            self._bytes = torch.empty(sum(bucket.sizes), dtype=torch.uint8, device=self._device)
            self.broadcast()
        assert self._bytes is not None
        # Copies are aligned for their dtypes, and may outlive the sender's memory.
        pieces = zip(bucket.entries, self._bytes.split(bucket.sizes), strict=True)
        tensors = [
            (name, raw.clone().view(dtype).view(shape)) for (name, dtype, shape), raw in pieces
        ]
        self._release()
        return tensors

    def _bucket(self, tensors: list[tuple[str, Tensor]], route: Route) -> Bucket:
        entries = tuple((name, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors)
        self._bytes = torch.cat([t.contiguous().view(-1).view(torch.uint8) for _, t in tensors])
        if route == "memory":
            return Bucket(route, entries, self._bytes.numpy())
        torch.cuda.synchronize()
        # torch pickles a CUDA tensor for another process as an IPC handle.
        handle = bytes(ForkingPickler.dumps(self._bytes)) if route == "ipc" else None
        return Bucket(route, entries, handle)

    def _release(self) -> None:
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.synchronize()
        self._bytes = None
        if on_gpu:
            torch.cuda.ipc_collect()
