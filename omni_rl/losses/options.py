"""The built-in `loss` choices. Importing this does not import torch."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from omni_rl.core.objective import KlPenalty
from omni_rl.core.options import LossOptions
from omni_rl.core.protocols import Loss


class PolicyGradientOptions(LossOptions):
    """What the losses on rollouts share."""

    clip_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The ratio of the new policy to the old is clipped below at 1 - clip_low."""
    clip_high: PositiveFloat = 0.2
    """The ratio is clipped above at 1 + clip_high."""
    average: Literal["tokens", "sequences", "fixed_length"] = "tokens"
    """How token losses are averaged: over all tokens of the batch; per sequence, then over
    sequences; or as if every sequence had `fixed_length` tokens."""
    fixed_length: PositiveInt = 1024
    """Used when `average` is fixed_length."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of an entropy bonus."""
    kl_gradient: Literal["unbiased", "direct"] = "unbiased"
    """`unbiased` is the gradient of the KL divergence. `direct` differentiates k3 at the sampled
    tokens, as the GRPO paper does; with k1 and k2 it is the same as `unbiased`."""
    importance_cap: PositiveFloat | None = None
    """Weight each token by min(learner / sampler probability, cap). null is no weighting, or
    a cap of 2 with `algo.lag=1`."""


class ClippedLossOptions(PolicyGradientOptions):
    """PPO's clipped objective, as GRPO uses it."""

    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Dual-clip PPO: cap the ratio at this where the advantage is negative; null for no cap."""
    ratio: Literal["token", "sequence"] = "token"
    """Each token's own ratio, or its sequence's geometric mean, as in GSPO."""

    def build(self, kl: KlPenalty) -> Loss:
        from omni_rl.losses.policy_gradient import ClippedLoss

        return ClippedLoss(self, kl)


class CispoLossOptions(PolicyGradientOptions):
    """CISPO: REINFORCE weighted by the detached, clipped ratio, so clipped tokens still learn."""

    clip_low: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The weight is clipped below at 1 - clip_low."""
    clip_high: PositiveFloat = 4.0
    """The weight is clipped above at 1 + clip_high."""

    def build(self, kl: KlPenalty) -> Loss:
        from omni_rl.losses.policy_gradient import CispoLoss

        return CispoLoss(self, kl)


class NllLossOptions(LossOptions):
    """The negative log-likelihood of the reference reply, per token."""

    trains_on = "demonstrations"

    def build(self, kl: KlPenalty) -> Loss:
        from omni_rl.losses.supervised import NllLoss

        return NllLoss()


class MpoLossOptions(LossOptions):
    """A weighted sum of a preference (DPO), a quality (BCO) and a generation (SFT) term."""

    preference_weight: NonNegativeFloat = 0.8
    """The weight of -log sigmoid(chosen reward - rejected reward)."""
    bco_weight: NonNegativeFloat = 0.2
    """The weight of -log sigmoid(chosen reward - shift) - log sigmoid(shift - rejected reward)."""
    sft_weight: NonNegativeFloat = 1.0
    """The weight of the chosen reply's negative log-likelihood."""
    preference_average: bool = False
    """In the preference term, average a reply's tokens instead of adding them."""
    bco_average: bool = False
    """In the quality term, average a reply's tokens instead of adding them."""
    sft_average: bool = True
    """In the SFT term, average a reply's tokens. A sum would outweigh the other terms."""

    trains_on = "pairs"

    def build(self, kl: KlPenalty) -> Loss:
        from omni_rl.losses.supervised import PreferenceLoss

        return PreferenceLoss(self, kl.coef)


class DpoLossOptions(MpoLossOptions):
    """The preference term alone. The others are still logged."""

    preference_weight: NonNegativeFloat = 1.0
    """The weight of -log sigmoid(chosen reward - rejected reward)."""
    bco_weight: NonNegativeFloat = 0.0
    """The weight of MPO's quality (BCO) term."""
    sft_weight: NonNegativeFloat = 0.0
    """The weight of the chosen reply's negative log-likelihood."""
