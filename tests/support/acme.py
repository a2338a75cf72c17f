"""A third party's plugins and presets, for the tests of composition."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from omni_rl import AlgoOptions, DataOptions, LearnerOptions, LocalSamplerOptions, LossOptions
from tests.support.packages import install_package


class _NeverBuilt:
    def build(self, *args):
        raise AssertionError("composing must not build anything")

    read_checkpoint = build


class AcmeAlgo(_NeverBuilt, AlgoOptions):
    group_size: int = 4
    default_loss = "hinge"


class HingeLoss(_NeverBuilt, LossOptions):
    margin: float = 1.0


class SmoothLoss(_NeverBuilt, LossOptions):
    width: float = 1.0


class ShardedLearner(_NeverBuilt, LearnerOptions):
    """Splits each matrix over GPUs."""

    tensor_parallel: int = 1
    """GPUs that share
    each matrix."""


class FastSampler(_NeverBuilt, LocalSamplerOptions):
    cache_share: float = 0.5


class Birds(_NeverBuilt, DataOptions):
    prompt: str = "{question}"
    cache: Path | None = None
    labels: tuple[str, ...] = ()
    columns: dict[str, str] = {}


def length(task, trajectory, *, limit=10, unit: Literal["word", "letter"] = "letter"):
    """Rewards short replies."""
    pieces = trajectory.response.split() if unit == "word" else trajectory.response
    return float(len(pieces) <= limit)


async def mentions(task, trajectory, *, word: str):
    return float(word in trajectory.response)


def hasty(task, trajectory, *, timeout=1.0):
    return timeout


ENTRY_POINTS = {
    "algo": {"acme": f"{__name__}:AcmeAlgo"},
    "loss": {"hinge": f"{__name__}:HingeLoss", "smooth": f"{__name__}:SmoothLoss"},
    "learner": {"sharded": f"{__name__}:ShardedLearner"},
    "sampler": {"fast": f"{__name__}:FastSampler"},
    "data": {"birds": f"{__name__}:Birds", "owls": f"{__name__}:Birds", "gone": "acme_gone:X"},
    "reward": {name: f"{__name__}:{name}" for name in ("length", "mentions", "hasty")},
    "conf": {"acme": "acme_presets"},
}
PRESETS = {
    "data/owls.yaml": "path: acme/owls\n",
    "reward/terse.yaml": "defaults: [length]\nlimit: 3\n",
    "algo/gentle.yaml": """
        # @package _global_
        defaults:
          - override /loss: smooth
        algo: {plugin: acme, group_size: 6}
        loss: {width: 0.25}
    """,
    "model/giant.yaml": """
        # @package _global_
        # Needs a cluster.
        defaults:
          - override /learner: sharded
          - override /sampler: fast
        model: {plugin: auto, path: acme/giant}
        learner: {tensor_parallel: 4, micro_batch_tokens: 100, activation_checkpointing: true}
        sampler: {cache_share: 0.3, max_new_tokens: 77}
    """,
    "recipe/aviary.yaml": """
        # @package _global_
        defaults:
          - override /algo: acme
          - override /loss: hinge
          - override /model: giant
          - override /data: birds
          - override /reward: [format, length]
        algo: {group_size: 16, prompts_per_step: 2}
        loss: {margin: 3}
        model: {path: acme/giant-v2, freeze: [audio]}
        data: {path: acme/birds, labels: [owl], validation_size: 7}
        learner: {tensor_parallel: 8, micro_batch_tokens: 200}
        sampler: {temperature: 0.7}
        reward: {length: {limit: 5}, format: {weight: 0.5}}
        optim: {lr: 3e-6}
        run: {steps: 9}
        eval: {limit: 5}
    """,
}


def install(monkeypatch, folder):
    files = {f"acme_presets/{path}": text for path, text in PRESETS.items()}
    files["acme_presets/__init__.py"] = ""
    return install_package(monkeypatch, folder, "acme-audio", ENTRY_POINTS, files)
