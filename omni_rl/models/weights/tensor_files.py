"""Folders of safetensors shards, read and written one tensor or one shard at a time."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from omni_rl.core.errors import UserError
from omni_rl.core.files import read_json
from omni_rl.core.fingerprint import fingerprint
from omni_rl.core.sequences import bounded_batches

INDEX = "model.safetensors.index.json"
SHARD_BYTES = 2 << 30
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class LazyTensors(Mapping[str, Tensor]):
    """Tensors that a subclass reads only when they are asked for."""

    entries: dict[str, Any]  # by name, what it needs to read each

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


class TensorFiles(LazyTensors):
    """The tensors of a folder, with each one's shard as its entry."""

    def __init__(self, folder: Path) -> None:
        self.shards: dict[Path, list[str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._dtypes: dict[str, str] = {}
        self.entries = {}
        paths = _shard_paths(folder)
        if not paths:
            raise UserError(f"{folder} has no .safetensors files. Pickled weights are not loaded.")
        for path in paths:
            try:
                with safe_open(path, "pt") as shard:
                    self.shards[path] = list(shard.keys())
                    for name in self.shards[path]:
                        header = shard.get_slice(name)
                        self.shapes[name] = tuple(header.get_shape())
                        self._dtypes[name] = header.get_dtype()
                        self.entries[name] = path
            except (OSError, SafetensorError) as error:
                raise UserError(f"{path} is missing or damaged: {error}") from None

    def main_dtype(self, prefix: str = "") -> torch.dtype:
        """The dtype of most of the values whose names start with `prefix`."""
        sizes: Counter[str] = Counter()
        for name, shape in self.shapes.items():
            if name.startswith(prefix):
                sizes[self._dtypes[name]] += math.prod(shape)
        return _DTYPES.get(max(sizes, key=sizes.__getitem__, default=""), torch.float32)

    def fingerprint(self) -> str:
        return fingerprint(list(self.shards))

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self.entries[name], "pt") as shard:
            return shard.get_tensor(name)


def missing_shards(folder: Path) -> list[str]:
    """The files that `folder` needs, going by its index, and lacks."""
    paths = _shard_paths(folder) or [folder / "model.safetensors"]
    return [path.name for path in paths if not path.is_file()]


def _shard_paths(folder: Path) -> list[Path]:
    if (folder / INDEX).is_file():
        return [
            folder / name for name in sorted({*read_json(folder / INDEX)["weight_map"].values()})
        ]
    single = folder / "model.safetensors"
    return [single] if single.is_file() else []


def write_shard(path: Path, tensors: Mapping[str, Tensor]) -> None:
    try:
        save_file(dict(tensors), path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{path} could not be written: {error}") from None


def write_tensors(
    folder: Path, stream: Iterable[tuple[str, Tensor]], shard_bytes: int = SHARD_BYTES
) -> None:
    """Write shards and their index, holding one shard in memory."""
    folder.mkdir(parents=True, exist_ok=True)
    shard_names: list[list[str]] = []
    total = 0
    for number, shard in enumerate(buckets(stream, shard_bytes)):
        # Copy, because safetensors refuses tensors that share storage, as fused experts do.
        copies = {name: t.detach().to("cpu", copy=True).contiguous() for name, t in shard}
        write_shard(folder / f"{number}.safetensors", copies)
        shard_names.append(list(copies))
        total += sum(tensor.nbytes for tensor in copies.values())
    weight_map = {}
    for number, names in enumerate(shard_names):
        file = f"model-{number + 1:05d}-of-{len(shard_names):05d}.safetensors"
        (folder / f"{number}.safetensors").rename(folder / file)
        weight_map.update(dict.fromkeys(names, file))
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def buckets(stream: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[list[tuple[str, Tensor]]]:
    """Group consecutive tensors into lists of at most `limit` bytes. A larger one goes alone."""
    return bounded_batches(stream, limit, lambda item: item[1].nbytes)
