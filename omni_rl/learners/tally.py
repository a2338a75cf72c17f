"""Adding up one update's loss over its micro-batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from omni_rl.core.objective import StepResult, count_denominator
from omni_rl.core.protocols import Loss
from omni_rl.core.types import Example
from omni_rl.learners.micro_batches import loss_input
from omni_rl.models.head import Scores

_LOSS, _GAP = "/loss", "/gap"  # no loss names a sum like this


@dataclass(frozen=True)
class Totals:
    """The counts of a whole optimizer batch, over all ranks."""

    denominator: int
    targets: int

    @classmethod
    def of(cls, examples: Sequence[Example], loss: Loss) -> Totals:
        return cls(
            count_denominator(examples, loss.denominator), count_denominator(examples, "tokens")
        )


class Tally:
    """`sums` stay on the device until the update is over, and can be added across ranks."""

    def __init__(self, loss: Loss, totals: Totals) -> None:
        self._loss, self._totals = loss, totals
        self.sums: dict[str, Tensor] = {}

    def add(self, examples: Sequence[Example], scores: Scores) -> Tensor:
        """A micro-batch's share of the batch's loss, to call backward on."""
        batch = loss_input(examples, scores)
        output = self._loss(batch)
        sums = {**output.sums, _LOSS: output.total}
        if batch.sampler_logprobs is not None:
            sums[_GAP] = (batch.old_logprobs - batch.sampler_logprobs).abs().sum()
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value.detach().double()
        return output.total / self._totals.denominator


def step_result(sums: Mapping[str, Tensor | float], totals: Totals, grad_norm: float) -> StepResult:
    means = {name: float(value) / totals.denominator for name, value in sums.items()}
    gap = float(sums[_GAP]) / totals.targets if means.pop(_GAP, None) is not None else None
    return StepResult(means.pop(_LOSS), grad_norm, means, gap)
