"""The packages in plugins/, installed by pip and known by their entry points alone."""

import numpy as np
import pytest
import torch
import transformers

from omni_rl import KlPenalty, Media, Message, Task, Trajectory
from omni_rl.cli.main import main
from omni_rl.config import compose
from omni_rl.media.audio import load_audio, wav_bytes
from omni_rl.models.weights.tensor_files import TensorFiles
from omni_rl.testing import LossContract, cases
from omni_rl.testing.tiny_models import build_audio_lm
from tests.support.audio_lms import in_hub_layout, largest_gap, open_folder, rewritten
from tests.support.packages import install_examples
from tests.support.runs import lines, train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(install_examples(tmp_path_factory.mktemp("site")))
        yield


def options(*words):
    return compose("train", ["data=sounds", *words])


def test_they_are_listed_with_their_options(capsys):
    assert main(["list"]) == main(["algo=raft", "reward=word_accuracy", "--help"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for text in (
        "transcripts",
        "(from omni-rl-asr)",
        "(from omni-rl-raft)",
        "loss.focus",
        "ignore_case",
    ):
        assert text in shown


def test_music_flamingo_trains_and_agrees_with_stock_transformers(tmp_path, test_rewards):
    build_audio_lm("musicflamingo", base := tmp_path / "base")
    cases.randomise(base)
    short = ["run.steps=1", "data.validation_size=0"]
    model = open_folder(train(open_folder(base), tmp_path / "run", *short) / "model")
    prompts = [cases.ask(cases.clip(seconds), "Which key?") for seconds in (31.5, 0.7)]
    assert largest_gap(model, prompts) < 1e-4
    assert model.max_seconds == 1200


@pytest.mark.parametrize(
    ("said", "words", "expected"),
    [
        ("One  two\nthree four", (), 1),
        ("one too three", (), 0.5),
        ("", (), 0),
        ("a " * 9, (), 0),
        ("One two three four", ("reward.word_accuracy.ignore_case=false",), 0.75),
    ],
)
def test_the_word_error_reward(said, words, expected):
    reward = options("reward=word_accuracy", *words).reward["word_accuracy"].build()
    episode = Trajectory("a", (Message("assistant", (said,)),))
    assert reward(Task("a", (), "one two three four"), episode) == expected


class TestWeightedNll(LossContract):
    @pytest.fixture
    def loss(self):
        return options("algo=raft", "loss.focus=2").loss.build(KlPenalty())


def test_they_train_together_and_agree_with_stock_transformers(tiny, tmp_path):
    base = rewritten(tiny("qwen2_audio").folder, tmp_path / "base", in_hub_layout)
    (tmp_path / "clips").mkdir()
    for number in range(2):
        samples = load_audio(cases.clip(0.5 + number, number))
        (tmp_path / "clips" / f"{number}.wav").write_bytes(wav_bytes(samples))
        (tmp_path / "clips" / f"{number}.txt").write_text("the answer")
    words = [
        "model=qwen2_audio",
        f"model.path={base}",
        "algo=raft",
        "algo.keep=2",
        "reward=word_accuracy",
    ]
    words += ["data=transcripts", f"data.path={tmp_path / 'clips'}", "data.validation_size=0"]
    words += ["algo.prompts_per_step=2", "sampler.max_new_tokens=5", "optim.lr=1e-2"]
    assert main([*words, "run.steps=1", f"run.dir={tmp_path / 'run'}"]) == 0

    rollouts = lines(tmp_path / "run" / "rollouts.jsonl")
    assert [line["advantage"] for line in rollouts].count(1.0) == 4
    stock = transformers.Qwen2AudioForConditionalGeneration.from_pretrained(base)
    processor = transformers.AutoProcessor.from_pretrained(base)
    for line in rollouts[::8]:
        samples = load_audio(Media(tmp_path / "clips" / line["task_id"]))
        inputs = processor(text=line["prompt"], audio=[samples], return_tensors="pt")
        reply = torch.tensor(line["response_ids"])
        inputs["input_ids"] = torch.cat([inputs["input_ids"], reply[None]], dim=1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        logits = stock(**inputs).logits[0, -len(reply) - 1 : -1].detach()
        logits[:, list(tiny("qwen2_audio").banned_ids)] = -np.inf
        expected = logits.log_softmax(1)[range(len(reply)), reply].sum()
        assert line["logprob"] == pytest.approx(expected.item(), abs=1e-4)
    before, after = TensorFiles(base), TensorFiles(tmp_path / "run" / "model")
    assert before.shapes == after.shapes
    assert not torch.equal(before["audio_tower.conv1.weight"], after["audio_tower.conv1.weight"])
