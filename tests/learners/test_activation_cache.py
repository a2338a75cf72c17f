import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from omni_rl import LearnerSetup, OptimOptions, SamplingParams
from omni_rl.config import compose
from omni_rl.core.objective import KlPenalty
from omni_rl.core.options import LoraOptions
from omni_rl.core.types import turn_example
from omni_rl.engine.commands.sharing import shares_activations
from omni_rl.learners.options import TorchLearnerOptions
from omni_rl.losses.options import ClippedLossOptions
from omni_rl.models.activations import ActivationCache
from omni_rl.samplers.options import TorchSamplerOptions
from omni_rl.testing import FAMILIES, LearnerContract, cases
from omni_rl.testing.learner import ProbeLoss
from omni_rl.testing.stock import stock_of
from tests.support.runs import lines, train, words

DENSE, MOE = FAMILIES
PROBE = OptimOptions(eps=1e8, weight_decay=0, max_grad_norm=None)  # an update shows the gradient


@pytest.fixture(autouse=True)
def unwritten_memory_holds_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def workers(model, sampler=None, optim=PROBE, **options):
    learner = TorchLearnerOptions(**options).build(LearnerSetup(model, optim, True, 0))
    return learner, TorchSamplerOptions(**sampler or {}).build(model, learner.network)


def rollouts(sampler, model, keep=True):
    """Two groups whose replies end at different times, so that rows leave the batch."""
    prompts = [model.render(cases.ask(cases.clip(0.5 + n, seed=n))) for n in range(2)]
    requests = [
        (prompt, SamplingParams(tokens, 0.7, tokens, keep_activations=keep))
        for prompt in prompts
        for tokens in (7, 1, 4)
    ]

    async def together():
        return await asyncio.gather(*(sampler.sample(*request) for request in requests))

    examples = [turn_example(t, str(n // 3)) for n, t in enumerate(asyncio.run(together()))]
    draws = np.random.default_rng(0)
    return [replace(e, advantages=draws.normal(size=e.target_count)) for e in examples]


def computed_rows(learner, examples, monkeypatch):
    """How many tokens the first MLP's last product is computed for, in a training pass."""
    layer = learner.network.model.decoder(learner.network.module).layers[0]
    weight = (layer.mlp.down_proj if hasattr(layer, "mlp") else layer.fc2).weight
    rows, linear = [], F.linear

    def counted(inputs, given, bias=None):
        rows.append(inputs.shape[-2] * (given is weight))
        return linear(inputs, given, bias)

    with monkeypatch.context() as patch:
        patch.setattr(F, "linear", counted)
        patch.setattr(learner.network, "forget_activations", lambda: None)
        patch.setattr(learner._optimizer._adam, "step", lambda: None)
        learner.train_step(examples, ProbeLoss(), 0.0)
    return sum(rows)


def tokens_of(examples):
    prompts = {example.prompt for example in examples}
    return sum(map(len, prompts)) + sum(len(e.continuation) - 1 for e in examples)


@pytest.mark.parametrize(
    ("family", "sampler", "learner"),
    [
        (DENSE, {}, {}),
        (DENSE, {"max_batch": 2}, {"activation_checkpointing": True, "micro_batch_tokens": 30}),
        ("whisper", {}, {}),
        ("qwen2_audio", {}, {}),
    ],
)
def test_nothing_is_computed_again_and_gradients_match_transformers(
    tiny, family, sampler, learner, monkeypatch
):
    model = tiny(family)
    learner, sampler = workers(model, sampler, **learner)
    examples = rollouts(sampler, model)
    assert computed_rows(learner, examples, monkeypatch) == 0
    LearnerContract().check_gradients(learner, stock_of(model), examples, model)


def test_tokens_beyond_the_budget_and_other_replies_are_computed(tiny, monkeypatch):
    model = tiny(DENSE)
    learner, sampler = workers(model)
    examples = rollouts(sampler, model)
    config = model.text_config
    keys = config.hidden_size // config.num_attention_heads * config.num_key_value_heads
    attention = 2 * config.hidden_size + 2 * keys
    layer = attention + config.hidden_size + 2 * config.intermediate_size
    token_bytes = 4 * (config.num_hidden_layers * layer - attention)
    prompts = len(examples[0].prompt) + len(examples[3].prompt)
    room = (prompts + 5.5) * token_bytes  # and one decoding pass of 4
    learner, sampler = workers(model, {"activation_cache_gb": room / 1e9})
    examples = rollouts(sampler, model)
    examples += cases.examples_of(model, {"other": cases.ask("Why?")}, (3,))
    assert computed_rows(learner, examples, monkeypatch) == tokens_of(examples) - prompts - 4
    LearnerContract().check_gradients(learner, stock_of(model), examples, model)


def test_adapters_get_the_same_update_and_the_reference_stays_the_base_model(tiny, monkeypatch):
    model, results = tiny(DENSE), []
    for keep in (False, True):
        learner, sampler = workers(model, optim=OptimOptions(), lora=LoraOptions(rank=4))
        learner.train_step(rollouts(sampler, model, keep=False), ProbeLoss(), 0.01)  # B is 0 before
        examples = rollouts(sampler, model, keep)
        assert (computed_rows(learner, examples, monkeypatch) == 0) == keep
        reference = learner.logprobs(examples, "reference")
        norm = learner.train_step(examples, ProbeLoss(), 0.0).grad_norm
        results.append([*np.concatenate(reference), norm])
    np.testing.assert_allclose(*results, rtol=1e-5)


def test_the_gap_still_shows_a_learner_that_does_not_hear(tiny):
    model, gaps = tiny(DENSE), []
    for hears in (True, False):
        learner, sampler = workers(model)
        examples = rollouts(sampler, model)
        if not hears:
            learner.network.encode_media = lambda towers, clips: model.encode_media(
                towers, [clip.muted() for clip in clips]
            )
        gaps.append(learner.train_step(examples, ProbeLoss(), 0.0).logprob_gap)
    assert gaps[0] < 1e-5 and gaps[1] > 1e-3


def test_at_the_reference_s_weights_equal_rewards_give_no_gradient(tiny):
    model = tiny(DENSE, dtype="bfloat16")
    learner, sampler = workers(model)
    examples = rollouts(sampler, model)
    old, reference = (learner.logprobs(examples, which) for which in ("policy", "reference"))
    np.testing.assert_array_equal(np.concatenate(old), np.concatenate(reference))
    examples = [
        replace(example, advantages=0 * example.advantages, reference_logprobs=values)
        for example, values in zip(examples, reference, strict=True)
    ]
    loss = ClippedLossOptions().build(KlPenalty(0.01, "k3"))
    assert learner.train_step(examples, loss, 0.0).grad_norm == 0


def test_what_is_kept_does_not_depend_on_earlier_steps(tiny):
    """A resumed run would otherwise round differently."""
    decoder = workers(tiny(DENSE))[0].network.module.model
    cache = ActivationCache(decoder, 10**6)
    cache.reserve(20)
    cache.clear()
    cache.reserve(5)
    assert cache.record(5) and not cache.record(1)


def test_a_failed_batch_leaves_nothing_to_look_up(tiny, monkeypatch):
    model = tiny(DENSE)
    learner, sampler = workers(model)
    examples = rollouts(sampler, model, keep=False)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(learner.network, "encode_media", lambda *_: 1 / 0)
        rollouts(sampler, model)
    assert computed_rows(learner, examples, monkeypatch) == tokens_of(examples)


@pytest.mark.parametrize("change", ["update", "load", "publish"])
def test_new_weights_empty_it(tiny, change, tmp_path, monkeypatch):
    model = tiny(DENSE)
    learner, sampler = workers(model)
    learner.save(tmp_path)
    examples = rollouts(sampler, model)
    {
        "update": lambda: learner.train_step(examples[:3], ProbeLoss(), 1.0),
        "load": lambda: learner.load(tmp_path),
        "publish": lambda: sampler.load_weights((), 1),
    }[change]()
    assert computed_rows(learner, examples, monkeypatch) == tokens_of(examples)


def test_a_run_reuses_its_rollouts_alone_and_learns_the_same(
    tiny, tmp_path, test_rewards, monkeypatch
):
    """The preflight compares sampler and learner, so it must not be given the cache."""
    add, prompts, norms = ActivationCache.add, [], []

    def noted(cache, slots, prompt, reply=None):
        prompts.extend([prompt] * (reply is None))
        add(cache, slots, prompt, reply)

    monkeypatch.setattr(ActivationCache, "add", noted)
    for gb, cached in ((0, 0), ("null", 4)):  # two steps of two prompts
        more = "run.steps=2", f"sampler.activation_cache_gb={gb}", "run.export=false"
        folder = train(tiny(DENSE), tmp_path / str(gb), *more)
        norms.append([line["grad_norm"] for line in lines(folder / "metrics.jsonl")])
        assert len(prompts) == cached
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)


@pytest.mark.parametrize(
    ("word", "shares"),
    [("algo=grpo", True), ("env=listen_again", False), ("algo.lag=1", False), ("algo=sft", False)],
)
def test_it_is_used_only_where_a_resume_stays_exact(tiny, tmp_path, test_rewards, word, shares):
    assert shares_activations(compose("train", words(tiny(DENSE), tmp_path, word))) == shares
