import math
import shutil
import time
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from omni_rl import Example, OptimOptions, Prompt, Splits, Waveform
from omni_rl.cli.main import main
from omni_rl.config import compose
from omni_rl.core.errors import PreflightError
from omni_rl.data.sets.sounds import SoundsOptions
from omni_rl.engine.dataset.splits import open_splits
from omni_rl.engine.train.preflight import TOLERANCES, _judge, _Probe
from omni_rl.engine.train.updates import learning_rate
from omni_rl.learners.torch_learner import TorchLearner
from omni_rl.media.audio import load_audio
from omni_rl.models.families.omni import Omni
from omni_rl.samplers.torch_sampler import TorchSampler
from omni_rl.testing import FAMILIES, Stock
from omni_rl.testing.cases import ask, clip
from tests.support.runs import lines, train, words
from tests.support.tables import tone, write_clip, write_jsonl

pytestmark = pytest.mark.usefixtures("test_rewards")


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen2_5_omni")


@pytest.fixture(scope="module", params=FAMILIES)
def run(request, tiny, tmp_path_factory, test_rewards):
    model = tiny(request.param)
    more = ("run.steps=3", "run.eval_every=2", "sampler.temperature=0.8")
    return model, train(model, tmp_path_factory.mktemp("run"), *more)


def test_a_run_writes_its_files(run):
    _, folder = run
    metrics = lines(folder / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3]
    for line in metrics:
        assert line["grad_norm"] > 0 and line["logprob_gap"] < 1e-5 and line["time/step"] > 0
        assert line["reward/mean"] == line["reward/varied"] != line["accuracy"]
        assert ("val/silent_accuracy" in line) == ("val/accuracy" in line) == (line["step"] > 1)
    assert metrics[0]["kl"] == pytest.approx(0, abs=1e-9) and metrics[2]["kl"] > 1e-6
    assert yaml.safe_load((folder / "config.yaml").read_text())["format_version"] == 2
    assert (folder / "model" / "config.json").is_file() and (folder / "report.html").is_file()


def test_logged_rollouts_are_the_stock_model_s_on_the_row_s_own_audio(run):
    model, folder = run
    splits = open_splits(compose("train", words(model, folder)).data)
    first = [line for line in lines(folder / "rollouts.jsonl") if line["step"] == 1]
    tasks = {task.id: task for task in splits.train if task.id in {x["task_id"] for x in first}}
    stock = Stock(model)
    for line in first:
        prompt, ids = model.render(tasks[line["task_id"]].messages), tuple(line["response_ids"])
        example = Example("", prompt, Prompt(ids), (True,) * len(ids), temperature=0.8)
        assert line["logprob"] == pytest.approx(stock.logprobs(example).sum().item(), abs=1e-4)
        assert line["prompt"].count("<|audio_pad|>") == 1


def test_advantages_are_relative_to_the_task_s_group(run):
    groups = defaultdict(list)
    for line in lines(run[1] / "rollouts.jsonl"):
        groups[line["step"], line["task_id"]].append((line["reward"], line["advantage"]))
    assert [len(group) for group in groups.values()] == [8] * 6
    for group in groups.values():
        rewards, advantages = np.array(group).T
        expected = (rewards - rewards.mean()) / rewards.std(ddof=1)
        np.testing.assert_allclose(advantages, expected, atol=1e-4)


def test_the_learner_is_given_the_sampled_ids_and_skips_known_passes(model, tmp_path, monkeypatch):
    trained, passes = [], []
    train_step, logprobs = TorchLearner.train_step, TorchLearner.logprobs

    def spy_on_training(self, examples, *rest):
        trained.extend(list(example.continuation.ids) for example in examples)
        return train_step(self, examples, *rest)

    def spy_on_passes(self, examples, which="policy"):
        if len(examples) == 16:  # not the preflight's
            passes.append(which)
        return logprobs(self, examples, which)

    monkeypatch.setattr(TorchLearner, "train_step", spy_on_training)
    monkeypatch.setattr(TorchLearner, "logprobs", spy_on_passes)
    train(model, tmp_path / "a", "run.steps=1", "algo.kl_coef=0", "run.export=false")
    assert trained == [line["response_ids"] for line in lines(tmp_path / "a" / "rollouts.jsonl")]
    retokenised = [list(model.chat.reply_ids(model.chat.decode(ids))[:-1]) for ids in trained]
    assert retokenised != trained and passes == []
    train(model, tmp_path / "b", "run.steps=1", "algo.updates_per_step=2", "optim.lr=0.01")
    assert passes == ["policy", "reference"]
    assert lines(tmp_path / "b" / "metrics.jsonl")[0]["clip_fraction"] > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_the_preflight_stops_a_model_that_cannot_hear(tiny, family, tmp_path, monkeypatch, capsys):
    encode = Omni.encode_media
    monkeypatch.setattr(
        Omni,
        "encode_media",
        lambda *args: [replace(item, values=item.values * 0) for item in encode(*args)],
    )
    train(tiny(family), tmp_path, "run.steps=1", status=1)
    assert "the learner does not hear the audio" in capsys.readouterr().err
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [("deaf", "the sampler does not hear"), ("hot", "the sampler and the learner disagree")],
)
def test_the_preflight_stops_a_faulty_sampler(model, tmp_path, monkeypatch, capsys, fault, message):
    sample = TorchSampler.sample

    async def faulty(self, prompt, params):
        if fault == "deaf":
            return replace(await sample(self, model.silenced(prompt), params), prompt=prompt)
        return replace(await sample(self, prompt, replace(params, temperature=1.2)), temperature=1)

    monkeypatch.setattr(TorchSampler, "sample", faulty)
    train(model, tmp_path, "run.steps=1", status=1)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("is_own", [True, False])
def test_in_bf16_the_preflight_tells_whose_clip_the_sampler_hears(
    tmp_path, monkeypatch, capsys, is_own
):
    """This model's two clips differ by far less than the tolerance."""
    sample = TorchSampler.sample

    def another(span):
        samples = tone(2500, len(load_audio(span.media)) / 16_000)
        return replace(span, media=replace(span.media, source=Waveform(samples, 16_000)))

    async def misled(self, prompt, params):
        given = replace(prompt, spans=tuple(map(another, prompt.spans)))
        return replace(await sample(self, prompt if is_own else given, params), prompt=prompt)

    monkeypatch.setattr(TorchSampler, "sample", misled)
    given = ["model=tiny_omni", f"model.path={tmp_path}/base", "model.dtype=bfloat16", "algo=sft"]
    given += ["data=sounds", "data.validation_size=0", "run.steps=1", "run.export=false"]
    assert main([*given, f"run.dir={tmp_path}/run"]) == (0 if is_own else 1)
    assert ("does not hear each row's own clip" in capsys.readouterr().err) != is_own


def test_the_next_row_s_clip_is_caught_in_bf16(model, tmp_path, monkeypatch, capsys):
    """It is 50 Hz from the right one, and so within the tolerance."""
    clips = [write_clip(tmp_path / f"{n}.wav", 200 + 50 * n, 0.4) for n in range(16)]
    rows = [
        {"audio": str(c), "question": "Which?", "choices": ["a", "b"], "answer": "a"} for c in clips
    ]
    following, sample = dict(zip(clips, [*clips[1:], clips[0]], strict=True)), TorchSampler.sample

    async def misled(self, prompt, params):
        spans = (
            replace(s, media=replace(s.media, source=following[s.media.source]))
            for s in prompt.spans
        )
        return replace(
            await sample(self, replace(prompt, spans=tuple(spans)), params), prompt=prompt
        )

    more = ("data=mcq", f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}", "run.steps=1")
    more += ("model.dtype=bfloat16", "run.export=false")
    train(model, tmp_path / "honest", *more)
    monkeypatch.setattr(TorchSampler, "sample", misled)
    train(model, tmp_path / "misled", *more, status=1)
    assert "does not hear each row's own clip" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["train", "check"])
def test_a_model_that_listens_is_not_trained_on_text_unasked(model, tmp_path, capsys, command):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Say it.", "completion": "It."}])
    more = ("algo=sft", "data=chat", f"data.path={rows}", "data.validation_size=0", "run.steps=1")
    given = [command, *words(model, tmp_path / "run", *more, "run.export=false")]
    assert main(given) == 2 and "no training row has a clip" in capsys.readouterr().err
    assert main([*given, "run.text_only=true"]) == 0


@pytest.mark.parametrize("hears", [True, False])
def test_rounding_does_not_pass_for_hearing(model, tmp_path, monkeypatch, capsys, hears):
    sample, rounding = TorchSampler.sample, np.random.default_rng(0)

    async def rounded(self, prompt, params):
        turn = await sample(self, prompt if hears else model.silenced(prompt), params)
        logprobs = turn.logprobs + rounding.normal(0, 0.06, len(turn.ids))
        return replace(turn, prompt=prompt, logprobs=tuple(logprobs))

    monkeypatch.setattr(TorchSampler, "sample", rounded)
    more = ("run.preflight_tolerance=1.5", "data.validation_size=0", "run.export=false")
    train(model, tmp_path, "run.steps=1", *more, status=0 if hears else 1)
    said = capsys.readouterr().err
    assert ("of silence's effect on the learner's" in said) != hears and "too little" not in said


def test_a_wide_tolerance_lets_no_deaf_sampler_pass(model, tmp_path, monkeypatch, capsys):
    sample = TorchSampler.sample

    async def faint(self, prompt, params):
        turn = await sample(self, model.silenced(prompt), params)
        rounding = 1e-3 * (prompt == turn.prompt)
        return replace(turn, prompt=prompt, logprobs=tuple(np.add(turn.logprobs, rounding)))

    monkeypatch.setattr(TorchSampler, "sample", faint)
    more = ("run.preflight_tolerance=99", "data.validation_size=0", "run.export=false")
    train(model, tmp_path, "algo=sft", "run.steps=1", *more, status=1)
    assert "the sampler does not hear each row's own clip" in capsys.readouterr().err


def test_the_rounding_of_a_bf16_learner_does_not_pass_for_a_deaf_sampler(caplog):
    sampled, heard, silent = np.random.default_rng(0).normal(-3, 0.06, (3, 128))
    _judge(_Probe(sampled, np.arange(128) < 64, heard, heard, silent, False), tolerance=0.15)
    assert "too little to tell whether the sampler hears" in caplog.text


def test_one_token_that_does_not_repeat_does_not_pass_for_a_deaf_learner():
    heard, silent = np.random.default_rng(0).normal(-3, 0.2, (2, 128))
    with_sound = np.arange(128) < 64
    sampled, flipped = np.where(with_sound, heard, silent), heard + (np.arange(128) == 5)
    _judge(_Probe(sampled, with_sound, heard, flipped, silent, False), tolerance=0.15)
    with pytest.raises(PreflightError, match="learner does not hear"):  # as noisy as silence
        _judge(_Probe(sampled, with_sound, heard, silent[::-1], silent, False), tolerance=0.15)


def test_the_bf16_rounding_of_trained_weights_passes_the_preflight(tiny):
    """Replies of a word and a sure end. With trained weights, vLLM's words are off by about 0.1."""
    heard = np.ravel([(word, 0) for word in (-1.1, -0.7, -1.5, -2.9, -6, -5, -7, -4)])
    silent = np.ravel([(word, 0) for word in (-2.4, -2.2, -2.6, -2.0, -2.1, -1.6, -2.0, -1.5)])
    rounding = np.ravel([(word, 0) for word in (0.17, -0.06, 0.13, -0.09, 0.15, -0.2, 0.21, -0.02)])
    with_sound = np.arange(16) < 8
    sampled = np.where(with_sound, heard, silent) + rounding
    probe = _Probe(sampled, with_sound, heard, heard, silent, False)
    _judge(probe, TOLERANCES["bfloat16"])
    with pytest.raises(PreflightError, match="disagree"):
        _judge(probe, TOLERANCES["float32"])


def test_sure_answers_do_not_hide_a_greedy_sampler():
    """It scores every token 0. So does the learner, nearly, until silence makes it guess."""
    with_sound = np.arange(8) < 4
    heard, silent = np.where(with_sound, -0.01, -6.0), np.where(with_sound, -2.5, -1.5)
    with pytest.raises(PreflightError, match=r"disagree by 1\.5 nats"):
        _judge(_Probe(np.zeros(8), with_sound, heard, heard, silent, False), tolerance=0.15)


def test_a_model_that_wants_to_say_media_markers_survives_its_step(model, tmp_path):
    base, name = shutil.copytree(model.folder, tmp_path / "base"), "thinker.lm_head.weight"
    shard = base / next(path.name for path, names in model.files.shards.items() if name in names)
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    markers = list(model.banned_ids)
    # One of two opposite rows is far the likeliest at every place.
    signs = torch.tensor([(-1) ** number for number in range(len(markers))])
    tensors[name][markers] = 1000 * signs[:, None] * tensors[name][0]
    save_file(tensors, shard, {"format": "pt"})
    more = (f"model.path={base}", "run.steps=1", "data.validation_size=0", "run.export=false")
    (line,) = lines(train(model, tmp_path / "run", *more) / "metrics.jsonl")
    said = {id for x in lines(tmp_path / "run" / "rollouts.jsonl") for id in x["response_ids"]}
    assert said.isdisjoint(markers) and line["grad_norm"] > 0 and line["logprob_gap"] < 1e-5


@pytest.mark.parametrize(
    ("fault", "cause"), [("raise", "no such judge"), ("nan", "returned nan"), ("hang", "no result")]
)
def test_a_failing_reward_stops_the_run_by_name(model, tmp_path, capsys, fault, cause):
    reward = ("reward=[faulty]", f"reward.faulty.fault={fault}", "reward.faulty.timeout=0.1")
    train(model, tmp_path, "run.steps=1", *reward, status=1)
    error = capsys.readouterr().err
    assert "Reward faulty failed" in error and cause in error and "on_error=skip" in error


def test_a_hung_reward_is_waited_for_once(model, tmp_path, monkeypatch):
    waits, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: (waits.append(seconds), sleep(seconds)))
    reward = ("reward=[faulty]", "reward.faulty.fault=hang", "reward.faulty.timeout=0.05")
    train(model, tmp_path, "run.steps=1", *reward, status=1)
    assert waits.count(60) == 1


def test_a_skipped_reward_is_counted_and_is_not_a_zero(model, tmp_path):
    reward = ("reward=[faulty]", "reward.faulty.share=0.4", "reward.faulty.on_error=skip")
    train(model, tmp_path, "run.steps=1", *reward)
    rollouts, (metrics,) = lines(tmp_path / "rollouts.jsonl"), lines(tmp_path / "metrics.jsonl")
    failed = [line for line in rollouts if line["status"] == "failed"]
    assert 0 < len(failed) == metrics["episodes/failed"] < 16
    assert {(line["reward"], line["advantage"]) for line in failed} == {(None, None)}
    assert metrics["reward/mean"] >= 0.4


def test_non_finite_gradients_are_skipped_and_counted_and_then_stop_the_run(
    model, tmp_path, monkeypatch, capsys
):
    train_step = TorchLearner.train_step

    def spoilt(self, examples, *rest):
        examples = [replace(e, advantages=e.advantages * np.nan) for e in examples]
        return train_step(self, examples, *rest)

    monkeypatch.setattr(TorchLearner, "train_step", spoilt)
    train(model, tmp_path, "run.steps=9", "run.save_every=2", status=1)
    assert "3 bad steps in a row" in capsys.readouterr().err
    assert [line["updates/skipped"] for line in lines(tmp_path / "metrics.jsonl")] == [1, 1, 1]
    saved = compose("train", words(model, tmp_path)).learner.read_checkpoint(
        tmp_path / "checkpoints" / "step_3" / "learner", model
    )
    assert all(torch.equal(tensor, model.files[name]) for name, tensor in saved.items())


def test_an_over_long_prompt_is_named_or_counted_and_never_cut(
    model, tmp_path, monkeypatch, capsys
):
    rows = [SoundsOptions().build().train[index] for index in range(4)]
    rows[2] = replace(rows[2], id="lengthy", messages=ask(clip(20), "?"))
    monkeypatch.setattr(SoundsOptions, "build", lambda _: Splits(rows))
    more = ("run.steps=2", "data.max_prompt_tokens=300", "data.validation_size=0")
    train(model, tmp_path / "a", *more, status=2)
    error = capsys.readouterr().err
    assert "lengthy" in error and "data.max_prompt_tokens=300" in error
    train(model, tmp_path / "b", *more, "data.on_bad_row=skip")
    assert lines(tmp_path / "b" / "metrics.jsonl")[-1]["data/skipped_rows"] >= 1
    assert "lengthy" not in {line["task_id"] for line in lines(tmp_path / "b" / "rollouts.jsonl")}


def test_a_missing_data_set_is_reported_before_the_model_is_opened(tmp_path, capsys):
    assert main(["data=audiomcq", f"data.path={tmp_path}", "model.path=/no/such/model"]) == 2
    assert "data.jsonl" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [(1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]),
    ],
)
def test_schedules(schedule, expected):
    optim = OptimOptions(lr=1, warmup_steps=2, warmup_from=0.2, schedule=schedule)
    rates = [learning_rate(optim, step, 6) for step in range(1, 7)]
    assert rates == pytest.approx([0.2, 0.6, *expected])


def test_training_without_any_reward_is_refused(model, tmp_path, capsys):
    train(model, tmp_path, "run.steps=1", "reward=[]", status=2)
    assert "gives no reward" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("auto", "auto", 0.15),
        ("cuda", "auto", 0.15),
        ("cpu", "auto", 1e-3),
        ("cuda", "float32", 1e-3),
    ],
)
def test_a_joined_cluster_s_tolerance_is_not_the_driver_s(tiny, device, dtype, tolerance):
    model = tiny("qwen2_5_omni", device=device, dtype=dtype)
    assert TOLERANCES[model.dtype_name(remote=True)] == tolerance
