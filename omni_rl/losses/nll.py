"""The loss of supervised fine-tuning."""

from __future__ import annotations

from omni_rl.core.objective import Denominator, LossInput, LossOutput, Needs


class NllLoss:
    denominator: Denominator = "tokens"
    needs: Needs = frozenset()

    def __call__(self, batch: LossInput) -> LossOutput:
        return LossOutput(-batch.logprobs.sum())
