"""From a network's parameter names to the names in the base model's files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from omni_rl.core.errors import UserError
from omni_rl.models.base import Model
from omni_rl.models.weights.merging import adapted_name


def file_views(model: Model, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Views of one parameter, under the names and shapes that the model's files use.

    Experts are fused in memory but separate on disk. An adapter is named after its layer.
    """
    name = model.file_name(name.replace(".base_layer", "").replace(".default.", "."))
    stem, _, leaf = name.rpartition(".")
    # Some causal LMs were saved without their outer module's name.
    inner = name.partition(".")[2]
    if adapted_name(name) in model.files:
        yield name, tensor
    elif adapted_name(inner) in model.files:
        yield inner, tensor
    elif stem.endswith(".experts") and f"{stem}.0.down_proj.weight" in model.files:
        kinds = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        for expert, matrix in enumerate(tensor.unbind()):
            for kind, rows in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                yield f"{stem}.{expert}.{kind}.weight", rows
    else:
        raise UserError(
            f"The files in {model.folder} do not hold {name} under that name, so training could "
            "not be exported in their layout. This model is not supported."
        )


def read_unsharded(model: Model, name: str, like: Tensor, files: Mapping[str, Tensor]) -> Tensor:
    """The parameter `name`, in fp32 on the CPU, from tensors named as in the base model's files."""
    whole = torch.empty(like.shape, dtype=torch.float32)
    for file_name, view in file_views(model, name, whole):
        if file_name not in files or (found := files[file_name]).shape != view.shape:
            raise UserError(
                f"{file_name} is missing, or lacks the shape that config.json gives it."
            )
        view.copy_(found)
    return whole
