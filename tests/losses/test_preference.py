import math
from dataclasses import replace

import pytest
import torch

from omni_rl import KlPenalty, LossInput, StepResult
from omni_rl.algos.preference import MpoOptions
from omni_rl.losses.options import DpoLossOptions, MpoLossOptions
from omni_rl.testing.loss import random_input

POLICY = [[-0.5, -1], [-1, -2, -1.5], [-0.2, -0.4, -0.6, -0.8], [-1]]
REFERENCE = [[-1, -1.5], [-0.5, -1, -1], [-0.1, -0.3, -0.5, -0.6], [-1.5]]


def worked_batch():
    lengths = torch.tensor([len(reply) for reply in POLICY])
    new, reference = (torch.tensor([v for r in rows for v in r]) for rows in (POLICY, REFERENCE))
    return LossInput(
        new, torch.repeat_interleave(lengths), lengths, columns={"reference": reference}
    )


def step(algo, options, batch):
    output = algo.objective(options.build(KlPenalty(0.1)))(batch)
    pairs = len(batch.lengths) // 2
    means = {name: float(value) / pairs for name, value in output.sums.items()}
    result = StepResult(float(output.total) / pairs, 1.0, means)
    return {"loss": result.loss, **means, **algo.observe(result)}


@pytest.mark.parametrize(
    ("averaging", "expected"),
    [
        ({"sft_average": False}, (0.649376, 1.340971, 1.75, 2.537695, 0.049250)),
        ({}, (0.649376, 1.340971, 0.625, 1.412695, 0.049250)),
        (
            {"preference_average": True, "bco_average": True},
            (0.680700, 1.373847, 0.625, 1.444329, 0.049552),
        ),
    ],
)
def test_the_worked_example(averaging, expected):
    metrics = step(
        MpoOptions(reward_shift=0.05).build(), MpoLossOptions(**averaging), worked_batch()
    )
    names = ("preference_loss", "bco_loss", "sft_loss", "loss", "reward_shift")
    assert [metrics[name] for name in names] == pytest.approx(expected, abs=1e-6)
    assert metrics["reward_shift_updates"] == 1


def test_the_worked_example_s_metrics():
    metrics = step(MpoOptions().build(), MpoLossOptions(), worked_batch())
    names = [f"{bco}rewards_{side}_mean" for bco in ("", "bco_") for side in ("chosen", "rejected")]
    assert [metrics[name] for name in names] == pytest.approx(
        [0.25, -0.75, 0.025, -0.075], abs=1e-6
    )
    assert metrics["accuracy"] == 0.5


@pytest.mark.parametrize("fall, share", [(2.8, 0), (3, 0.5), (4, 1)])
def test_the_share_of_unlikely_chosen_replies_counts_nats_a_token(fall, share):
    batch = worked_batch()  # its chosen replies are 0.5 above and 0.125 below the reference
    fallen = replace(batch, logprobs=batch.logprobs - fall)
    assert step(MpoOptions().build(), DpoLossOptions(), fallen)["unlikely_chosen"] == share


def test_with_the_policy_equal_to_the_reference():
    batch = worked_batch()
    batch = replace(batch, columns={"reference": batch.logprobs})
    metrics = step(MpoOptions().build(), MpoLossOptions(), batch)
    found = (metrics["preference_loss"], metrics["bco_loss"], metrics["accuracy"])
    assert found == pytest.approx((math.log(2), 2 * math.log(2), 0))


def test_the_shift_moves_by_the_mean_over_all_replies():
    algo = MpoOptions(reward_shift=1, reward_shift_momentum=0.5).build()
    result = StepResult(0, 1, {"bco_rewards_mean": (-2 - 8) / (1 + 3)})
    assert algo.observe(result)["reward_shift"] == -0.75


@pytest.mark.parametrize(
    ("options", "weights"), [(MpoLossOptions(), (0.8, 0.2, 1)), (DpoLossOptions(), (1, 0, 0))]
)
def test_value_and_gradient_are_the_paper_s(options, weights):
    """Wang et al. (2024), equations 1 to 8; the first term is Rafailov et al.'s equation 7."""
    lengths, beta, delta = [3, 1, 8, 2, 5, 13], 0.3, 0.2
    batch = random_input(lengths)
    policy = [reply.sum().exp() for reply in batch.logprobs.split(lengths)]
    reference = [reply.sum().exp() for reply in batch.reference_logprobs.split(lengths)]
    reward = [beta * (p / r).log() for p, r in zip(policy, reference, strict=True)]
    expected = sum(
        -weights[0] * (reward[c] - reward[c + 1]).sigmoid().log()
        - weights[1] * ((reward[c] - delta).sigmoid() * (delta - reward[c + 1]).sigmoid()).log()
        - weights[2] * policy[c].log() / lengths[c]
        for c in (0, 2, 4)
    )
    found = options.build(KlPenalty(beta)).shifted(delta)(batch).total
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v, batch.logprobs) for v in (found, expected)))
