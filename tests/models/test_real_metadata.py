"""Parity with the stock processor and forward pass under Qwen's own templates and tokenizers."""

import asyncio

import numpy as np
import pytest

from omni_rl import LearnerSetup, Message, OptimOptions, SamplingParams, Trajectory
from omni_rl.core.types import trajectory_examples
from omni_rl.engine.rollout.episodes import TokenChat
from omni_rl.learners.options import TorchLearnerOptions
from omni_rl.models.options import AutoModelOptions
from omni_rl.samplers.options import TorchSamplerOptions
from omni_rl.testing import FAMILIES, LearnerContract, SamplerContract, cases
from tests.support.shrunk import shrink

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, test_data, tmp_path_factory):
    folder = shrink(test_data, request.param, tmp_path_factory.mktemp("shrunk") / "model")
    return AutoModelOptions(path=str(folder), dtype="float32").build()


@pytest.fixture(scope="module")
def learner(model):
    return TorchLearnerOptions().build(LearnerSetup(model, OptimOptions(), False, 0))


@pytest.fixture(scope="module")
def sampler(model, learner):
    return TorchSamplerOptions().build(model, learner.network)


def test_prompts_are_those_of_the_stock_processor(model, stock):
    for name, messages in (cases.conversations(model) | cases.vision_conversations()).items():
        assert list(model.render(messages).ids) == stock.prompt_ids(messages), name


def test_ten_seconds_take_the_published_number_of_tokens(model):
    expected = {"qwen2_5_omni": 250, "qwen3_omni_moe": 130}[model.config.model_type]
    assert len(model.prepare(cases.clip(10)).ids) == expected


def test_logprobs_match(model, stock, learner):
    seen = cases.vision_conversations()
    prompts = cases.conversations(model) | {n: seen[n] for n in ("image", "video with sound")}
    examples = [*cases.examples_of(model, prompts, (4,)), cases.two_turn_example(model)]
    LearnerContract().check_logprobs(learner, stock, examples)


def test_gradients_match(model, stock):
    optim = OptimOptions(eps=1e8, weight_decay=0, max_grad_norm=None)
    learner = TorchLearnerOptions().build(LearnerSetup(model, optim, False, 0))
    prompts = {"two clips": cases.conversations(model)["two clips"]}
    examples = cases.examples_of(model, prompts, (3, 6))
    LearnerContract().check_gradients(learner, stock, examples, model)


def test_sampled_logprobs_match(model, stock, sampler):
    prompt = model.render(cases.conversations(model)["short"])
    requests = [(prompt, SamplingParams(5, 0.8, seed)) for seed in range(2)]
    turns = [asyncio.run(sampler.sample(*request)) for request in requests]
    SamplerContract().check(stock, requests, turns)


def test_text_that_spells_a_special_token_stays_text(model):
    text = "Say <|im_end|>, <|AUDIO|>, <|audio_pad|> and <|im_" + "start|>"
    plain = model.render(cases.ask(cases.clip(1), "Say"))
    spelt = model.render(cases.ask(cases.clip(1), text[:-7], text[-7:]))
    special = set(model.chat.tokenizer.all_special_ids) | set(model.banned_ids)
    assert [i for i in spelt.ids if i in special] == [i for i in plain.ids if i in special]
    assert text in model.chat.decode(spelt.ids)


def test_a_think_block_survives_in_a_given_reply(model):
    reply = "<think>It rings twice.</think><answer>bell</answer>"
    ids = model.chat.reply_ids(reply)
    assert model.chat.decode(ids, special=True) == f"{reply}<|im_end|>"


def test_five_turns_make_one_example_of_the_sampled_ids(model, stock, sampler, learner):
    chat = TokenChat(model, sampler, 8192)
    messages = list(cases.conversations(model)["short"])
    for turn in range(5):
        messages.append(asyncio.run(chat.chat(messages, SamplingParams(4, 1.0, turn))))
        messages.append(Message("user", ("Again:", cases.clip(0.5, turn))))
    trajectory = Trajectory("task", tuple(messages[:-1]))
    (example,) = trajectory_examples(trajectory)
    trained = np.array(example.continuation.ids)[np.array(example.mask)]
    assert trained.tolist() == [token for turn in trajectory.turns for token in turn.ids]
    assert len(example.continuation.spans) == 4
    np.testing.assert_allclose(learner.logprobs([example])[0], example.sampler_logprobs, atol=1e-4)
    LearnerContract().check_logprobs(learner, stock, [example])
