"""Checkpoints of whole fp32 tensors under the base model's names, so that any layout loads them.

Each rank writes a share of the tensors, in a folder of its own. Reading needs no Megatron.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from omni_rl.models.tensor_files import TensorFiles, write_tensors

WEIGHTS, OPTIMIZER = "weights", "optimizer"


def write_share(folder: Path, rank: int, tensors: Iterable[tuple[str, Tensor]]) -> None:
    write_tensors(folder / f"rank_{rank}", tensors)


def read_shares(folder: Path) -> Mapping[str, Tensor]:
    """Lazily. A rank may have had nothing to write."""
    written = sorted({path.parent for path in folder.glob("rank_*/*.safetensors")})
    shares: list[Any] = [TensorFiles(share) for share in written]
    return ChainMap(*shares)
