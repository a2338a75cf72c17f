import asyncio
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from omni_rl.backend import LearnerSetup, LocalSamplerOptions
from omni_rl.cli.main import main
from omni_rl.config import compose
from omni_rl.core.errors import UserError
from omni_rl.core.options import OptimOptions
from omni_rl.core.types import (
    NO_ROUTE,
    Message,
    Prompt,
    SamplingParams,
    Trajectory,
    Turn,
    trajectory_examples,
    turn_example,
)
from omni_rl.engine.rollout.episodes import TokenChat
from omni_rl.learners.options import TorchLearnerOptions
from omni_rl.learners.torch_learner import TorchLearner
from omni_rl.samplers.options import TorchSamplerOptions
from omni_rl.samplers.routes import turn_routes
from omni_rl.testing import FAMILIES, conversations
from tests.support.replay_checks import check_replay
from tests.support.runs import assert_same_run, train, words

DENSE, MOE = FAMILIES


def sample(sampler, requests):
    async def together():
        return await asyncio.gather(*(sampler.sample(*request) for request in requests))

    return asyncio.run(together())


def watch_experts(network):
    """By layer, what its experts are given in each pass: [tokens, experts per token]."""
    seen = defaultdict(list)
    for number, layer in enumerate(network.module.model.layers):
        layer.mlp.experts.register_forward_pre_hook(
            lambda _, given, passes=seen[number]: passes.append(given[1].sort().values.numpy())
        )
    return seen


def by_token(seen):
    joined = np.stack([np.concatenate(passes) for passes in seen.values()], axis=1)
    for passes in seen.values():
        passes.clear()
    return joined


@pytest.mark.parametrize("recomputes", [False, True])
def test_values_and_gradients_are_those_of_stock_transformers_with_the_same_experts(
    tiny, recomputes
):
    options = TorchLearnerOptions(activation_checkpointing=recomputes, micro_batch_tokens=100)
    check_replay(options.build, tiny(MOE))


def test_in_bf16_the_experts_agree_on_every_token_only_with_replay(tiny):
    model = tiny(MOE, dtype="bfloat16")
    sampler = TorchSamplerOptions().with_routes().build(model)
    learner = TorchLearnerOptions().build(LearnerSetup(model, OptimOptions(), False, 0))
    of_sampler, of_learner = watch_experts(sampler.network), watch_experts(learner.network)
    differing = 0
    for seed, messages in enumerate(conversations(model).values()):
        (turn,) = sample(sampler, [(model.render(messages), SamplingParams(64, 1.0, seed))])
        sampled, example = by_token(of_sampler), turn_example(turn, "")
        learner.logprobs([example])
        np.testing.assert_array_equal(by_token(of_learner), sampled)
        learner.logprobs([replace(example, routes=None)])
        differing += (by_token(of_learner) != sampled).sum()
    assert differing


def test_each_reply_of_a_batch_and_each_turn_gets_its_own_routes(tiny):
    """In fp32 the routers agree, so the recorded routes are those that the learner would choose."""
    model = tiny(MOE)
    sampler = TorchSamplerOptions().with_routes().build(model)
    prompts = [model.render(conversations(model)[name]) for name in ("short", "text")]
    requests = [(p, SamplingParams(n, 1.0, n)) for p in prompts for n in (1, 9, 3, 14)]
    turns = sample(sampler, requests)
    history = turns[1].prompt + Prompt(turns[1].ids) + prompts[0]
    (second,) = sample(sampler, [(history, SamplingParams(5))])
    messages = tuple(Message("assistant", ("",), turn) for turn in (turns[1], second))
    (merged,) = trajectory_examples(Trajectory("", messages))

    learner = TorchLearnerOptions().build(LearnerSetup(model, OptimOptions(), False, 0))
    seen = watch_experts(learner.network)
    for example in (merged, *(turn_example(turn, "") for turn in turns)):
        learner.logprobs([replace(example, routes=None)])
        recorded = np.concatenate([example.routes.prompt, example.routes.continuation])
        np.testing.assert_array_equal(np.sort(recorded), by_token(seen))
    assert turns[0].routes.prompt is turns[1].routes.prompt


@pytest.mark.parametrize("rows", [2, 4, 5])
def test_an_engine_s_routes_are_cut_or_padded_to_the_inputs(rows):
    turn = Turn(Prompt((7, 8, 9)), (1, 2), (0.0, 0.0), 1.0, 0)
    routes = turn_routes(turn, np.arange(200, 200 + rows, dtype=np.uint8).reshape(-1, 1, 1))
    found = routes.prompt.ravel().tolist(), routes.continuation.ravel().tolist()
    assert found == (([200, 201, NO_ROUTE], [NO_ROUTE]) if rows == 2 else ([200, 201, 202], [203]))


@pytest.mark.slow
def test_a_run_replays_every_example_and_resumes_exactly(tiny, tmp_path, monkeypatch, test_rewards):
    trained, step = [], TorchLearner.train_step

    def watched(self, examples, *others):
        trained.extend(examples)
        return step(self, examples, *others)

    monkeypatch.setattr(TorchLearner, "train_step", watched)
    given = ("learner.router_replay=true", "algo.lag=1", "model.dtype=bfloat16", "run.eval_every=1")
    whole = train(tiny(MOE), tmp_path / "whole", *given, "run.steps=3")
    for steps in (1, 3):
        resumed = train(tiny(MOE), tmp_path / "resumed", *given, f"run.steps={steps}")
    assert trained and all(example.routes for example in trained)
    assert_same_run(whole, resumed)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("recipe=audiomcq_30b", "expert_parallel=8 is more than sampler.tensor_parallel=4"),
        (
            "data=sounds sampler=vllm sampler.engine_args.enable_prefix_caching=false",
            "enable_prefix_caching=False",
        ),
        ("data=sounds algo=sft", "algo=sft samples nothing"),
    ],
)
def test_a_layout_that_cannot_replay_is_refused(given, message):
    with pytest.raises(UserError, match=message):
        compose("train", [*given.split(), "learner.router_replay=true"])


def test_a_dense_model_and_another_package_s_sampler_are_refused(
    tiny, tmp_path, capsys, test_rewards
):
    assert main(words(tiny(DENSE), tmp_path, "learner.router_replay=true")) == 2
    assert "is a qwen2_5_omni" in " ".join(capsys.readouterr().err.split())

    class Other(LocalSamplerOptions):
        build = TorchSamplerOptions.build

    with pytest.raises(UserError, match="sampler=other does not report its experts"):
        Other(plugin="other").with_routes()


def test_a_stop_text_cuts_the_routes_with_the_ids(tiny):
    model, messages = tiny(MOE), [Message("user", ("Go on.",))]
    sampler = TorchSamplerOptions().with_routes().build(model)

    class RunsPast:
        async def sample(self, prompt, params):
            return await sampler.sample(prompt, replace(params, stop=()))

    def reply(*stop):
        params = SamplingParams(12, 1.0, 0, stop=stop)
        return asyncio.run(TokenChat(model, RunsPast(), 99).chat(messages, params)).turn

    whole = reply()
    cut = reply(model.chat.decode(whole.ids[:6]))
    assert 1 < len(cut.ids) < len(whole.ids)
    routes = whole.routes.continuation[: len(cut.ids) - 1]
    np.testing.assert_array_equal(cut.routes.continuation, routes)
    learner = TorchLearnerOptions().build(LearnerSetup(model, OptimOptions(), False, 0))
    np.testing.assert_allclose(
        learner.logprobs([turn_example(cut, "")])[0], cut.logprobs, atol=1e-4
    )
