"""Training on speech that has no transcripts, and the scripts behind its figures."""

import json
import shutil

import numpy as np
import pytest
import soundfile

from benchmarks import accented_sentences, adaptation
from omni_rl.cli.main import main
from omni_rl.config import compose
from omni_rl.models.listeners import CtcListener
from tests.support.listeners import build_ctc, build_text_model
from tests.support.runs import assert_same_run, at_step, lines
from tests.support.tables import tone, write_clip, write_jsonl

SHORT = "recipe=asr_adapt model.window_seconds=2 data.validation_size=2 algo.prompts_per_step=2"
SHORT += " algo.group_size=3 sampler.max_new_tokens=5 optim.lr=1e-3 run.steps=3 run.eval_every=2"
SHORT += " reward.listener.by=likelihood"  # it tells apart even a random model's replies


@pytest.fixture
def words(tiny, tmp_path, monkeypatch):
    """The recipe with tiny models, on a folder whose last recording is over the window."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clips").mkdir()
    for number, samples in enumerate([5000, 6000, 7000, 72_000]):
        noise = np.random.default_rng(number).uniform(-0.5, 0.5, samples)
        soundfile.write(tmp_path / f"clips/{number}.wav", noise, 16_000)
    paths = [f"model.path={tiny('whisper').folder}", "data.path=clips", "run.dir=run"]
    paths.append(f"reward.fluency.path={build_text_model(tmp_path / 'lm', tiny('whisper').folder)}")
    given = [*SHORT.split(), *paths, f"reward.listener.path={build_ctc(tmp_path / 'ctc')}"]
    return lambda *more: list({w.partition("=")[0]: w for w in (*given, *more)}.values())


@pytest.mark.slow
def test_the_recipe_resumes_bit_for_bit_and_hears_no_clip_again(
    words, tmp_path, monkeypatch, capsys
):
    assert main(words("run.dir=whole")) == 0
    assert "These are rewards, not wer or cer" in capsys.readouterr().err
    last = lines(tmp_path / "whole/metrics.jsonl")[-1]
    assert last["grad_norm"] > 0 and "val/reward/listener" in last and "val/wer" not in last
    assert (tmp_path / "whole/checkpoints/best").is_symlink()
    trained = {line["task_id"] for line in lines(tmp_path / "whole/rollouts.jsonl")}
    assert len({each for each in trained if each.startswith("3@")}) > 1

    shutil.rmtree(tmp_path / "cache")
    heard, hear = [], CtcListener.hear
    monkeypatch.setattr(
        CtcListener, "hear", lambda s, c, *r: heard.append(c[0].tobytes()) or hear(s, c, *r)
    )
    at_step(monkeypatch, 2, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(words())
    assert main(words()) == 0
    assert_same_run(tmp_path / "whole", tmp_path / "run")
    assert len(heard) == len(set(heard)) == len(trained) + 2

    build_ctc(tmp_path / "ctc", seed=1)
    assert main(words("run.steps=4")) == 2
    assert "the files of reward.listener.path have changed" in capsys.readouterr().err


@pytest.mark.slow
def test_a_few_labelled_rows_give_a_wer_that_chooses_the_best_step(words, tmp_path, capsys):
    rows = [{"audio": str(write_clip(tmp_path / f"{n}.wav", 900 + n)), "text": "a"} for n in (1, 2)]
    labelled = f"data.validation_path={write_jsonl(tmp_path / 'dev.jsonl', rows)}"
    assert main(words(labelled, "run.steps=1", "run.eval_at_start=false")) == 0
    assert "val/wer" in (said := capsys.readouterr().err) and "not wer" not in said
    state = json.loads((tmp_path / "run/checkpoints/best/checkpoint.json").read_text())
    assert state["progress"]["ranked_by"] == "wer"


def test_check_passes_the_folder_and_counts_the_listener(words, capsys):
    assert main(["check", *words()]) == 0
    assert "are in order" in capsys.readouterr().out


@pytest.mark.parametrize("needs_text", ["reward=[wer]", "reward=[chrf]", "algo=sft"])
def test_what_needs_text_names_the_row_before_the_run_starts(needs_text, words, tmp_path, capsys):
    for number in (0, 1, 3):
        (tmp_path / f"clips/{number}.txt").write_text("a")
    model = next(word for word in words() if word.startswith("model.path"))
    assert main(["data=asr", "data.path=clips", model, needs_text, "run.dir=run"]) == 2
    said = capsys.readouterr().err
    assert "2.wav (id 2)" in said and "recipe=asr_adapt" in said
    assert not (tmp_path / "run").exists()


def test_long_recordings_are_cut_whichever_way_the_model_is_named():
    words = ["recipe=asr_adapt", "data.path=clips"]
    named = [], ["model.window_seconds=8"], ["model=auto", "model.path=openai/whisper-base"]
    assert [compose("train", words + each).data.cut_seconds for each in named] == [30, 8, 30]


def test_the_listener_must_write_the_language_that_the_model_is_given(words, capsys):
    assert main(words("model.language=de")) == 2
    assert "cannot write its language, de" in capsys.readouterr().err
    assert main(["check", *words("model.language=de", "reward.listener.language=de")]) == 0


def test_the_manifests_keep_speakers_and_sentences_apart(tmp_path):
    for split, speakers in (("train", "abcdefgh"), ("test", "x")):
        said = {
            f"{s}{n:02}": ["OH TEN", "LONG", "SHARED"][n] if n < 3 else f"SAY {s} {n}"
            for s in speakers
            for n in range(14)
        }
        (folder := tmp_path / split).mkdir()
        for key, text in said.items():
            soundfile.write(tmp_path / f"{key}.WAV", tone(9, 7 if text == "LONG" else 1, 99), 99)
        for name, value in (("text", said.get), ("wav.scp", "{}.WAV".format), ("utt2spk", max)):
            (folder / name).write_text("".join(f"{key}\t{value(key)}\n" for key in said))
    accented_sentences.build(tmp_path, tmp_path / "out")
    ids = {path.stem: [r["id"] for r in lines(path)] for path in (tmp_path / "out").iterdir()}
    assert ids["train"] == [f"{s}{n:02}" for s in "abdefg" for n in range(2, 12)]
    assert ids["dev"] == [f"{s}{n:02}" for s in "ch" for n in range(3, 9)]
    assert ids["test"] == ["x03", "x04", "x05"]


@pytest.mark.slow
def test_a_loop_counts_as_one_wrong_clip_but_all_its_insertions_show():
    rows = [{"text": "WE CALL IT"}, {"text": "GO ON NOW"}]
    counts = adaptation.count_errors(rows, ["We call it" + " it" * 9, "So on."])
    np.testing.assert_equal(counts, [[3, 3, 0, 0, 9, 0], [2, 3, 1, 1, 0, 1]])
