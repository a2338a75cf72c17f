"""Each preset's loss against its paper's objective, written out one token at a time."""

from dataclasses import replace

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from omni_rl import KlPenalty
from omni_rl.config import compose
from omni_rl.losses.options import CispoLossOptions, ClippedLossOptions
from omni_rl.testing import LossContract
from omni_rl.testing.loss import random_input

LENGTHS = [3, 1, 8, 2, 5, 13]


def loss_of(*words):
    given = ["model=tiny_omni", "data=sounds", "sampler.max_new_tokens=20", *words]
    options = compose("train", given)
    return options.loss.build(options.algo.kl_in_loss)


def replies(batch):
    """For each reply its advantage, and for each token (new, old, reference, sampler, entropy)."""
    columns = (batch.logprobs, batch.old_logprobs, batch.reference_logprobs)
    tokens = torch.stack([*columns, batch.sampler_logprobs, batch.entropy], dim=1)
    return list(
        zip([a[0] for a in batch.advantages.split(LENGTHS)], tokens.split(LENGTHS), strict=True)
    )


def ppo(ratio, advantage, low, high):
    return min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def k3(new, reference):
    return (reference - new).exp() - (reference - new) - 1


def deepseek_grpo(group):
    """Shao et al. (2024), equations 3 and 4."""
    return sum(
        sum(ppo((t[0] - t[1]).exp(), a, 0.2, 0.2) - 0.04 * k3(t[0], t[2]) for t in o) / len(o)
        for a, o in group
    ) / len(group)


def recipe_grpo(group):
    """Token-level, with truncated importance sampling, and the KL term's score function."""
    return sum(
        min((t[1] - t[3]).exp().detach(), 2) * ppo((t[0] - t[1]).exp(), a, 0.2, 0.2)
        - 0.01 * (t[0] - t[0].detach()).exp() * k3(t[0], t[2])
        for a, o in group
        for t in o
    ) / sum(LENGTHS)


def dapo(group):
    """Yu et al. (2025), equation 8."""
    return sum(ppo((t[0] - t[1]).exp(), a, 0.2, 0.28) for a, o in group for t in o) / sum(LENGTHS)


def dr_grpo(group):
    """Liu et al. (2025), with the generation budget as the constant."""
    return sum(ppo((t[0] - t[1]).exp(), a, 0.2, 0.2) for a, o in group for t in o) / 20 / len(group)


def gspo(group):
    """Zheng et al. (2025), equations 5 and 7."""
    ratios = [(o[:, 0].sum() - o[:, 1].sum()).exp() ** (1 / len(o)) for _, o in group]
    return sum(ppo(s, a, 3e-4, 4e-4) for s, (a, _) in zip(ratios, group, strict=True)) / len(group)


def cispo(group):
    """MiniMax (2025), equations 4 and 5."""
    return sum(
        (t[0] - t[1]).exp().clamp(max=2).detach() * a * t[0] for a, o in group for t in o
    ) / sum(LENGTHS)


def dual_clip_with_entropy(group):
    """Ye et al. (2020), equation 5."""
    gains = [(ppo((t[0] - t[1]).exp(), a, 0.2, 0.2), a, t[4]) for a, o in group for t in o]
    return sum((max(g, 1.3 * a) if a < 0 else g) + 0.1 * h for g, a, h in gains) / sum(LENGTHS)


CASES = {
    deepseek_grpo: "algo.kl_coef=0.04 loss.average=sequences loss.kl_gradient=direct",
    recipe_grpo: "loss.importance_cap=2",
    dapo: "algo=dapo",
    dr_grpo: "algo=dr_grpo",
    gspo: "algo=gspo",
    cispo: "algo=cispo loss.clip_high=1",
    dual_clip_with_entropy: "algo.kl_coef=0 loss.dual_clip=1.3 loss.entropy_coef=0.1",
}


def mean_loss(loss, batch):
    return loss(batch).total / (sum(LENGTHS) if loss.denominator == "tokens" else len(LENGTHS))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("objective", CASES, ids=lambda function: function.__name__)
def test_value_and_gradient_are_the_paper_s(objective, seed):
    batch, loss = random_input(LENGTHS, seed), loss_of(*CASES[objective].split())
    values = [mean_loss(loss, batch), -objective(replies(batch))]
    torch.testing.assert_close(*values)
    inputs = (batch.logprobs, batch.entropy)
    torch.testing.assert_close(
        *(torch.autograd.grad(v, inputs, materialize_grads=True) for v in values)
    )


def test_rloo_has_the_gradient_of_reinforce_on_whole_replies():
    batch = random_input(LENGTHS)
    batch = replace(batch, columns={**batch.columns, "old": batch.logprobs.detach()})
    reinforce = sum(a * o[:, 0].sum() for a, o in replies(batch)) / len(LENGTHS)
    values = (mean_loss(loss_of("algo=rloo"), batch), -reinforce)
    torch.testing.assert_close(*(torch.autograd.grad(v, batch.logprobs) for v in values))


# The last two have a token beyond k3's clip, and beyond the log-ratio's.
POLICIES = [[0.3, -0.5, 1.0], [0.0, 0.2, -4.0], [1.0, -25.0, 0.0]]
REFERENCE = torch.tensor([0.2, 0.3, 0.5], dtype=torch.float64).log()


def expected_gradient(loss, logits):
    """Of the KL term alone, by the logits of one token."""
    logits = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    policy, expected = logits.log_softmax(0), 0
    for token in range(3):
        batch = replace(random_input([1]), advantages=torch.zeros(1), logprobs=policy[[token]])
        batch = replace(batch, columns={**batch.columns, "reference": REFERENCE[[token]]})
        expected += policy[token].exp().detach() * loss(batch).total
    return torch.autograd.grad(expected, logits)[0]


def divergence_gradient(logits):
    def divergence(logits):
        policy, reference = Categorical(logits=logits), Categorical(logits=REFERENCE)
        return kl_divergence(policy, reference)

    return torch.autograd.functional.jacobian(divergence, torch.tensor(logits).double())


@pytest.mark.parametrize("logits", POLICIES)
@pytest.mark.parametrize(
    "term", ["k1 unbiased", "k2 unbiased", "k3 unbiased", "k1 direct", "k2 direct"]
)
@pytest.mark.parametrize("options", [ClippedLossOptions, CispoLossOptions])
def test_in_expectation_the_kl_term_has_the_gradient_of_the_kl_divergence(options, term, logits):
    estimator, gradient = term.split()
    loss = options(kl_gradient=gradient).build(KlPenalty(1.0, estimator))
    found, exact = expected_gradient(loss, logits), divergence_gradient(logits)
    torch.testing.assert_close(found, exact, rtol=1e-5, atol=0)


def test_the_direct_gradient_of_k3_pulls_harder_on_a_rarer_token_up_to_a_bound():
    log_ratios = torch.tensor([-30.0, -1.0, 0.0, 1.0, 2.5, 5.0, 30.0], dtype=torch.float64)
    batch = replace(random_input([7]), advantages=torch.zeros(7))
    reference = batch.logprobs.detach() + log_ratios
    batch = replace(batch, columns={**batch.columns, "reference": reference})
    loss = ClippedLossOptions(kl_gradient="direct").build(KlPenalty(1.0, "k3"))
    (slopes,) = torch.autograd.grad(loss(batch).total, batch.logprobs)
    torch.testing.assert_close(slopes[:5], 1 - log_ratios[:5].exp())
    assert -13 < slopes[6] == slopes[5] < slopes[4]


def test_sft_is_the_cross_entropy():
    logits, targets = torch.randn(sum(LENGTHS), 9), torch.arange(sum(LENGTHS)) % 9
    logprobs = logits.log_softmax(1)[range(len(targets)), targets]
    found = mean_loss(loss_of("algo=sft"), replace(random_input(LENGTHS), logprobs=logprobs))
    torch.testing.assert_close(found, torch.nn.functional.cross_entropy(logits, targets))


class TestEveryLoss(LossContract):
    @pytest.fixture(params=[*CASES.values(), "algo=rloo", "algo=sft", "algo=dpo", "algo=mpo"])
    def loss(self, request):
        return loss_of(*request.param.split())
