"""Stops that must cost no prompt and no validation."""

import os
import signal
from collections import Counter

import pytest

from omni_rl.engine.storage.checkpoints import Checkpoints
from omni_rl.engine.train import validator
from omni_rl.learners.torch_learner import TorchLearner
from tests.support.runs import assert_same_run, at_step, lines, train


@pytest.fixture
def model(tiny, test_rewards):
    return tiny("qwen2_5_omni")


def test_a_signal_cuts_the_last_validation_short_and_a_resume_makes_it_up(
    model, tmp_path, monkeypatch
):
    more, chunks = ("algo=sft", "run.steps=1"), []
    supervised_examples = validator.supervised_examples

    def interrupted(chunk):
        chunks.append(chunk)
        os.kill(os.getpid(), signal.SIGUSR2)
        return supervised_examples(chunk)

    monkeypatch.setattr(validator, "_CHUNK", 2)
    whole = train(model, tmp_path / "whole", *more)
    with monkeypatch.context() as patch:
        patch.setattr(validator, "supervised_examples", interrupted)
        run = train(model, tmp_path / "run", *more, status=128 + signal.SIGUSR2)
    asked = {row.task.id for chunk in chunks for row in chunk}  # as heard, and in each control
    assert len(asked) == 2 and Checkpoints(run).steps() == [1]
    assert_same_run(train(model, run, *more), whole)
    resumed = Checkpoints(run).latest()
    assert resumed.score == Checkpoints(whole).latest().score is not None and not resumed.unlogged


def test_each_prompt_is_trained_on_once_across_two_stops(model, tmp_path, monkeypatch):
    more = ("data.rows=32", "run.epochs=1", "algo.prompts_per_step=8", "algo.group_size=2")
    more += ("reward=[uneven]", "data.validation_size=0", "run.export=false")
    trained, train_step = Counter(), TorchLearner.train_step

    def spy(self, examples, *rest):
        trained.update(example.group for example in examples)
        return train_step(self, examples, *rest)

    monkeypatch.setattr(TorchLearner, "train_step", spy)
    for step in (1, 3):
        at_step(monkeypatch, step, lambda: os.kill(os.getpid(), signal.SIGTERM))
        train(model, tmp_path, *more, status=128 + signal.SIGTERM)
    logged = Counter(x["task_id"] for x in lines(train(model, tmp_path, *more) / "rollouts.jsonl"))
    assert trained == logged == {f"train-{number}": 2 for number in range(32)}
