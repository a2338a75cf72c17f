"""The host memory that a job asks Slurm for. A site's default is rarely enough."""

from __future__ import annotations

import logging
import math
import os
from typing import Any

from omni_rl.backend import RankedSamplerOptions, ServedSamplerOptions
from omni_rl.engine.options.evaluate import EvalOptions
from omni_rl.engine.options.train import TrainOptions
from omni_rl.engine.plan.estimate import PROCESS_BYTES
from omni_rl.engine.plan.plan import Opened
from omni_rl.engine.plan.resources import KNOWN_SIZES, host_memory_bytes
from omni_rl.sweeps.options import SlurmLauncher
from omni_rl.sweeps.points import Point

log = logging.getLogger(__name__)

_MARGIN = 1.15
_KEYS = ("mem", "mem_per_gpu", "mem_per_cpu")
_VARIABLES = ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_GPU", "SBATCH_MEM_PER_CPU")


def memory_request(point: Point, launcher: SlurmLauncher, opened: Opened) -> int | None:
    """GiB for each node, where 0 is all that it has. None leaves it to others."""
    further = {name.replace("-", "_") for name in launcher.additional_parameters}
    is_given = launcher.mem_per_gpu or launcher.mem_per_cpu or further.intersection(_KEYS)
    if launcher.mem_gb or is_given or any(map(os.environ.get, _VARIABLES)):
        return launcher.mem_gb
    options = point.options()
    if options.cluster.is_remote or isinstance(options.sampler, ServedSamplerOptions):
        return None  # the job holds no model
    if needed := _estimate(options, opened):
        return math.ceil(_MARGIN * needed / 2**30)
    whole = point.gpus_per_node > 1
    log.warning(
        "The model's size is not known here, so %s asks for %s memory. hydra.launcher.mem_gb "
        "sets it.",
        point.title,
        "all of a node's" if whole else "the site's default",
    )
    return 0 if whole else None


def _estimate(options: Any, opened: Opened) -> float | None:
    """Bytes on each node."""
    from omni_rl.models.dimensions import model_size

    workers = options.cluster.workers_per_node
    if not isinstance(options, TrainOptions | EvalOptions):  # `doctor`, whose model is tiny
        return (1 + 2 * workers) * PROCESS_BYTES
    model = opened.readable_model(options.model)
    if not (size := model_size(model) if model else KNOWN_SIZES.get(options.model.path or "")):
        return None
    if isinstance(options, EvalOptions):  # a worker may read the whole model before it keeps a part
        value_bytes = 4 if options.model.device == "cpu" else 2
        sampler = options.sampler
        copies = workers / (
            sampler.replica_ranks if isinstance(sampler, RankedSamplerOptions) else 1
        )
        return (1 + workers) * PROCESS_BYTES + copies * size.total * value_bytes
    return host_memory_bytes(options, model or size)
