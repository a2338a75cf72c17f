"""A column that an algorithm provides, on its way to a loss."""

from dataclasses import dataclass

import numpy as np
import pytest

import omni_rl
from omni_rl import Algo, KlPenalty, LossOptions, LossOutput, UserError
from omni_rl.algos.sft import SftOptions
from omni_rl.config import compose
from omni_rl.testing import LossContract


class Halves:
    name = "weight"

    def __call__(self, examples):
        return [np.full(example.target_count, 0.5) for example in examples]


class Weighing(Algo):
    def column_providers(self):
        return [Halves()]


class WeighingOptions(SftOptions):
    def build(self):
        return Weighing()


@dataclass(frozen=True)
class WeightedNll:
    denominator = "tokens"
    needs = frozenset({"weight"})

    def __call__(self, batch):
        return LossOutput(-(batch.columns["weight"] * batch.logprobs).sum())


class WeightedNllOptions(LossOptions):
    trains_on = "demonstrations"

    def build(self, kl):
        return WeightedNll()


class TestWeightedNll(LossContract):
    @pytest.fixture
    def loss(self):
        return WeightedNllOptions().build(KlPenalty())


@pytest.fixture
def train(tiny, tmp_path):
    words = ["algo=sft", f"model.path={tiny('qwen2_5_omni').folder}", "data=sounds", "optim.lr=0"]
    words += ["run.steps=1", "run.export=false", "run.eval_at_start=false"]
    words += ["data.validation_size=2", "sampler.max_new_tokens=2"]

    def train(name, **parts):
        options = compose("train", [*words, f"run.dir={tmp_path / name}"])
        return omni_rl.train(options.model_copy(update=parts)).metrics[0]

    return train


def test_it_reaches_the_loss_in_training_and_validation(train):
    plain, halved = (
        train("plain"),
        train("halved", algo=WeighingOptions(), loss=WeightedNllOptions()),
    )
    for name in ("loss", "grad_norm", "val/loss"):
        assert halved[name] == pytest.approx(plain[name] / 2)


def test_a_need_that_nothing_provides_is_refused(train):
    with pytest.raises(UserError, match="needs the column weight"):
        train("refused", loss=WeightedNllOptions())
