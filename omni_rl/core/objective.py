"""What a loss is given and what it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeVar

import numpy as np

from omni_rl.core.types import Example, Floats

if TYPE_CHECKING:
    from torch import Tensor

Denominator: TypeAlias = Literal["tokens", "sequences", "pairs"]
# The columns to compute besides the policy's log-probabilities: `old`, `reference`, `entropy`, or
# the name of a `ColumnProvider` that the algorithm brings.
Needs: TypeAlias = frozenset[str]
KlEstimator: TypeAlias = Literal["k1", "k2", "k3"]
Values = TypeVar("Values", Floats, "Tensor")


@dataclass(frozen=True)
class KlPenalty:
    """The algorithm's pull towards the reference model, for the loss to apply."""

    coef: float = 0.0
    estimator: KlEstimator = "k3"

    def estimate(self, log_ratio: Values) -> Values:
        """KL(policy, reference) per sampled token, from log(reference / policy).

        The result is clipped, so that one unlikely token cannot swamp a mean. So it is a value
        to log: its gradient is 0 for the tokens that most need the pull.
        """
        d = log_ratio.clip(-20, 20)
        if self.estimator == "k1":
            return -d
        if self.estimator == "k2":
            return d * d / 2
        expm1 = np.expm1(d) if isinstance(d, np.ndarray) else d.expm1()
        return (expm1 - d).clip(None, 10)


@dataclass(frozen=True)
class LossInput:
    """One micro-batch of S sequences, their N targets end to end.

    A column that the loss did not ask for, or that the examples lack, is None.
    In pairs, sequence 2i is the chosen one and 2i + 1 the rejected one.
    """

    logprobs: Tensor  # [N], fp32, with gradient
    sequence: Tensor  # [N], the sequence that each target belongs to
    lengths: Tensor  # [S], targets per sequence
    advantages: Tensor | None = None  # [N]
    sampler_logprobs: Tensor | None = None  # [N]
    entropy: Tensor | None = None  # [N], nats, with gradient
    columns: Mapping[str, Tensor] = field(default_factory=dict)  # [N] each: `Example.columns`

    @property
    def old_logprobs(self) -> Tensor:
        """[N], before this step's updates. In a step's only update, these are `logprobs`."""
        return self.columns.get("old", self.logprobs.detach())

    @property
    def reference_logprobs(self) -> Tensor | None:
        """[N]."""
        return self.columns.get("reference")

    def sequence_sums(self, values: Tensor) -> Tensor:
        """[N] to [S]."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.sequence, values)

    def sequence_means(self, values: Tensor) -> Tensor:
        """[N] to [S]."""
        return self.sequence_sums(values) / self.lengths.clamp(min=1)


@dataclass(frozen=True)
class LossOutput:
    """Sums, never means: the learner divides by the whole batch's denominator."""

    total: Tensor
    sums: Mapping[str, Tensor] = field(default_factory=dict)  # logged over the same denominator


@dataclass(frozen=True)
class StepResult:
    """One optimizer update, added up over micro-batches and ranks."""

    loss: float
    grad_norm: float  # before clipping; if it is not finite, the update was skipped
    means: Mapping[str, float]  # the loss's named sums over the denominator
    logprob_gap: float | None = None  # mean |learner - sampler| per target


def count_denominator(examples: Sequence[Example], denominator: Denominator) -> int:
    if denominator == "tokens":
        return sum(example.target_count for example in examples)
    return len(examples) // 2 if denominator == "pairs" else len(examples)
