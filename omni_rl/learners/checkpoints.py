"""The learners' checkpoints. Any layout of a learner reads what any other layout wrote.

On one rank, the torch learner writes `weights/`, under the base model's file names, and
`optimizer/`. On several, it writes shards through torch.distributed.checkpoint, under the network's
parameter names, to `sharded_weights/` and `sharded_optimizer/`. Each of Megatron's ranks writes
some whole fp32 tensors to `weights/rank_N/` and `optimizer/rank_N/`. All are safetensors: nothing
is unpickled.
"""

from __future__ import annotations

import warnings
from collections import ChainMap
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from omni_rl.models.base import Model
from omni_rl.models.weights.tensor_files import LazyTensors, TensorFiles
from omni_rl.models.weights.weight_names import file_views

SHARDED_WEIGHTS, SHARDED_OPTIMIZER = "sharded_weights", "sharded_optimizer"
WEIGHTS, OPTIMIZER = "weights", "optimizer"


def saved_weights(folder: Path, model: Model) -> Mapping[str, Tensor]:
    """The trained tensors, unsharded and named as in the base model's files."""
    if (folder / SHARDED_WEIGHTS).is_dir():
        return _UnderFileNames(Shards(folder / SHARDED_WEIGHTS), model)
    return TensorFiles(folder / WEIGHTS)


def saved_state(folder: Path) -> Mapping[str, Tensor]:
    """Adam's state, unsharded. It is empty if no update has been made."""
    if (folder / SHARDED_OPTIMIZER).is_dir():
        return Shards(folder / SHARDED_OPTIMIZER)
    return TensorFiles(folder / OPTIMIZER) if (folder / OPTIMIZER).is_dir() else {}


def write_shards(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Collective: each rank writes what it holds."""
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        dcp.save(dict(tensors), storage_writer=writer)
    except dcp.CheckpointException as error:  # a BaseException that hides causes like a full disk
        raise next(iter(error.failures.values()))[0] from None


class _Reader(dcp.HuggingFaceStorageReader):
    """Reads the files' headers once, rather than for every tensor."""

    _metadata: Metadata | None = None

    def read_metadata(self) -> Metadata:
        self._metadata = self._metadata or super().read_metadata()
        return self._metadata


class Shards(LazyTensors):
    """What `write_shards` wrote, with a meta tensor as each entry. It needs no process group."""

    def __init__(self, folder: Path) -> None:
        self._reader = _Reader(str(folder))
        self.entries = {
            name: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
            for name, entry in self._reader.read_metadata().state_dict_metadata.items()
            if isinstance(entry, TensorStorageMetadata)
        }

    def read_into(self, tensors: Mapping[str, Tensor]) -> None:
        """For a sharded tensor, only this rank's part is read."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(dict(tensors), storage_reader=self._reader, no_dist=True)

    def __getitem__(self, name: str) -> Tensor:
        tensor = torch.empty_like(self.entries[name], device="cpu")
        self.read_into({name: tensor})
        return tensor


class _UnderFileNames(LazyTensors):
    """Each entry is the name of the parameter that holds the tensor."""

    def __init__(self, shards: Shards, model: Model) -> None:
        self.entries = {
            file_name: name
            for name, meta in shards.entries.items()
            for file_name, _ in file_views(model, name, meta)
        }
        # Cache the last two: a layer's experts are two fused tensors, read as hundreds of views.
        self._views = lru_cache(2)(lambda name: dict(file_views(model, name, shards[name])))

    def __getitem__(self, name: str) -> Tensor:
        return self._views(self.entries[name])[name]


def read_rank_files(folder: Path) -> Mapping[str, Tensor]:
    """What all of Megatron's ranks wrote, as one lazy mapping. Some may have written nothing."""
    written = sorted({path.parent for path in folder.glob("rank_*/*.safetensors")})
    shares: list[Any] = [TensorFiles(share) for share in written]
    return ChainMap(*shares)
