"""Megatron's process groups, on top of the default one."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from omni_rl.core.errors import UserError
from omni_rl.learners.megatron.options import MegatronLearnerOptions
from omni_rl.learners.megatron.weight_map import ShardSpec


def require_device(device: torch.device) -> None:
    """Megatron always allocates on the current CUDA device, so the model must be there."""
    try:
        used = torch.device(torch.cuda.current_device())
    except (AssertionError, RuntimeError):  # torch's two ways to say that there is no GPU
        used = None
    if used != device:
        raise UserError(
            f"learner=megatron runs on GPUs only, and the model's device is {device}. "
            "Use learner=torch, which also runs on a CPU."
        )


def join_default_group(device: torch.device) -> None:
    """Create a default process group of one rank, unless the cluster has made one."""
    if dist.is_initialized():
        return
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def init_parallel_groups(options: MegatronLearnerOptions) -> None:
    """Create Megatron's groups. They are process-wide, so a matching layout is reused."""
    sizes = {
        "tensor_model_parallel": options.tensor_parallel,
        "pipeline_model_parallel": options.pipeline_parallel,
        "expert_model_parallel": options.expert_parallel,
        "expert_tensor_parallel": options.expert_tensor_parallel,
    }
    if parallel_state.model_parallel_is_initialized():
        if all(
            getattr(parallel_state, f"get_{kind}_world_size")() == sizes[kind] for kind in sizes
        ):
            return
        parallel_state.destroy_model_parallel()
    named = {f"{kind}_size": size for kind, size in sizes.items()}
    parallel_state.initialize_model_parallel(**named, create_gloo_process_groups=False)


def tensor_group(link: ShardSpec) -> dist.ProcessGroup:
    """The tensor-parallel group that shards or replicates this parameter."""
    if link.expert:
        return parallel_state.get_expert_tensor_parallel_group()
    return parallel_state.get_tensor_model_parallel_group()


def data_group(link: ShardSpec) -> dist.ProcessGroup:
    """The ranks that hold the same shard of a parameter, and see different data."""
    if link.expert:
        return parallel_state.get_expert_data_parallel_group()
    return parallel_state.get_data_parallel_group()
