"""Sends weights from a learner to a sampler in buckets of bounded size."""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from omni_rl.models.weights.tensor_files import buckets

# How a bucket's bytes travel. memory: in its payload. ipc: the payload is a CUDA IPC handle, for
# processes on one GPU. nccl: in a separate broadcast.
Transport: TypeAlias = Literal["memory", "ipc", "nccl"]
BUCKET_BYTES = 512 << 20


@dataclass(frozen=True)
class Bucket:
    transport: Transport
    entries: tuple[tuple[str, torch.dtype, tuple[int, ...]], ...]  # name, dtype and shape
    payload: Any = None

    @property
    def sizes(self) -> list[int]:
        """Each tensor's size in bytes."""
        return [math.prod(shape) * dtype.itemsize for _, dtype, shape in self.entries]


class WeightChannel:
    """Packs and unpacks buckets. Each sending or receiving process has one."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._nccl: Any = None
        self._bytes: Tensor | None = None  # the data of the bucket in flight

    def join_nccl(self, ip: str, port: int, rank: int, size: int) -> None:
        """Join vLLM's weight-transfer group, which is separate from torch's. Rank 0 sends."""
        from vllm.distributed.weight_transfer.nccl_common import stateless_init_process_group

        self._nccl = stateless_init_process_group(ip, port, rank, size, self._device)
        if self._nccl.disabled:  # every broadcast would silently do nothing
            raise RuntimeError("vLLM could not load NCCL, or VLLM_DISABLE_PYNCCL is set.")

    def empty_cache(self) -> None:
        """Release the learner's cached CUDA memory, so that the sampler's weights fit."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def pack(
        self, stream: Iterable[tuple[str, Tensor]], transport: Transport | None, limit: int
    ) -> Iterator[Bucket | None]:
        """Yield buckets of up to `limit` bytes, each valid until the next is requested.

        With `transport=None` it yields None for each bucket: the rank sends nothing, but must still
        run the collectives inside `stream`.
        """
        device = {None: "meta", "memory": "cpu"}.get(transport, self._device)
        # Copies, since a sharded learner may reuse a tensor's memory for the next.
        copies = ((name, tensor.detach().to(device, copy=True)) for name, tensor in stream)
        for tensors in buckets(copies, limit):
            yield None if transport is None else self._bucket(tensors, transport)
            self._release()

    def broadcast(self) -> None:
        """On the NCCL transport, the sender and every receiver call this for each bucket."""
        self._nccl.broadcast(self._bytes, src=0, stream=torch.cuda.current_stream())
        torch.cuda.synchronize()

    def unpack(self, bucket: Bucket) -> list[tuple[str, Tensor]]:
        if bucket.transport == "memory":
            self._bytes = torch.tensor(bucket.payload, device=self._device)
        elif bucket.transport == "ipc":
            self._bytes = pickle.loads(bucket.payload)
        else:
            self._bytes = torch.empty(sum(bucket.sizes), dtype=torch.uint8, device=self._device)
            self.broadcast()
        assert self._bytes is not None
        # Clone, to align each tensor for its dtype and to outlive the sender's buffer.
        pieces = zip(bucket.entries, self._bytes.split(bucket.sizes), strict=True)
        tensors = [
            (name, raw.clone().view(dtype).view(shape)) for (name, dtype, shape), raw in pieces
        ]
        self._release()
        return tensors

    def _bucket(self, tensors: list[tuple[str, Tensor]], transport: Transport) -> Bucket:
        entries = tuple((name, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors)
        self._bytes = torch.cat([t.contiguous().view(-1).view(torch.uint8) for _, t in tensors])
        if transport == "memory":
            return Bucket(transport, entries, self._bytes.numpy())
        torch.cuda.synchronize()
        # torch pickles a CUDA tensor for another process as an IPC handle.
        handle = bytes(ForkingPickler.dumps(self._bytes)) if transport == "ipc" else None
        return Bucket(transport, entries, handle)

    def _release(self) -> None:
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.synchronize()
        self._bytes = None
        if on_gpu:
            torch.cuda.ipc_collect()
