"""DPO and MPO: training on a chosen and a rejected reply to each prompt."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import PositiveFloat

from omni_rl.algos.options import AlgoOptions
from omni_rl.core.objective import KlPenalty, StepResult
from omni_rl.core.options import Fraction
from omni_rl.core.protocols import Algo, Loss, ShiftedLoss


class MpoOptions(AlgoOptions):
    """Mixed preference optimisation (Wang et al., 2024): DPO with a quality and an SFT term."""

    kl_coef: PositiveFloat = 0.1
    """DPO's beta: a reply's implicit reward is beta * log(policy / reference)."""
    reward_shift: float = 0.0
    """The initial shift, which the quality (BCO) term subtracts from each implicit reward."""
    reward_shift_momentum: Fraction = 0.99
    """The shift is a moving average of each update's mean implicit reward, with this momentum."""

    trains_on = "pairs"
    default_loss = "mpo"

    @property
    def kl_in_loss(self) -> KlPenalty:
        return KlPenalty(self.kl_coef)

    def build(self) -> Algo:
        return Mpo(self.reward_shift, self.reward_shift_momentum)


class DpoOptions(MpoOptions):
    """Direct preference optimisation (Rafailov et al., 2023)."""

    default_loss = "dpo"


class Mpo(Algo):
    """Keeps the reward shift on the driver, so that all ranks and micro-batches use one value."""

    def __init__(self, shift: float, momentum: float) -> None:
        self._shift, self._momentum = shift, momentum
        self._updates = 0

    def objective(self, loss: Loss) -> Loss:
        return loss.shifted(self._shift) if isinstance(loss, ShiftedLoss) else loss

    def observe(self, result: StepResult) -> Mapping[str, float]:
        if (reward := result.means.get("bco_rewards_mean")) is not None:
            self._shift = self._momentum * self._shift + (1 - self._momentum) * reward
            self._updates += 1
        return self.state()

    def state(self) -> Mapping[str, Any]:
        return {"reward_shift": self._shift, "reward_shift_updates": self._updates}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._shift, self._updates = state["reward_shift"], state["reward_shift_updates"]
