"""Megatron's gradient buffers and optimizer, made to update as the torch learner does."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, clip_grads, get_megatron_optimizer
from megatron.core.utils import local_multi_tensor_l2_norm
from torch import Tensor, nn

from omni_rl.core.options import OptimOptions
from omni_rl.learners.megatron.groups import data_group, tensor_group
from omni_rl.learners.megatron.stage import Stage
from omni_rl.learners.megatron.transfer import join_shards, read_shard
from omni_rl.learners.offload import storages_of
from omni_rl.learners.optimizer import MOMENTS, zero_state
from omni_rl.learners.plan import all_gather_objects


def _l2_norm(
    chunk: int, overflow: Tensor, lists: list[list[Tensor]], per_tensor: bool
) -> tuple[Tensor, None]:
    return nn.utils.get_total_norm(lists[0]).reshape(1), None


# Megatron's own stand-in for Apex's kernel waits for the GPU once for each tensor.
if clip_grads.l2_norm_impl is local_multi_tensor_l2_norm:
    clip_grads.l2_norm_impl = _l2_norm


@dataclass(frozen=True)
class _Master:
    """The fp32 master of the slice of a flattened parameter that this rank updates."""

    values: Tensor  # fp32
    span: slice
    adam: torch.optim.AdamW


class StageOptimizer:
    def __init__(self, stage: Stage, options: OptimOptions, distributed: bool) -> None:
        self._options, self._distributed = options, distributed
        self._links = {p: link for p, link in stage.links.items() if p.requires_grad}
        self._steps = dict.fromkeys(self._links, 0)  # Adam's step, even for others' slices
        buffers = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=distributed
        )
        self.wrapped = DistributedDataParallel(stage.config, buffers, stage)
        config = OptimizerConfig(
            lr=options.lr,
            bf16=stage.config.bf16,
            params_dtype=stage.config.params_dtype,
            use_distributed_optimizer=distributed,
        )
        with torch.no_grad():  # in fp32 the masters are views, which must not be in a graph
            self._chain = get_megatron_optimizer(
                config, [self.wrapped], use_gloo_process_groups=False
            )
        self._parts = [part for part in self._chain.chained_optimizers if part.optimizer]
        self._masters: dict[Tensor, _Master] = {}
        for part in self._parts:
            self._use_torch_adamw(part)
        # Track which tower parameters get a gradient. Megatron's buffers show an unused one as
        # zeros, and AdamW would then still apply weight decay and momentum to it.
        self._optional = [p for p in stage.towers.parameters() if p.requires_grad]
        self._used: set[Tensor] = set()
        for parameter in self._optional:
            parameter.register_post_accumulate_grad_hook(self._used.add)
        self._gradients = storages_of(vars(parameter)["main_grad"] for parameter in self._links)
        self.free_gradients()

    def _use_torch_adamw(self, part: Any) -> None:
        """Swap in torch's AdamW, which counts steps per weight, unlike Transformer Engine's."""
        options, groups = self._options, part.optimizer.param_groups
        empty = [
            {"params": [], "weight_decay": options.weight_decay * g["wd_mult"]} for g in groups
        ]
        adam = torch.optim.AdamW(empty, options.lr, options.betas, options.eps, fused=True)
        for ours, theirs in zip(adam.param_groups, groups, strict=True):
            ours["params"] = theirs["params"]
        part.optimizer = adam
        if self._distributed:
            for parameter, (group, place) in part.model_param_group_index_map.items():
                run = part._get_model_param_range_map(parameter)["param"]
                values = groups[group]["params"][place]
                self._masters[parameter] = _Master(values, slice(run.start, run.end), adam)
            return
        held = set(part.get_parameters())
        for parameter in self._links:
            if (values := getattr(parameter, "main_param", parameter)) in held:
                self._masters[parameter] = _Master(values, slice(None), adam)

    def begin(self) -> None:
        for storage, size in self._gradients.items():
            storage.resize_(size)
        self.wrapped.zero_grad_buffer()
        self._used.clear()

    def free_gradients(self) -> None:
        """They exist from `begin` to `step` only, which leaves room to publish the weights."""
        for storage in self._gradients:
            storage.resize_(0)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Update, unless the gradient is not finite. Returns its norm before clipping."""
        finalize_model_grads([self.wrapped])
        self._chain.prepare_grads()
        unused = self._unused_everywhere()
        for parameter in unused & self._masters.keys():
            self._masters[parameter].values.grad = None
        masters = [master.values for master in self._masters.values()]
        if math.isfinite(norm := float(self._chain.get_grad_norm())):
            if (limit := self._options.max_grad_norm) is not None:
                # Use torch's clipping: Megatron's fails on a rank that has no gradients.
                nn.utils.clip_grads_with_norm_(masters, limit, torch.tensor(norm))
            for group in (group for part in self._parts for group in part.optimizer.param_groups):
                group["lr"] = lr
            self._chain.step_with_ready_grads()
            for parameter in self._steps.keys() - unused:
                self._steps[parameter] += 1
        for master in masters:
            master.grad = None
        self.free_gradients()
        return norm

    def _unused_everywhere(self) -> set[Tensor]:
        used = all_gather_objects([self._links[parameter].sources for parameter in self._used])
        names = {sources for each in used for sources in each}
        return {p for p in self._optional if self._links[p].sources not in names}

    def tensors(self) -> Iterator[Tensor]:
        """The masters and Adam's state: everything that persists between updates."""
        for master in self._masters.values():
            yield master.values
            yield from master.adam.state.get(master.values, {}).values()

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        """Load from unsharded tensors. The masters keep the full precision of `weights`."""
        for part in self._parts:
            part.optimizer.state.clear()
        for parameter, link in self._links.items():
            parameter.copy_(shard := read_shard(link, parameter, weights))
            step = f"{link.sources[0]}.step"
            self._steps[parameter] = int(state[step]) if step in state else 0
            if (master := self._masters.get(parameter)) is None:
                continue
            master.values.view(-1).copy_(shard.flatten()[master.span])
            # Made now rather than by the first update, so that a lack of memory shows at the start.
            master.adam.state[master.values] = own = zero_state(master.values)
            if self._steps[parameter]:
                own["step"].fill_(self._steps[parameter])
                for kind in MOMENTS:
                    shard = read_shard(link, parameter, state, f".{kind}")
                    own[kind].view(-1).copy_(shard.flatten()[master.span])

    def weights_to_write(self) -> Iterator[tuple[str, Tensor]]:
        """Collective: the unsharded fp32 tensors that this rank writes. Each has one writer."""
        for parameter, writes in self._writers():
            master = self._masters.get(parameter)
            whole = self._unshard(parameter, master.values if master else None)
            yield from whole.items() if writes else ()

    def state_to_write(self) -> Iterator[tuple[str, Tensor]]:
        """The same for Adam's state. A weight that never had a gradient has none."""
        for parameter, writes in self._writers():
            if not self._steps[parameter]:
                continue
            master = self._masters.get(parameter)
            for kind in MOMENTS:
                run = master.adam.state[master.values][kind] if master else None
                whole = self._unshard(parameter, run)
                yield from ((f"{name}.{kind}", whole[name]) for name in whole if writes)
            for name in self._links[parameter].sources if writes else ():
                yield f"{name}.step", torch.tensor(self._steps[parameter])

    def _writers(self) -> Iterator[tuple[Tensor, bool]]:
        """Each parameter, and whether this rank writes it: round-robin over its holders."""
        for number, (parameter, link) in enumerate(self._links.items()):
            if not vars(parameter)["shared"]:  # a tied head is the first stage's embedding
                data, tensor = data_group(link), tensor_group(link)
                place = data.rank() * tensor.size() + tensor.rank()
                yield parameter, number % (data.size() * tensor.size()) == place

    @torch.no_grad()
    def _unshard(self, parameter: Tensor, run: Tensor | None) -> dict[str, Tensor]:
        link = self._links[parameter]
        shard = torch.zeros_like(parameter, dtype=torch.float32)
        if run is not None:
            shard.view(-1)[self._masters[parameter].span] = run.view(-1)
        if self._distributed:
            # Reduce as int32, so that adding the other ranks' zeros changes no bit, even of -0.0.
            dist.all_reduce(shard.view(torch.int32), group=data_group(link))
        return join_shards(link, shard)
