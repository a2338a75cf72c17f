"""Sweeps on this machine. tests/backends/test_slurm.py has those on Slurm."""

import json
import os
import pickle
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

from omni_rl import UserError
from omni_rl.cli.main import main
from omni_rl.config import compose
from omni_rl.config.commands import COMMANDS
from omni_rl.core.errors import StoppedError
from omni_rl.core.signals import deferred_stop
from omni_rl.sweeps import local, slurm
from omni_rl.sweeps.planning import plan
from omni_rl.sweeps.points import Outcome
from omni_rl.sweeps.words import expand, read_launch
from tests.support.packages import write_files
from tests.support.processes import wait_until
from tests.support.runs import lines, words

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TINY = ["model=tiny_omni", "data=sounds"]
UNCHECKED = ["-m", *TINY, "hydra.launcher.check=false"]
SHORT = ("algo.group_size=2", "data.validation_size=0", "run.export=false")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture
def trained(monkeypatch):
    """Stands in for `train`, and lists the options it got. `hook` runs with each."""

    class Calls(list):
        hook = None

        def __call__(self, options):
            self.append(options)
            if self.hook:
                self.hook(options)

    monkeypatch.setattr(sys, "function_under_test", calls := Calls(), raising=False)
    command = replace(COMMANDS["train"], function="sys:function_under_test")
    monkeypatch.setitem(COMMANDS, "train", command)
    return calls


def states(text):
    return re.findall(r"^ +\d+ .* (finished|failed|stopped) ", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("optim.lr=1e-6,3e-6", ["1e-06", "3e-06"]),
        ("run.seed=range(1,6,2)", ["1", "3", "5"]),
        ("algo=glob(d*,exclude=dpo)", ["dapo", "distill", "dr_grpo"]),
        ("reward=[a],[a,b]", ["[a]", "[a,b]"]),
        ("reward=[a,b]", ["[a,b]"]),
        ("data.path='a,b',c d", ["'a,b'", "c d"]),
        ("data.path='a,b'", ["'a,b'"]),
        ("data.path=a\\,b", ["a,b"]),
        ("data.path=~/é.csv,~/b.csv", ["~/é.csv", "~/b.csv"]),
        ("data.path=~/é (1).csv", ["~/é (1).csv"]),
        ("optim.max_grad_norm=null,1", ["null", "1"]),
    ],
)
def test_hydras_grammar(word, values):
    assert [each.words[0].partition("=")[2] for each in expand([word])] == values


def test_points_are_the_product_and_share_a_group(trained, tmp_path):
    sweep = ["algo=grpo,dapo", "optim.lr=1e-6,3e-6", "run.seed=1,2", "run.seed=3"]
    assert main([*UNCHECKED, *sweep, "hydra.sweep.dir=rates"]) == 0
    assert [options.run.dir for options in trained] == [tmp_path / f"rates/{n}" for n in range(4)]
    assert len({options.run.sweep for options in trained}) == 1
    assert trained[0].run.sweep.startswith("rates-")
    points = [(algo, lr) for algo in ("grpo", "dapo") for lr in ("1e-6", "3e-6")]
    for options, (algo, lr) in zip(trained, points, strict=True):
        alone = compose("train", [*TINY, f"algo={algo}", f"optim.lr={lr}", "run.seed=3"])
        assert options.model_copy(update={"run": alone.run}) == alone


def test_without_a_folder_the_same_command_finds_its_own(trained):
    for seeds in ("1,2", "1,2", "1,3"):
        assert main([*UNCHECKED, f"run.seed={seeds}"]) == 0
    assert [options.run.seed for options in trained] == [1, 2, 1, 3]
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("optim.lr=1e-6,-1", r"Point 1 \(optim.lr=-1\): optim.lr=-1"),
        ("algo=grpo,dapoo", "Did you mean dapo?"),
        ("data=mcq data.path=gone.csv,lost.csv", "Point 0 .*gone.csv"),
        ("model=auto model.path=./gone,./lost", "Point 0 .*gone"),
        ("optim.lr=interval(0,1)", "is continuous"),
        ("run.seed=range(0)", "no value"),
        ("run.seed=range(1000000000)", "over 1000 points"),
        ("reward=[a],[b", "cannot be read as a sweep"),
        ("hydra/launcher=slurmm", "Did you mean slurm?"),
        ("hydra/luancher=slurm", "Did you mean hydra/launcher?"),
        ("hydra/launcher=slurm hydra.launcher.partiton=a", "Did you mean partition?"),
        ("hydra.launcher.partition=a", "one of hydra/launcher=slurm"),
        ("hydra/launcher=slurm hydra.launcher.timeout_min=soon", "timeout_min=soon"),
        ("hydra/launcher=slurm hydra.launcher.signal_delay_s=20000", "as it starts"),
        ("hydra/launcher=slurm hydra.launcher.cpus_per_gpu=0", "cpus_per_gpu=0"),
        (
            "hydra/launcher=slurm hydra.launcher.nodes=2",
            "in one place: cluster=ray cluster.nodes=2",
        ),
        ("hydra/launcher=slurm", "lacks Slurm's commands"),
        ("hydra/launcher=srun", "as launch/job.sbatch does"),
        ("cluster=ray cluster.nodes=1,2", "Point 1 .*needs hydra/launcher=slurm"),
        ("hydra.sweep.dir=a run.dir=b", "Give one of them"),
    ],
)
def test_a_mistake_in_any_point_starts_nothing(trained, capsys, monkeypatch, more, message):
    monkeypatch.setenv("PATH", "")
    assert main(["--multirun", *TINY, *more.split()]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not trained and not list(Path().iterdir())


def test_several_values_without_multirun(capsys):
    for word in ("optim.lr=1e-6,3e-6", "algo=grpo,dapo"):
        assert main([*TINY, word]) == 2
        assert "add --multirun" in capsys.readouterr().err


def test_editing_a_preset_changes_no_later_point(trained):
    write_files(Path("conf"), {"recipe/mine.yaml": "run: {steps: 5}"})
    trained.hook = lambda _: write_files(Path("conf"), {"recipe/mine.yaml": "run: {steps: 9}"})
    assert main([*UNCHECKED, "--config-dir", "conf", "recipe=mine", "run.seed=1,2"]) == 0
    assert [options.run.steps for options in trained] == [5, 5]


def test_a_failure_ends_one_point_and_only_that_one_runs_again(trained, capsys):
    command = [*UNCHECKED, "run.seed=range(3)"]
    trained.hook = lambda options: 1 / (options.run.seed - 1)
    assert main(command) == 1
    said = capsys.readouterr()
    assert states(said.out) == ["finished", "failed", "finished"]
    assert "Traceback" in said.err and "(run.seed=1) failed:\n  ZeroDivisionError" in said.err
    trained.hook = None
    assert main(command) == 0
    assert states(capsys.readouterr().out) == ["finished"] * 3
    assert [options.run.seed for options in trained] == [0, 1, 2, 1]


def test_a_point_that_finished_before_options_were_added_or_removed_stays_finished(trained):
    command = [*UNCHECKED, "run.seed=1,2", "run.dir=sweep"]
    for point in plan("train", read_launch(command))[1]:
        released = json.loads(json.dumps(point.values))
        del released["metric"], released["run"]["best_metric"]
        released["data"].pop("group_by", None)
        released["sampler"]["activation_cache_gb"] = None
        assert replace(point, values=released).options() == point.options()
        replace(point, values=released).record_outcome(Outcome("finished"))
    assert main(command) == 0 and not trained
    assert main([*command, "run.best_metric=reward/mean"]) == 0 and len(trained) == 2


def test_a_signal_ends_the_whole_sweep(trained):
    def stop(_):
        raise StoppedError("Saved.", signal.SIGINT)

    trained.hook = stop
    assert main([*UNCHECKED, "run.seed=1,2"]) == 130
    assert len(trained) == 1


def test_a_signal_in_a_points_last_step_starts_no_other(trained):
    def finish_anyway(_):
        with deferred_stop():
            signal.raise_signal(signal.SIGTERM)

    trained.hook = finish_anyway
    assert main([*UNCHECKED, "run.seed=1,2"]) == 143
    assert len(trained) == 1
    assert main([*UNCHECKED, "run.seed=1,2"]) == 0
    assert [options.run.seed for options in trained] == [1, 2]


def test_real_points_continue_are_compared_and_refuse_a_change(tiny, test_rewards, capsys):
    def sweep(*more):
        return main(["-m", *words(tiny("qwen2_5_omni"), "sweep", *SHORT, *more)])

    def stamps():
        return {path: path.stat().st_mtime_ns for path in Path("sweep").glob("[01]/**/*")}

    assert sweep("optim.lr=1e-3,1e-2", "run.steps=1") == 0
    assert sweep("optim.lr=1e-3,1e-2", "run.steps=2") == 0
    assert "Training:" in capsys.readouterr().out
    assert "optim.lr" in Path("sweep/report.html").read_text()
    for number, lr in enumerate((1e-3, 1e-2)):
        assert [line["step"] for line in lines(Path(f"sweep/{number}/metrics.jsonl"))] == [1, 2]
        assert yaml.safe_load(Path(f"sweep/{number}/config.yaml").read_text())["optim"]["lr"] == lr
    before = stamps()
    assert sweep("optim.lr=1e-3,1e-2", "run.steps=2") == 0
    assert sweep("optim.lr=1e-3,5e-3,1e-2", "run.steps=3") == 2
    assert "optim.lr: was 0.01, now 0.005" in capsys.readouterr().err
    assert sweep("optim.lr=1e-3,1e-2", "run.dir=sweep/0") == 2
    assert stamps() == before and not Path("sweep/2").exists()


def test_eval_and_check_sweep_too(tiny, capsys):
    common = ["-m", f"model.path={tiny('qwen2_5_omni').folder}", "data=sounds", "data.rows=8"]
    assert main(["check", *common, "run.seed=1,2", "hydra/launcher=slurm"]) == 0
    assert capsys.readouterr().out.count("are in order") == 2 and not list(Path().iterdir())
    more = ["data.validation_size=1,2", "sampler.max_new_tokens=2", "run.dir=scores"]
    assert main(["eval", *common, *more]) == 0
    Path("scores/0/eval.json").unlink()
    assert main(["eval", *common, *more]) == 0  # it is never skipped as finished
    totals = [json.loads(Path(f"scores/{n}/eval.json").read_text())["total"] for n in range(2)]
    assert totals == [1, 2] and Path("scores/report.html").is_file()


def test_local_jobs_show_their_failure(tiny, test_rewards, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(test_rewards), str(ROOT)]))
    more = ("data.path=gone,null", "run.steps=1", "hydra/launcher=submitit_local")
    command = words(tiny("qwen2_5_omni"), "sweep", *SHORT, *more, "hydra.launcher.check=false")
    assert main(["-m", *command]) == 2
    said = capsys.readouterr()
    assert states(said.out) == ["failed", "finished"]
    assert "cannot read data.path=gone" in said.err
    assert "cannot read" in Path(said.err.rpartition("Log: ")[2].strip()).read_text()
    assert len(lines(Path("sweep/1/metrics.jsonl"))) == 1


def test_ctrl_c_lets_local_jobs_save_and_starts_no_other(tiny, test_rewards, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(test_rewards), str(ROOT)]))
    more = ("run.seed=1,2", "run.steps=500", "run.save_every=500", "hydra/launcher=submitit_local")
    more += ("hydra.launcher.array_parallelism=1", "hydra.launcher.check=false")
    metrics, here = Path("sweep/0/metrics.jsonl"), psutil.Process()
    others = set(here.children(recursive=True))

    def press_ctrl_c():
        try:
            wait_until(lambda: metrics.is_file() and metrics.stat().st_size, 90, lambda: "a step")
        finally:  # to every process of the command, as a terminal does
            for process in (*set(here.children(recursive=True)) - others, here):
                process.send_signal(signal.SIGINT)

    with ThreadPoolExecutor() as pool:
        pressed = pool.submit(press_ctrl_c)
        assert main(["-m", *words(tiny("qwen2_5_omni"), "sweep", *SHORT, *more)]) == 130
    pressed.result()
    assert Path(f"sweep/0/checkpoints/step_{len(lines(metrics))}").is_dir()
    assert not Path("sweep/1/config.yaml").exists()


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("", {"nodes": 2, "gpus_per_node": 8, "cpus_per_task": 32, "signal_delay_s": 600}),
        ("model.device=cpu", {"gpus_per_node": None, "cpus_per_task": 8}),
        ("cluster.address=head:1", {"nodes": 1, "gpus_per_node": None}),
        ("hydra.launcher.gres=gpu:h100:8", {"gpus_per_node": None, "gres": "gpu:h100:8"}),
        ("hydra.launcher.timeout_min=4", {"timeout_min": 4, "signal_delay_s": 60}),
        (
            "hydra/launcher=modules hydra.launcher.account=007",
            {"account": "007", "timeout_min": 240},
        ),
        ("hydra/launcher=pyxis", {"partition": "batch", "nodes": 2}),
        ("hydra/launcher=apptainer", {"mem_per_gpu": "120G"}),
    ],
)
def test_what_slurm_is_asked_for(more, expected):
    cluster = ["cluster=ray", "cluster.nodes=2", "cluster.workers_per_node=8"]
    sites = f"--config-dir={ROOT / 'launch/sites'}"
    launch = read_launch([*TINY, *cluster, sites, "hydra/launcher=slurm", *more.split()])
    _, (point,) = plan("train", launch)
    assert expected.items() <= slurm.sbatch_parameters(point, launch.launcher, Path()).items()


def test_the_plugin_writes_the_batch_script_and_nothing_waits(tmp_path, monkeypatch):
    write_files(tmp_path / "bin", {"sbatch": "#!/bin/sh\necho Submitted batch job 7", "srun": ""})
    for program in (tmp_path / "bin").iterdir():
        program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    keys = ["mem_gb=4", "qos=low", "python=py", "name=mine", "signal_delay_s=45"]
    more = ["run.seed=1,2", "hydra/launcher=slurm", *(f"hydra.launcher.{key}" for key in keys)]
    launch = read_launch([*UNCHECKED, *more])
    _, points = plan("train", launch)
    slurm.submit(points, launch.launcher, tmp_path / "logs")
    assert [point.job().id for point in points] == ["7_0", "7_1"]
    script = Path("logs/7_submission.sh").read_text()
    flags = "mem=4GB qos=low job-name=mine signal=USR2@45 time=240 ntasks-per-node=1 array=0-1%2"
    assert {f"#SBATCH --{flag}" for flag in flags.split()} <= set(script.splitlines())
    assert " py -u -m submitit" in script


def test_a_local_job_gets_its_devices_and_its_warning(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(local, "_visible_gpus", lambda: ["GPU-a", "GPU-b"])
    monkeypatch.setattr(
        "submitit.local.local.start_controller",
        lambda **given: started.append(given) or SimpleNamespace(pid=7, poll=lambda: 0),
    )
    more = ["hydra/launcher=submitit_local", "hydra.launcher.gpus_per_node=2"]
    launch = read_launch([*UNCHECKED, *more])
    local.run_in_processes(plan("train", launch)[1], launch.launcher, tmp_path)
    assert [(each["timeout_min"], each["signal_delay_s"]) for each in started] == [(60, 600)]
    assert pickle.loads(Path("7_submitted.pkl").read_bytes()).function.devices == "GPU-a,GPU-b"


@pytest.mark.parametrize("text", ["partition: a", "defaults: [site]", "setup: ['${X}']", "[a"])
def test_a_bad_site_preset_is_named(text):
    write_files(Path("conf"), {"hydra/launcher/site.yaml": text})
    with pytest.raises(UserError, match=r"site\.yaml"):
        read_launch(["--config-dir=conf", "hydra/launcher=site"])


def test_help_shows_the_launchers_keys(capsys):
    assert main(["-m", *TINY, "algo=grpo,dapo", "hydra/launcher=slurm", "--help"]) == 0
    assert "hydra.launcher.timeout_min=240" in capsys.readouterr().out
