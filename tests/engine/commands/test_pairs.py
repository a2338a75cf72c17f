import math

import numpy as np
import pytest

from omni_rl import Message
from omni_rl.cli.main import main
from omni_rl.data.sets.preference import PreferenceOptions
from omni_rl.data.sets.sounds import SoundsOptions
from omni_rl.engine.rollout.episodes import TokenChat
from omni_rl.media.audio import load_audio
from omni_rl.testing import FAMILIES
from tests.support.runs import lines, train

pytestmark = pytest.mark.slow

SOUNDS = ("data=sounds", "data.rows=12", "data.validation_size=3")


def make_pairs(model, to, *more):
    return main(["pairs", f"model.path={model.folder}", *SOUNDS, f"to={to}", *more])


@pytest.fixture(scope="module")
def pairs(tiny, tmp_path_factory):
    """From a policy that names one of the options at random."""

    async def guess(self, messages, params):
        options = messages[-1].text.split("'")[1::2]
        return Message("assistant", (f"<answer>{options[params.seed % 4]}</answer>",))

    to = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(TokenChat, "chat", guess)
        assert make_pairs(tiny(FAMILIES[0]), to) == 0
    return to


def mpo(model, folder, pairs, *more):
    given = ("algo=mpo", "data=preference", f"data.path={pairs}", "algo.prompts_per_step=4")
    return train(model, folder, *given, "reward=[]", "optim.warmup_steps=0", *more)


def test_pairs_set_right_against_wrong_on_training_rows_with_their_audio(pairs):
    questions = {task.id: task for task in SoundsOptions(rows=12).build().train}
    tasks = list(PreferenceOptions(path=str(pairs)).build().train)
    assert len(tasks) > 12
    for task in tasks:
        question = questions[task.id.partition("/")[0]]
        assert task.demonstration == question.demonstration != task.rejected
        assert task.messages[0].text == question.messages[0].text
        np.testing.assert_array_equal(load_audio(task.media[0]), load_audio(question.media[0]))


def test_pairs_keeps_an_existing_file_and_says_when_it_found_none(tiny, pairs, tmp_path, capsys):
    assert make_pairs(tiny(FAMILIES[0]), pairs) == 2
    assert make_pairs(tiny(FAMILIES[0]), tmp_path / "a.jsonl", "sampler.max_new_tokens=2") == 1
    assert "12 questions with no right reply" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", FAMILIES)
def test_mpo_s_shift_is_the_same_for_any_micro_batch_and_across_a_resume(
    tiny, pairs, tmp_path, family
):
    model = tiny(family)
    whole = mpo(model, tmp_path / "whole", pairs, "run.steps=3")
    mpo(model, tmp_path / "parts", pairs, "run.steps=2", "data.validation_size=4")
    parts = mpo(model, tmp_path / "parts", pairs, "run.steps=3")
    small = mpo(model, tmp_path / "small", pairs, "run.steps=3", "learner.micro_batch_tokens=1")
    shifts = [
        [x["reward_shift"] for x in lines(r / "metrics.jsonl")] for r in (whole, parts, small)
    ]
    assert shifts[0] == shifts[1] == pytest.approx(shifts[2], abs=1e-5) and shifts[0][2] > 1e-3

    first, _, last = lines(whole / "metrics.jsonl")
    assert (first["preference_loss"], first["bco_loss"]) == pytest.approx(
        (math.log(2), math.log(4)), abs=1e-5
    )
    assert first["loss"] == pytest.approx(1.2 * math.log(2) + first["sft_loss"], abs=1e-5)
    assert last["reward_shift_updates"] == 3 and last["val/sft_loss"] < first["sft_loss"]


def test_dpo_validates_on_several_named_sets(tiny, pairs, tmp_path):
    sets = f"data.validation_sets={{near: '{pairs}', far: '{pairs}'}}"
    run = mpo(
        tiny(FAMILIES[0]),
        tmp_path,
        pairs,
        "algo=dpo",
        "run.steps=1",
        sets,
        "data.keep_apart=as_given",
    )
    (line,) = lines(run / "metrics.jsonl")
    assert line["loss"] == pytest.approx(math.log(2), abs=1e-5)
    for name in ("loss", "accuracy", "silent_accuracy", "rewards_chosen_mean", "rows"):
        assert line[f"val/near/{name}"] == line[f"val/far/{name}"]
    assert line["val/near/rows"] == 4


def test_dapo_draws_again_a_bounded_number_of_times(tiny, tmp_path):
    words = ("algo=dapo", "algo.resample_rounds=2", "reward=[format]", "run.steps=1")
    (line,) = lines(train(tiny(FAMILIES[0]), tmp_path, *words) / "metrics.jsonl")
    assert line["groups/dropped"] == 6 and "loss" not in line


def test_dapo_ends_when_the_epochs_are_used_up_or_nothing_can_be_learnt(tiny, tmp_path, capsys):
    words = ("algo=dapo", "algo.resample_rounds=1", "reward=[format]", "data.validation_size=0")
    run = train(tiny(FAMILIES[0]), tmp_path / "a", *words, "data.rows=8", "run.epochs=1")
    assert [line["epoch"] for line in lines(run / "metrics.jsonl")] == [0.5, 1]
    train(tiny(FAMILIES[0]), tmp_path / "b", *words, "run.steps=9", status=1)
    assert "turned down every group" in capsys.readouterr().err
