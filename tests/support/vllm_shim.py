"""Supplies what vLLM's CPU build lacks for expert parallelism: two collectives, and an expert map.

Where the experts go, how their weights are loaded, and how the ranks keep step are vLLM's own.
"""

import torch
import torch.distributed as dist
import vllm.v1.worker.cpu.shm  # noqa: F401 (vLLM's CPU worker needs it imported first)
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

_apply = CPUUnquantizedExperts.apply


def _all_gatherv(self, input_, dim=0, sizes=None):
    if isinstance(input_, list):
        return [_all_gatherv(self, each, dim, sizes) for each in input_]
    pieces = [None] * self.world_size
    dist.all_gather_object(pieces, input_.clone(), group=self.device_group)
    return torch.cat(pieces, dim)


def _reduce_scatterv(self, input_, dim=-1, sizes=None):
    total = input_.clone()
    dist.all_reduce(total, group=self.device_group)
    pieces = total.split(sizes, dim) if sizes else total.chunk(self.world_size, dim)
    return pieces[self.rank_in_group]


def _apply_own_experts(self, *, topk_ids, topk_weights, expert_map, **rest):
    if expert_map is not None:
        local = expert_map[topk_ids.long()]  # -1 for another rank's expert
        topk_ids, topk_weights = local.clamp(min=0).to(topk_ids), topk_weights * (local >= 0)
    _apply(self, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=None, **rest)


def install():
    CpuCommunicator.all_gatherv = _all_gatherv
    CpuCommunicator.reduce_scatterv = _reduce_scatterv
    CPUUnquantizedExperts.apply = _apply_own_experts
