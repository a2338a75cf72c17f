"""The whole set of options of each command. Importing this does not import torch."""

from __future__ import annotations

from pathlib import Path
from typing import Self

from pydantic import (
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    model_validator,
)

from omni_rl.core.options import (
    AlgoOptions,
    ClusterOptions,
    DataOptions,
    EnvOptions,
    Fraction,
    LearnerOptions,
    LocalSamplerOptions,
    LoggerOptions,
    LossOptions,
    ModelOptions,
    OptimOptions,
    Options,
    RewardOptions,
    SamplerOptions,
)


class RunOptions(Options):
    dir: Path | None = None
    """The run's folder. By default one under runs/, named so that the same command resumes."""
    steps: PositiveInt | None = None
    """Steps to train; epochs repeat until it is reached."""
    epochs: PositiveFloat | None = None
    """Passes over the data. With `steps` too, the first to run out ends it; with neither, 1."""
    seed: NonNegativeInt = 0
    """Seeds the order of the data, sampling, and new adapters."""
    save_every: NonNegativeInt = 50
    """Steps between checkpoints; 0 saves at the end only."""
    keep_last: PositiveInt = 2
    """The newest checkpoints to keep."""
    keep_best: NonNegativeInt = 1
    """Further checkpoints to keep, by validation accuracy; for SFT, DPO and MPO, by its loss."""
    eval_every: NonNegativeInt = 10
    """Steps between validations; 0 validates at the end only."""
    eval_at_start: bool = True
    """Validate before the first step too."""
    export: bool = True
    """Write RUN/model/ at the end."""
    preflight_tolerance: PositiveFloat | None = None
    """The largest mean gap per token between the sampler's and the learner's log-probabilities.
    By default it follows the dtype and the model family."""
    max_bad_steps: PositiveInt = 3
    """Stop after this many steps in a row with no usable episode or a non-finite gradient."""
    sweep: str | None = None
    """The name that trackers group this run under. A sweep sets it."""

    free_on_resume = frozenset(
        {"dir", "steps", "epochs", "save_every", "keep_last", "keep_best", "eval_every"}
        | {"eval_at_start", "export", "preflight_tolerance", "max_bad_steps", "sweep"}
    )


class TrainOptions(Options):
    """For `train`, `check` and each stage of `demo`."""

    algo: SerializeAsAny[AlgoOptions]
    loss: SerializeAsAny[LossOptions]
    model: SerializeAsAny[ModelOptions]
    data: SerializeAsAny[DataOptions]
    env: SerializeAsAny[EnvOptions]
    reward: dict[str, SerializeAsAny[RewardOptions]]
    learner: SerializeAsAny[LearnerOptions]
    sampler: SerializeAsAny[SamplerOptions]
    cluster: SerializeAsAny[ClusterOptions]
    logger: dict[str, SerializeAsAny[LoggerOptions]] = {}
    optim: OptimOptions = OptimOptions()
    run: RunOptions = RunOptions()

    free_on_resume = frozenset({"logger"})

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        algo, loss = self.algo, self.loss
        if loss.source != algo.source:
            raise ValueError(
                f"loss={loss.plugin} is for {loss.source}, but algo={algo.plugin} trains on "
                f"{algo.source}. Leave `loss` out to get {algo.default_loss}."
            )
        if not isinstance(self.sampler, LocalSamplerOptions):
            raise ValueError(f"sampler={self.sampler.plugin} is for eval only. Use sampler=torch.")
        if algo.updates_per_step > algo.prompts_per_step:
            raise ValueError(
                f"algo.updates_per_step={algo.updates_per_step} is more than "
                f"algo.prompts_per_step={algo.prompts_per_step}; each update needs a prompt."
            )
        if algo.source == "rollouts" and self.sampler.temperature == 0:
            raise ValueError(
                "sampler.temperature=0 gives a group equal replies and nothing to learn from. "
                "Use a value above 0."
            )
        if self.reward and not any(reward.weight for reward in self.reward.values()):
            raise ValueError("Every reward's weight is 0. Give one a weight above 0.")
        return self


class WarmStartOptions(Options):
    # GRPO needs some right replies for every label, and room to improve. The step at which a tiny
    # model gets there depends on the seed and the data.
    accuracy: Fraction = 0.58
    """SFT ends once this share of 200 training rows is right."""


class DemoOptions(TrainOptions):
    """For `demo`."""

    warm_start: WarmStartOptions = WarmStartOptions()
