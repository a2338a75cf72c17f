"""The losses on a data set's own replies: SFT's, and MPO's, of which DPO is the first term."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from omni_rl.core.objective import Denominator, LossInput, LossOutput, Needs
from omni_rl.losses.options import MpoLossOptions

_UNLIKELY = -3.0  # nats a token against the reference, which is a twentieth of the probability


class NllLoss:
    denominator: Denominator = "tokens"
    needs: Needs = frozenset()

    def __call__(self, batch: LossInput) -> LossOutput:
        return LossOutput(-batch.logprobs.sum())


@dataclass(frozen=True)
class PreferenceLoss:
    options: MpoLossOptions
    beta: float
    shift: float = 0.0
    denominator: Denominator = "pairs"
    needs: Needs = frozenset({"reference"})

    def shifted(self, shift: float) -> Self:
        return replace(self, shift=shift)

    def __call__(self, batch: LossInput) -> LossOutput:
        assert batch.reference_logprobs is not None
        options, log_ratios = self.options, batch.logprobs - batch.reference_logprobs
        chosen, rejected = _by_pair(batch, log_ratios, options.preference_average)
        good, bad = _by_pair(batch, self.beta * log_ratios, options.bco_average)
        likelihood, _ = _by_pair(batch, batch.logprobs, options.sft_average)
        drift, _ = _by_pair(batch, log_ratios, average=True)
        terms = {
            "preference_loss": -F.logsigmoid(self.beta * (chosen - rejected)),
            "bco_loss": -F.logsigmoid(good - self.shift) - F.logsigmoid(self.shift - bad),
            "sft_loss": -likelihood,
            "accuracy": (chosen > rejected).float(),
            "unlikely_chosen": (drift < _UNLIKELY).float(),
            "rewards_chosen_mean": chosen,
            "rewards_rejected_mean": rejected,
            "bco_rewards_chosen_mean": good,
            "bco_rewards_rejected_mean": bad,
            "bco_rewards_mean": (good + bad) / 2,
        }
        sums = {name: values.sum() for name, values in terms.items()}
        total = (
            options.preference_weight * sums["preference_loss"]
            + options.bco_weight * sums["bco_loss"]
            + options.sft_weight * sums["sft_loss"]
        )
        return LossOutput(total, sums)


def _by_pair(batch: LossInput, values: Tensor, average: bool) -> tuple[Tensor, Tensor]:
    """Reduce per-token `values` [N] per reply, into chosen [pairs] and rejected [pairs]."""
    replies = batch.sequence_means(values) if average else batch.sequence_sums(values)
    return replies[::2], replies[1::2]
