"""`loss=weighted_nll`."""

from dataclasses import dataclass

from pydantic import NonNegativeFloat

from omni_rl import (
    Denominator,
    KlPenalty,
    Loss,
    LossInput,
    LossOptions,
    LossOutput,
    Needs,
    UserError,
)


class WeightedNllOptions(LossOptions):
    """Each token's negative log-likelihood times its advantage."""

    focus: NonNegativeFloat = 0.0
    """Also weight each token by (1 - its probability) to this power."""

    def build(self, kl: KlPenalty) -> Loss:
        if kl.coef:
            raise UserError("loss=weighted_nll has no KL term. Set algo.kl_coef=0.")
        return WeightedNll(self.focus)


@dataclass(frozen=True)
class WeightedNll:
    focus: float
    denominator: Denominator = "tokens"
    needs: Needs = frozenset()

    def __call__(self, batch: LossInput) -> LossOutput:
        assert batch.advantages is not None
        weights = batch.advantages * (1 - batch.logprobs.detach().exp()) ** self.focus
        return LossOutput(-(weights * batch.logprobs).sum(), {"nll": -batch.logprobs.sum()})
