"""Validation, `eval` and `score` on the same scripted replies."""

import re

import jiwer
import numpy as np
import pytest

from omni_rl import UserError
from omni_rl.cli.main import main
from omni_rl.config import compose
from omni_rl.engine.storage.checkpoints import Checkpoints
from tests.support.scripted import rows_of

pytestmark = pytest.mark.slow

SPEECH = [
    ("the cat sat on the mat", "the cat sat on the mat", "you"),
    ("one two", "<think>one <answer>x</answer></think>\nOne, too!", "one"),
    ("a long sentence of very many words", "a long sentence of many words", ""),
    ("yes", "no no no", "yes"),
]


def test_all_three_give_the_same_numbers_and_they_are_jiwer_s(commands, tmp_path, capsys):
    rows, metric = rows_of(SPEECH), "metric=[wer,cer,accuracy,format,short,letters]"
    (logged,) = commands.train(rows, metric, "reward=[wer]")
    assert "val/wer 31.2%  val/silent_wer 87.5%" in capsys.readouterr().err
    scores = commands.eval(rows, metric)["scores"]
    assert re.search(r"wer +31.2% +95% interval .* 87.5% in silence", capsys.readouterr().out)
    assert commands.score(rows, "eval/predictions.json", metric)["scores"] == scores
    for name, score in scores.items():
        assert logged[f"val/{name}"] == score["value"]
        assert logged[f"val/silent_{name}"] == score["silent"]
        assert [logged[f"val/{name}_low"], logged[f"val/{name}_high"]] == score["interval"]
        assert score["interval"][0] < score["value"] < score["interval"][1]

    gold, said, silent = map(list, zip(*SPEECH, strict=True))
    said[1] = "one too"
    for name, rate in (("wer", jiwer.wer), ("cer", jiwer.cer)):
        assert scores[name]["value"] == pytest.approx(rate(gold, said))
        assert scores[name]["silent"] == pytest.approx(rate(gold, silent))
    assert (scores["accuracy"]["value"], scores["format"]["value"]) == (0.25, 0.25 / 4)
    assert logged["val/reward/wer"] == pytest.approx((1 + 0.5 + 6 / 7 - 2 / 3) / 4)
    assert logged["val/silent_reward/wer"] == pytest.approx(1.5 / 4)

    for folder in ("run", "eval"):
        page = (tmp_path / folder / "report.html").read_text()
        worst = page.partition("Worst replies")[2].partition("Sampled answers")[0]
        assert re.findall(r"<b>wer (.*?)</b>", worst) == ["300.0%", "50.0%", "14.3%"]
        assert worst.count("<audio") == 3 and "very many words" in worst


def test_the_best_error_rate_keeps_its_step(commands, tmp_path):
    rows = rows_of([("a b c", ["x x x", "a b x", "a x x", "x x x x"])])
    each_step = ("run.steps=4", "run.eval_every=1", "run.save_every=1", "run.keep_last=1")
    logged = commands.train(rows, "metric=[wer,cer]", *each_step)
    assert [line["val/wer"] for line in logged] == pytest.approx([1, 1 / 3, 2 / 3, 4 / 3])
    assert Checkpoints(tmp_path / "run").steps() == [2, 4]
    # Another ranking keeps its own best, and does not displace the earlier one's.
    again = ("metric=[wer,short]", "run.best_metric=short", *each_step, "run.steps=8")
    commands.train(rows, *again)
    assert Checkpoints(tmp_path / "run").steps() == [2, 7, 8]


@pytest.mark.parametrize(
    ("words", "first"),
    [
        ([], ("accuracy", True)),
        (["algo=sft"], ("loss", False)),
        (["algo=sft", "metric=[wer]"], ("wer", False)),
        (["algo=sft", "run.best_metric=accuracy"], ("accuracy", True)),
        (["algo=dpo", "metric=[wer]"], ("loss", False)),
        (["run.best_metric=val/reward/format"], ("reward/format", True)),
    ],
)
def test_what_ranks_checkpoints(words, first):
    assert next(iter(compose("train", ["data=sounds", *words]).ranking.items())) == first


@pytest.mark.parametrize(
    ("command", "word", "message"),
    [
        ("train", "run.best_metric=wer", r"wer is not measured in this run. Add it to metric="),
        ("train", "metric=[]", "nothing to report"),
        ("train", "metric=[wre]", "Did you mean wer"),
        ("eval", "reward=[wer]", r"name it in metric=\[...\]"),
    ],
)
def test_a_mistake_names_its_fix(command, word, message):
    with pytest.raises(UserError, match=message):
        compose(command, ["data=sounds", word])


def test_a_reward_as_a_metric_has_the_reward_s_settings():
    words = ["data=sounds", "reward=short", "reward.short.words=9", "metric=short"]
    assert compose("train", words).metric["short"].words == 9
    assert compose("train", [*words, "metric.short.words=2"]).metric["short"].words == 2


def test_the_silent_score_covers_rows_without_audio_too(commands):
    rows = rows_of([("a", "x", "x"), ("a", "a")])
    del rows[1]["audio"]
    (logged,), summary = commands.train(rows), commands.eval(rows)
    assert logged["val/accuracy"] == logged["val/silent_accuracy"] == 0.5
    assert summary["accuracy"] == summary["silent_accuracy"] == 0.5
    assert commands.score(rows, "eval/predictions.json")["silent_accuracy"] == 0.5


def test_an_environment_s_own_verdict_counts_everywhere(commands):
    rows = rows_of([("4", "four")], verdict=True)
    (logged,), summary = commands.train(rows), commands.eval(rows)
    assert logged["val/accuracy"] == summary["accuracy"] == 1
    assert (summary["rule"], summary["rules"]["exact_alnum"]["accuracy"]) == ("environment", 0)
    assert commands.score(rows, "eval/predictions.json")["accuracy"] == 1
    assert commands.eval(rows_of([("4", "four")], verdict=False))["accuracy"] == 0


def test_a_metric_that_fails_stops_the_command_or_is_counted(commands, capsys):
    rows = rows_of([("a", "a"), ("a", "poison"), ("a", "a b c d")])
    commands.eval(rows, "metric=[short]", status=1)
    assert "Metric short failed on" in capsys.readouterr().err
    score = commands.eval(rows, "metric=[short]", "metric.short.on_error=skip")["scores"]["short"]
    assert (score["value"], score["rows"], score["failed"]) == (0.5, 2, 1)
    commands.eval(rows, "metric=[tokens]", status=2)
    assert "without `trajectory.turns`" in capsys.readouterr().err


def test_a_missing_transcript_is_all_deletions(commands):
    summary = commands.score(rows_of([("a b",), ("c d e",)]), ["a b"], "metric=[wer]")
    assert (summary["scores"]["wer"]["value"], summary["missing"]) == (0.6, 1)


def test_intervals_of_a_rate_and_of_a_paired_difference(commands, capsys):
    random = np.random.default_rng(0)
    lengths = random.integers(4, 20, 300)
    before = random.binomial(lengths, random.uniform(0, 0.6, 300))
    after = np.maximum(before - (random.random(300) < 0.2), 0)
    rows = rows_of([("a " * length,) for length in lengths])
    for folder, errors in (("before", before), ("after", after)):
        said = ["b " * e + "a " * (n - e) for n, e in zip(lengths, errors, strict=True)]
        score = commands.score(rows, said, "metric=[wer]", folder=folder)["scores"]["wer"]

    def margin(errors):
        """Of a ratio of sums, by the delta method."""
        residuals = errors - errors.sum() / lengths.sum() * lengths
        return 1.96 * np.sqrt((residuals**2).sum()) / lengths.sum()

    assert np.ptp(score["interval"]) / 2 == pytest.approx(margin(after), rel=0.1)
    capsys.readouterr()
    assert main(["report", "before", "after"]) == 0
    pattern = r"after minus before +(\S+) points \(95% interval (\S+) to (\S+)\) +(\d+) +0 +wer"
    change, low, high, gained = map(float, re.search(pattern, capsys.readouterr().out).groups())
    assert change == pytest.approx(100 * (after - before).sum() / lengths.sum(), abs=0.05)
    assert (high - low) / 2 == pytest.approx(100 * margin(after - before), abs=0.1)
    assert gained == (after < before).sum()
