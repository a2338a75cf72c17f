"""Checkpoints of unsharded fp32 tensors under the base model's names, which any layout loads.

Each rank writes some of the tensors to its own folder. Reading does not need Megatron.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from omni_rl.models.weights.tensor_files import TensorFiles, write_tensors

WEIGHTS, OPTIMIZER = "weights", "optimizer"


def write_rank_files(folder: Path, rank: int, tensors: Iterable[tuple[str, Tensor]]) -> None:
    write_tensors(folder / f"rank_{rank}", tensors)


def read_rank_files(folder: Path) -> Mapping[str, Tensor]:
    """All ranks' tensors as one lazy mapping. Some ranks may have written none."""
    written = sorted({path.parent for path in folder.glob("rank_*/*.safetensors")})
    shares: list[Any] = [TensorFiles(share) for share in written]
    return ChainMap(*shares)
