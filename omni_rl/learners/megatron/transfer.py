"""Converts between Megatron's shards and unsharded tensors under the base model's names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from omni_rl.core.errors import UserError
from omni_rl.learners.megatron.groups import tensor_group
from omni_rl.learners.megatron.stage import Stage
from omni_rl.learners.megatron.weight_map import ShardSpec
from omni_rl.learners.plan import all_gather_objects


def read_shard(
    link: ShardSpec, like: Tensor, files: Mapping[str, Tensor], suffix: str = ""
) -> Tensor:
    """This rank's part of a parameter, on the CPU."""
    names = [source + suffix for source in link.sources]
    group = tensor_group(link)
    if all(name in files for name in names):
        shard = link.shard([files[name] for name in names], group.rank(), group.size())
        if shard.shape == like.shape:
            return shard
    raise UserError(f"{names[0]} is missing, or lacks the shape that config.json gives it.")


@torch.no_grad()
def fill_frozen(stage: Stage, files: Mapping[str, Tensor]) -> None:
    """Load the frozen parameters. `StageOptimizer.load` loads the rest, with their masters."""
    for parameter, link in stage.links.items():
        if not parameter.requires_grad:
            parameter.copy_(read_shard(link, parameter, files))


def join_shards(link: ShardSpec, shard: Tensor) -> dict[str, Tensor]:
    """Collective over the parameter's tensor-parallel ranks."""
    group = tensor_group(link)
    if link.dim is None or group.size() == 1:
        return link.whole([shard])
    shards = [torch.empty_like(shard) for _ in range(group.size())]
    dist.all_gather(shards, shard, group)
    return link.whole(shards)


@dataclass(frozen=True)
class _Bundle:
    """Parameters that travel together: all the experts of a layer, or any other one alone."""

    stage: int
    links: list[list[ShardSpec]]  # for each rank that holds a part of it
    shapes: list[torch.Size]  # of each rank's parameters


class WeightStream:
    """Gives every rank the whole model, from the nearest ranks that hold it between them."""

    def __init__(self, stage: Stage) -> None:
        self._links = stage.links
        self._own: dict[str, list[Tensor]] = defaultdict(list)
        for parameter, link in stage.links.items():
            layer = link.sources[0].partition(".experts.")[0]
            self._own[f"{layer}.experts" if link.expert else link.sources[0]].append(parameter)
        held = {name: [stage.links[p] for p in members] for name, members in self._own.items()}
        groups = dict.fromkeys(filter(None, (_holders(links[0]) for links in held.values())))
        peers = {group: all_gather_objects(held, group) for group in groups}
        self._pipeline = parallel_state.get_pipeline_model_parallel_group()
        own = {}
        for name, links in held.items():
            group, shapes = _holders(links[0]), [parameter.shape for parameter in self._own[name]]
            parts = [each[name] for each in peers[group]] if group else [links]
            own[name] = _Bundle(self._pipeline.rank(), parts, shapes)
        # In reverse, so that a tied head is taken from the first stage's embedding.
        stages = reversed(all_gather_objects(own, self._pipeline))
        self._bundles = {name: bundle for each in stages for name, bundle in each.items()}

    def tensors(self, dtype: torch.dtype, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Collective: every tensor, unsharded.

        Sorting by name keeps a layer's tensors together. That bounds vLLM's memory: it buffers
        every expert of a layer on the GPU until it has received all of its own.
        """
        for name, bundle in sorted(self._bundles.items()):
            sizes = [shape.numel() for shape in bundle.shapes]
            rows = torch.empty(len(bundle.links), sum(sizes), dtype=dtype, device=device)
            if bundle.stage == self._pipeline.rank():
                self._gather(self._own[name], rows)
            if self._pipeline.size() > 1:
                dist.broadcast(rows, group=self._pipeline, group_src=bundle.stage)
            shards: dict[ShardSpec, list[Tensor]] = defaultdict(list)
            for links, row in zip(bundle.links, rows, strict=True):
                for link, shape, flat in zip(links, bundle.shapes, row.split(sizes), strict=True):
                    shards[link].append(flat.view(shape))
            for link, parts in shards.items():
                yield from link.whole(parts).items()

    def _gather(self, parameters: list[Tensor], rows: Tensor) -> None:
        """Fill each of `rows` with one holder's flattened parameters."""
        group = _holders(self._links[parameters[0]])
        own = rows[group.rank() if group else 0]
        torch.cat([parameter.detach().flatten() for parameter in parameters], out=own)
        if group:
            dist.all_gather_into_tensor(rows.view(-1), own, group)


def _holders(link: ShardSpec) -> dist.ProcessGroup | None:
    """The ranks that hold one copy of a bundle between them. None if this rank holds it all."""
    if link.dim is None:
        return None
    experts = parallel_state.get_expert_tensor_and_model_parallel_group
    group = experts() if link.expert else tensor_group(link)
    return group if group.size() > 1 else None
