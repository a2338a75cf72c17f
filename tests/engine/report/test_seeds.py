"""Runs that differ only in their seed, as one row."""

import csv
import json
import os
from pathlib import Path
from statistics import fmean, stdev

import pytest

from omni_rl.cli.main import main
from omni_rl.config import compose
from omni_rl.engine.options.paths import resolve_eval_paths, resolve_paths
from omni_rl.engine.storage.run_folder import lock_eval_dir, lock_run_dir
from omni_rl.models.options import EXPORT_MARKER

SFT, GRPO = [0.30, 0.40, 0.35], [0.28, 0.36, 0.32]
T_2 = 4.3027  # Student's at 97.5% with 2 degrees of freedom, from a table


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(folder, seed, wer, *more, step=30, key="val/wer"):
    words = ["recipe=asr_whisper", "data.path=rows", f"run.seed={seed}", f"run.dir={folder}"]
    options = resolve_paths(
        compose("train", list({w.split("=")[0]: w for w in [*words, *more]}.values()))
    )
    with lock_run_dir(options.run.dir, options):
        logged = [{"step": 1, key: 0.01}, {"step": step, key: wer}]
        Path(folder, "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in logged))
    Path(folder, "model").mkdir()


def evaluated(folder, model, accuracy, answer="dog"):
    options = resolve_eval_paths(compose("eval", ["data=sounds", f"model.path={model}"]))
    with lock_eval_dir(Path(folder), options):
        scores = {"accuracy": accuracy, "correct": 1, "total": 1, "interval": [0, 1]}
        Path(folder, "eval.json").write_text(json.dumps(scores))
        rows = [{"id": 0, "answer": answer, "correct": True}]
        Path(folder, "predictions.json").write_text(json.dumps(rows))


def two_stages():
    for seed in range(3):
        trained(f"sft/{seed}", seed, SFT[seed], "algo=sft")
        # In another order, so that pairing by position would be wrong.
        trained(f"grpo/{2 - seed}", seed, GRPO[seed], f"model.path=sft/{seed}/model")


def records(*folders):
    assert main(["report", *folders, "to=seeds.csv"]) == 0
    return list(csv.DictReader(Path("seeds.csv").read_text().splitlines()))


def test_sft_then_grpo_over_three_seeds(capsys):
    two_stages()
    Path("sft/logs").mkdir()
    Path("sft/report.html").touch()
    globbed = [str(path) for stage in ("sft", "grpo") for path in sorted(Path(stage).iterdir())]
    sft, grpo = records(*globbed, "to=seeds.md", "to=seeds.tex", "to=page.html")
    assert (sft["runs"], grpo["runs"], grpo["against"]) == ("algo=sft", "algo=grpo", "algo=sft")
    gaps = [after - before for before, after in zip(SFT, GRPO, strict=True)]
    margin = T_2 * stdev(gaps) / 3**0.5
    found = [float(grpo[key]) for key in ("seeds", "mean", "sd", "difference", "difference_high")]
    assert found == pytest.approx([3, fmean(GRPO), stdev(GRPO), -0.03, margin - 0.03], abs=1e-6)
    shown = "-3.0 points (95% interval -5.5 to -0.5)"
    assert shown in capsys.readouterr().out and shown in Path("page.html").read_text()
    row = f"| algo=grpo | val/wer | 3 | 30 | 32.0% | 4.0% | {shown} | algo=sft |"
    assert Path("seeds.md").read_text().splitlines()[3] == row
    assert r"& 4.0\% & $-$3.0 points (95\% interval $-$5.5" in Path("seeds.tex").read_text()


@pytest.mark.slow
def test_evaluations_are_grouped_by_the_runs_that_trained_their_models():
    two_stages()
    evaluated("base", "acme/base", 0.5)
    for n in range(3):
        evaluated(f"tests/{n}", f"sft/{n}/model", 0.6 + n / 10)
        evaluated(f"tests/{3 + n}", f"grpo/{2 - n}/model", 0.61 + n / 10)
    rows = records("base", "tests")
    assert [(row["runs"], row["seeds"], row["against"]) for row in rows] == [
        ("base", "1", ""),
        ("algo=sft", "3", "base"),
        ("algo=grpo", "3", "base"),
    ]
    assert float(rows[1]["difference"]) == pytest.approx(0.2)
    _, grpo = records("tests")
    assert [float(grpo[f"difference_{end}"]) for end in ("low", "high")] == pytest.approx(
        [0.01] * 2
    )
    evaluated("other", "acme/base", 0.5, answer="owl")
    assert records("other", "tests")[1]["against"] == ""


@pytest.mark.slow
def test_runs_from_different_earlier_stages_stay_apart_and_shared_ones_count_once():
    for seed in range(2):
        for rate in ("0.1", "0.2"):
            trained(f"sft/{rate}-{seed}", seed, 0.5, "algo=sft", f"optim.lr={rate}")
            for again in range(2):
                start = f"model.path=sft/{rate}-{seed}/model"
                trained(f"grpo/{rate}-{seed}-{again}", again, seed + again, start)
    rows = [(row["runs"], row["seeds"], float(row["sd"])) for row in records("grpo")]
    assert rows == [(f"after optim.lr={rate}", "2", stdev([0.5, 1.5])) for rate in (0.1, 0.2)]


def test_what_cannot_be_paired_is_not(capsys):
    for seed in range(2):
        trained(f"a/{seed}", seed, 0.5, step=30 - seed)
        trained(f"b/{seed}", 5 + seed, 0.4, "algo.group_size=4")
        trained(f"c/{seed}", seed, 0.3, "data.seed=7")
    assert [row["difference"] for row in records("a", "b", "c", "to=t.tex")] == [""] * 3
    said = capsys.readouterr().out
    assert said.count("no seed in common") == 1 and "29 to 30" in said
    assert r"algo.group\_size=4 data.seed=42 &" in Path("t.tex").read_text()


@pytest.mark.slow
def test_exports_of_the_best_steps_count_as_their_runs():
    for seed in range(2):
        trained(f"sft/{seed}", seed, SFT[seed], "algo=sft")
        (best := Path(f"best/{seed}")).mkdir(parents=True)
        marker = {"step": 10 + seed, "run": os.path.relpath(f"sft/{seed}", best)}
        (best / EXPORT_MARKER).write_text(json.dumps(marker))
        trained(f"grpo/{seed}", seed, GRPO[seed], f"model.path={best}")
        evaluated(f"tests/{seed}", best, 0.6)
    assert [(row["runs"], row["seeds"]) for row in records("sft", "grpo", "tests")] == [
        ("algo=sft", "2"),
        ("algo=grpo", "2"),
        ("tests/0, tests/1", "2"),
    ]


def test_runs_with_the_same_options_and_seed_are_not_averaged():
    """Something else may differ, such as the text of a reward's file or of a manifest."""
    for seed in range(2):
        trained(f"a/{seed}", seed, 0.5)
        trained(f"b/{seed}", seed, 0.25)
    trained("a/again", 0, 0.75)
    found = [(r["runs"], r["seeds"], r["mean"], r["difference"]) for r in records("a", "b")]
    assert found == [
        ("folder=a/0, a/1", "2", "0.5", ""),
        ("folder=a/again", "1", "0.75", "0.25"),
        ("folder=b/0, b/1", "2", "0.25", "-0.25"),
    ]


def test_the_table_names_a_ruined_run():
    for seed, last in enumerate([0.2, 1.0]):
        trained(f"a/{seed}", seed, last)
        logged = (
            {"step": step, "val/wer": wer, "val/wer_low": wer - 0.1, "val/wer_high": wer + 0.1}
            | {"val/rows": 24}
            for step, wer in [(15, 0.2), (30, last)]
        )
        Path(f"a/{seed}/metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in logged))
    records("a", "to=t.md")
    assert "The means include runs that are ruined: 1." in Path("t.md").read_text()


def test_a_table_needs_a_score(capsys):
    trained("run", 0, 0.5)
    Path("run/metrics.jsonl").write_text('{"step": 1, "loss": 1}\n')
    assert main(["report", "run", "to=t.md"]) == 2
    assert "no validated metric" in capsys.readouterr().err and not Path("t.md").exists()


def test_runs_without_gold_are_compared_by_their_reward_if_that_is_the_same():
    kinds = {"a": [], "b": ["optim.lr=1e-3"], "c": ["reward.punctuation.weight=1"]}
    for gain, (name, words) in enumerate(kinds.items()):
        for seed in range(2):
            trained(f"{name}/{seed}", seed, SFT[seed] + gain, *words, key="val/reward/mean")
    first, faster, other = records(*kinds)
    assert (first["metric"], float(first["mean"])) == ("val/reward/mean", pytest.approx(0.35))
    assert (float(faster["difference"]), other["difference"]) == (pytest.approx(1), "")
