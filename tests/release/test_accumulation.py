"""Every built-in loss has one gradient, however its batch is cut into passes and ranks."""

from dataclasses import replace

import numpy as np
import pytest

from omni_rl import LearnerSetup
from omni_rl.config import compose
from omni_rl.learners.micro_batches import micro_batches
from omni_rl.learners.options import TorchLearnerOptions
from omni_rl.testing import LearnerContract, conversations, examples_of
from omni_rl.testing.learner import _PROBE, relative_error
from tests.support.ranks import Ranks

ALGOS = ("grpo", "dapo", "dr_grpo", "gspo", "rloo", "cispo", "sft", "dpo", "mpo")
LENGTHS = (9, 16, 10, 15, 11, 14, 12, 13)  # each two have 25 tokens


@pytest.fixture(scope="module")
def ranks():
    yield (pool := Ranks(2))
    pool.close()


@pytest.mark.parametrize("algo", ALGOS)
def test_eight_uneven_answers_in_one_four_or_eight_passes_and_on_two_ranks(tiny, ranks, algo):
    model, chance = tiny("qwen2_5_omni"), np.random.default_rng(0)
    options = compose("train", [f"algo={algo}", "model=tiny_omni", "data=sounds"])
    loss, is_paired = options.loss.build(options.algo.kl_in_loss), options.algo.trains_on == "pairs"
    setup = LearnerSetup(model, _PROBE, needs_reference=False, seed=0)
    batch = examples_of(model, {"short": conversations(model)["short"]}, LENGTHS)
    for index, own in enumerate(TorchLearnerOptions().build(setup).logprobs(batch)):
        old, sampled, reference = (own + chance.normal(0, 0.1, len(own)) for _ in range(3))
        columns = {"sampler_logprobs": sampled, "columns": {"old": old, "reference": reference}}
        pair = {"chosen": index % 2 == 0, "episode": index // 2} if is_paired else {}
        batch[index] = replace(batch[index], **columns, **pair)

    budgets = (4096, len(batch[0].prompt) + 25, 1)
    assert [len(micro_batches(batch, n)) for n in budgets] == [1, 4, 4 if is_paired else 8]
    learners = [TorchLearnerOptions(micro_batch_tokens=n).build(setup) for n in budgets]
    learners.append(ranks.learner(TorchLearnerOptions(), setup))
    (first, expected), *others = (
        LearnerContract().gradients(each, batch, loss) for each in learners
    )
    assert first.grad_norm > 0
    for result, found in others:
        assert result.grad_norm == pytest.approx(first.grad_norm, rel=1e-4)
        assert relative_error(found, expected) < 1e-4
