"""A network whose parameters FSDP2 shards over the ranks of the default group."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from omni_rl.models.base import Model
from omni_rl.models.forward.network import Network
from omni_rl.models.forward.packing import PackedBatch
from omni_rl.models.forward.skeleton import repeated_layers, replace_values, towers
from omni_rl.models.weights.merging import is_adapter
from omni_rl.models.weights.weight_names import read_unsharded


class ShardedNetwork(nn.Module):
    """Trained parameters are stored as fp32 shards, and all-gathered in the compute dtype."""

    def __init__(self, network: Network, mesh: DeviceMesh) -> None:
        """Load the base model's weights into `network` and shard them, one layer at a time."""
        super().__init__()
        self.network = network
        model = network.model
        # Casting a layer's inputs would round what the model keeps in fp32 on purpose.
        policy = MixedPrecisionPolicy(model.dtype, torch.float32, cast_forward_inputs=False)
        unfilled = {parameter: name for name, parameter in network.module.named_parameters()}
        for name, buffer in network.module.state_dict(keep_vars=True).items():
            if not isinstance(buffer, nn.Parameter):
                buffer.copy_(read_unsharded(model, name, buffer, model.files))
        for unit in [*repeated_layers(network), *towers(network).values(), self]:
            filled = [parameter for parameter in unit.parameters() if parameter in unfilled]
            for parameter in filled:
                replace_values(
                    parameter, _initial_values(model, unfilled.pop(parameter), parameter)
                )
            sharded: Any = fully_shard(unit, mesh=mesh, mp_policy=policy)
            # The loss is already divided by the whole batch's denominator.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        self.shards: dict[str, Any] = dict(network.module.named_parameters())

    def forward(self, batch: PackedBatch, entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        scores = self.network(batch, entropy)
        # Return clones in a tuple: FSDP registers backward hooks on outputs, and warns on views.
        return scores.logprobs.clone(), None if scores.entropy is None else scores.entropy.clone()

    def free_gathered(self) -> None:
        """Reshard the root module, which FSDP leaves gathered in expectation of a backward pass."""
        assert isinstance(self, FSDPModule)
        self.reshard()


@torch.no_grad()
def copy_local_shard(target: Tensor, whole: Tensor) -> None:
    """Copy this rank's rows of `whole` into the shard `target`, with no communication."""
    if isinstance(target, DTensor):
        mesh = target.device_mesh
        rows = -(-len(whole) // mesh.size())
        whole, target = whole[rows * mesh.get_local_rank() :][:rows], target.to_local()
    target.copy_(whole)


def local_part(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def _initial_values(model: Model, name: str, parameter: Tensor) -> Tensor:
    values = parameter.detach()
    if not is_adapter(name.replace(".default.", ".")):
        values = read_unsharded(model, name, parameter, model.files)
    return values.to(model.device, torch.float32 if parameter.requires_grad else model.dtype)
