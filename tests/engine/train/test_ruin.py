"""Runs that are ruined on purpose, and those that end early."""

import signal
from difflib import SequenceMatcher

import pytest

import omni_rl
from omni_rl.cli.main import main
from omni_rl.engine.storage.checkpoints import Checkpoints
from omni_rl.models.options import read_marker
from tests.support import scripted
from tests.support.commands import command, finish
from tests.support.packages import install_package
from tests.support.runs import at_step, lines, logs
from tests.support.scripted import rows_of
from tests.support.tables import write_clip, write_jsonl

SMALL = ["algo.prompts_per_step=1", "algo.group_size=2", "algo.kl_coef=0", "metric=[wer]"]
SMALL += ["sampler.max_new_tokens=2", "data.keep_apart=as_given"]
# The command, killed in the middle of step 4, with no chance to tidy up.
KILLED = """
import signal, sys, pytest
from omni_rl.cli.main import main
from tests.support.runs import at_step

at_step(pytest.MonkeyPatch(), 4, lambda: signal.raise_signal(signal.SIGKILL))
main(sys.argv[1:])
"""


def constant(task, trajectory):
    return 1.0


def names_the_tone(task, trajectory):
    return SequenceMatcher(None, trajectory.response, ["a a", "b b"][int(task.id) % 2]).ratio()


@pytest.fixture(autouse=True)
def here(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def saying(tiny, tmp_path, monkeypatch):
    """The words of a run whose validations reply with each text in turn, to `a b c d`."""
    install_package(monkeypatch, tmp_path / "site", "scripted", scripted.PLUGINS)
    write_clip(tmp_path / "a.wav", 440)
    write_jsonl(tmp_path / "train.jsonl", rows_of([("a", "a")]))

    def words(*texts):
        write_jsonl(tmp_path / "held.jsonl", rows_of([("a b c d", list(texts))] * 10))
        given = [*SMALL, f"model.path={tiny('qwen2_5_omni').folder}", "env=scripted", "data=chat"]
        given += ["data.path=train.jsonl", "data.validation_path=held.jsonl", "run.eval_every=1"]
        return [*given, "run.steps=9", "run.dir=run"]

    return words


def steps_of(run):
    return len(lines(run / "metrics.jsonl"))


def warnings_of(text):
    return {line for line in text.splitlines() if line.startswith("Warning: Step")}


def test_a_collapse_after_a_gain_names_the_way_to_the_best_step(saying, capsys):
    assert main(saying("a b c", "a b c d", "x", "x")) == 3
    assert "For the best one: omni-rl export checkpoint=" in capsys.readouterr().err


@pytest.mark.parametrize("at_start", ["true", "false"])
def test_dpo_that_wrecks_the_model_is_stopped_though_its_loss_is_low(
    at_start, tiny, tmp_path, capsys
):
    write_clip(tmp_path / "a.wav", 440)
    pair = {"audio": "a.wav", "chosen": "a b", "rejected": "c d"}
    write_jsonl(tmp_path / "pairs.jsonl", [pair | {"prompt": f"Say {n}."} for n in range(10)])
    words = ["algo=dpo", f"model.path={tiny('qwen2_5_omni').folder}", "data=preference"]
    words += ["data.path=pairs.jsonl", "data.validation_path=pairs.jsonl", "run.dir=run"]
    words += ["data.keep_apart=as_given", "algo.prompts_per_step=2", "optim.warmup_steps=0"]
    words += [f"run.eval_at_start={at_start}"]
    assert main([*words, "optim.lr=1", "run.steps=9", "run.eval_every=2"]) == 3
    said = capsys.readouterr().err
    assert "Most chosen replies have become unlikely" in said and "export checkpoint=" not in said
    assert lines(tmp_path / "run/metrics.jsonl")[-1]["val/loss"] < 0.69
    assert not (tmp_path / "run/model").exists()
    assert not (tmp_path / "run/checkpoints/best").is_symlink() and "best validated" not in said


@pytest.mark.slow
def test_a_high_rate_stops_the_same_way_after_a_kill(tiny, tmp_path, monkeypatch, capsys):
    for name, hertz in {"a": 300, "b": 2000}.items():
        write_clip(tmp_path / f"{name}.wav", hertz)
    rows = [{"id": n, "audio": f"{x}.wav", "text": f"{x} {x}"} for n, x in enumerate("ab" * 10)]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    data = ["data=asr", "data.path=rows.jsonl", "data.keep_apart=as_given", "optim.warmup_steps=0"]
    data += ["algo.prompts_per_step=4", "sampler.max_new_tokens=6"]
    sft = ["algo=sft", f"model.path={tiny('whisper').folder}", "optim.lr=5e-3", "run.steps=60"]
    warm = omni_rl.train(*data, *sft, "data.validation_size=0", "run.dir=sft").model
    words = [*data, f"model.path={warm}", "data.validation_path=rows.jsonl", "optim.lr=1"]
    words += ["sampler.temperature=3", "algo.kl_coef=0", "run.steps=50", "run.eval_every=2"]
    assert main([*words, "run.dir=whole"]) == 3
    said = capsys.readouterr().err
    assert "Error: Stopped at step 4. Validation has collapsed" in said
    assert "Step 0 was better" in said and "export checkpoint=" not in said
    logged = lines(tmp_path / "whole/metrics.jsonl")
    assert [line["step"] for line in logged if "val/swapped_wer" in line] == [4]
    assert not (tmp_path / "whole/model").exists()
    assert "Validation has collapsed" in (tmp_path / "whole/report.html").read_text()
    best = omni_rl.export("checkpoint=whole/checkpoints/best", "to=best")
    assert f"The best validated step is {read_marker(best)['step']}," in said

    def kill():
        raise KeyboardInterrupt

    at_step(monkeypatch, 4, kill)
    assert main([*words, "run.dir=interrupted"]) == 130
    (tmp_path / "killed_command.py").write_text(KILLED)
    with command([*words, "run.dir=killed"], tmp_path, module="killed_command") as process:
        finish(process, -signal.SIGKILL)
    for run in ("interrupted", "killed"):
        capsys.readouterr()
        assert main([*words, f"run.dir={run}"]) == 3
        again = capsys.readouterr().err
        assert "Resuming after step 2" in again and warnings_of(again) == warnings_of(said) != set()
        assert logs(tmp_path / run) == logs(tmp_path / "whole")

    write_jsonl(tmp_path / "rows.jsonl", [{"id": r["id"], "audio": r["audio"]} for r in rows])
    assert main([*words, f"reward=[{__file__}:names_the_tone]", "run.dir=unlabelled"]) == 3
    said = capsys.readouterr().err
    assert "Validation has collapsed: reward/mean went from 1" in said and "mean_low" not in said
    assert not (tmp_path / "unlabelled/model").exists()


@pytest.mark.slow
def test_a_constant_reward_stops_and_stays_stopped_until_told(tiny, tmp_path, capsys):
    words = [*SMALL, f"model.path={tiny('qwen2_5_omni').folder}", "data=sounds", "run.dir=run"]
    words += ["data.validation_size=0", "run.steps=22"]
    for _ in range(2):
        with pytest.raises(omni_rl.RuinedError, match=r"step 20\. No group.s rewards"):
            omni_rl.train(*words, reward=[constant])
        assert steps_of(tmp_path / "run") == 20 and Checkpoints(tmp_path / "run").steps() == [20]
    assert "Step 5: Most replies are cut off" in capsys.readouterr().err
    assert not (tmp_path / "run/model").exists()
    run = omni_rl.train(*words, "run.stop_if_ruined=false", reward=[constant])
    assert read_marker(run.model)["step"] == 22


@pytest.mark.slow
def test_a_gamed_reward_is_named(saying, tmp_path, capsys):
    assert main([*saying("a b c d", "", ""), "reward=[short]"]) == 3
    assert "Step 1: The reward rises while validation falls" in capsys.readouterr().err
    assert steps_of(tmp_path / "run") == 2


@pytest.mark.slow
def test_patience_ends_a_run_well(saying, tmp_path, capsys):
    words = [*saying("a b", "a b c", "a b c d", "a b c", "a b c", "a b c d"), "run.patience=2"]
    for _ in range(2):
        assert main([*words, "run.best_metric=validation/wer"]) == 0
        said = capsys.readouterr().err
        assert "ends at step 4, after 2 validations with no gain" in said
        assert "step is 2, with validation/wer 0.0%. It is in checkpoints/best." in said
    assert read_marker(tmp_path / "run/model")["step"] == steps_of(tmp_path / "run") == 4


@pytest.mark.slow
@pytest.mark.parametrize(("more", "best"), [([], 2), (["run.best_metric=old/wer"], 1)])
def test_a_watched_set_chooses_only_if_it_is_named(saying, tmp_path, more, best):
    write_jsonl(tmp_path / "old.jsonl", rows_of([("a", ["a", "x x x"])], id="old"))
    words = [*saying("a b", "a b c"), "data.validation_sets={old: old.jsonl}", "run.export=false"]
    assert main([*words, "run.steps=2", "run.eval_at_start=false", *more]) == 0
    assert (tmp_path / "run/checkpoints/best").readlink().name == f"step_{best}"


def test_a_set_that_the_run_lacks_is_refused(saying, capsys):
    assert main(["check", *saying("a"), "run.best_metric=valdation/wer"]) == 2
    assert "names no validation set. Did you mean validation?" in capsys.readouterr().err
