"""What a job asks Slurm for, what is ready before it queues, and when it is requeued."""

import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
from submitit.local.local import LOCAL_REQUEUE_RETURN_CODE as REQUEUED

from omni_rl.cli.main import main
from omni_rl.config import compose
from omni_rl.core.errors import RuinedError
from omni_rl.engine.plan.resources import host_memory_bytes
from omni_rl.models.options import AutoModelOptions
from omni_rl.sweeps import job, slurm
from omni_rl.sweeps.planning import plan
from omni_rl.sweeps.points import Outcome, Point
from omni_rl.sweeps.summary import summarise
from omni_rl.sweeps.words import read_launch
from tests.support.hub import serving_hub
from tests.support.packages import write_files

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TINY = ["model=tiny_omni", "data=sounds"]
DRY = ["hydra/launcher=slurm", "hydra.launcher.dry_run=true"]


@pytest.fixture(autouse=True)
def without_slurm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


def programs(**scripts):
    write_files(Path("bin"), {name: f"#!/bin/sh\n{text}" for name, text in scripts.items()})
    for program in Path("bin").iterdir():
        program.chmod(0o755)


def flags(script):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=(.*)", script, re.M))


@pytest.mark.parametrize(
    ("recipe", "folder"),
    [("audiomcq_30b", "qwen3-omni-30b"), ("audiomcq_7b", "qwen2.5-omni-7b")],
)
def test_a_dry_run_asks_for_the_estimated_memory(test_data, capsys, monkeypatch, recipe, folder):
    """Also by the model's name alone, when the Hub does not give its config."""
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: 1 / 0)
    local = [f"recipe={recipe}", f"model.path={test_data / 'qwen-metadata' / folder}"]
    options = compose("train", local)
    needed = host_memory_bytes(options, options.model.build())
    assert needed > 280e9
    for words in (local, local[:1]):
        assert main(["--multirun", *words, *DRY]) == 0
        asked = flags(capsys.readouterr().out)
        assert needed <= int(asked["mem"].removesuffix("GB")) * 2**30 < 1.3 * needed
        assert (asked["nodes"], asked["cpus-per-task"]) == (str(options.cluster.nodes), "32")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("words", "memory"),
    [
        ("hydra.launcher.mem_gb=7", "7GB"),
        ("hydra.launcher.mem_per_gpu=9G", None),
        ("hydra.launcher.additional_parameters.mem_per_cpu=1G", None),
        ("hydra.launcher.additional_parameters.mem=0", "0"),
        ("cluster=ray cluster.address=head:1", None),
        ("model=auto model.path=/on/the/nodes", None),
        ("model=auto model.path=/on/the/nodes cluster=ray cluster.workers_per_node=8", "0GB"),
    ],
)
def test_memory_that_is_given_or_cannot_be_estimated(capsys, words, memory):
    assert main([*TINY, *DRY, *words.split()]) == 0
    assert flags(capsys.readouterr().out).get("mem") == memory


@pytest.mark.parametrize("command", [["eval", *TINY], ["doctor"]])
def test_other_commands_ask_for_memory_too(capsys, command):
    assert main([*command, *DRY]) == 0
    assert 4 < int(flags(capsys.readouterr().out)["mem"].removesuffix("GB")) < 16


@pytest.mark.parametrize("seeds", ["1", "1,2"])
def test_a_dry_run_prints_the_script_that_is_submitted(capsys, seeds):
    words = ["-m", *TINY, f"run.seed={seeds}", "run.dir=sweep", "hydra.launcher.python=py"]
    assert main([*words, *DRY]) == 0
    printed = capsys.readouterr().out
    programs(sbatch="echo Submitted batch job 7", srun="")
    launch = read_launch([*words, DRY[0]])
    slurm.submit(plan("train", launch)[1], launch.launcher, Path("sweep/logs").resolve())
    assert printed.strip().endswith(Path("sweep/logs/7_submission.sh").read_text().strip())


def test_weights_are_cached_before_the_queue_and_the_job_keeps_their_commit(tiny, tmp_path):
    cached = tmp_path / "home/hub/models--acme--tiny/snapshots"
    listing = f"echo {cached}/*/*.safetensors > {tmp_path}/at_submission"
    programs(sbatch=f"{listing}; echo Submitted batch job 7", srun="", squeue="echo 7 PENDING")
    words = ["model.path=acme/tiny", "data=sounds", "algo=sft", "run.steps=1", "run.dir=run"]
    words += ["data.validation_size=0", "run.export=false"]
    with serving_hub(tiny("qwen2_5_omni").folder, tmp_path / "home") as hub:
        assert main([*words, *DRY]) == 0
        assert list(cached.glob("*/config.json")) and not list(cached.glob("*/*.safetensors"))
        assert main([*words, DRY[0], "hydra.launcher.wait=false"]) == 0
        shards = [Path(name) for name in Path("at_submission").read_text().split()]
        assert shards and all(shard.is_file() for shard in shards)
        assert json.loads(Path("run/hub_commits.json").read_text()) == {
            "model/acme/tiny": hub.commit
        }
        hub.commit = "b" * 40
        assert AutoModelOptions(path="acme/tiny").build().folder.name == hub.commit
        hub.requests.clear()
        assert main(words) == 0
        assert not hub.requests


@pytest.mark.parametrize(
    ("command", "saves", "statuses"),
    [
        ("train", [0, 0], [REQUEUED, 1]),
        ("train", [0, 1, 0, 1, 0, 0], [REQUEUED] * 5 + [1]),
        ("eval", [1, 1, 0, 0], [REQUEUED] * 3 + [1]),
        ("train", [1] * 7, [REQUEUED] * 6 + [128 + signal.SIGUSR2]),
    ],
)
def test_a_job_fails_after_two_time_limits_without_progress(monkeypatch, command, saves, statuses):
    _, (point,) = plan(command, read_launch([*TINY, "run.dir=run"]))
    starts = enumerate(saves, 1)
    point.folder.mkdir()

    def work_until_warned(self, options):
        number, does_save = next(starts)
        if does_save and command == "train":
            Path(f"run/checkpoints/step_{number}").mkdir(parents=True)
        elif does_save:
            Path("run/replies.jsonl").write_text("{}\n" * number)
        signal.raise_signal(signal.SIGUSR2)
        time.sleep(60)

    monkeypatch.setattr(Point, "run", work_until_warned)
    handlers = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGUSR2, signal.SIGCONT)}
    try:
        assert [job._run(point, 6, "7", 0) for _ in saves] == statuses
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert (
        "max_num_timeout=6" if all(saves) else "2 time limits in a row"
    ) in point.outcome().cause


def test_a_ruined_run_is_not_requeued(monkeypatch, tmp_path):
    _, (point,) = plan("train", read_launch([*TINY, "run.dir=run"]))
    point.folder.mkdir()

    def ruin(self, options):
        raise RuinedError("Stopped at step 20.")

    monkeypatch.setattr(Point, "run", ruin)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    requeue = tmp_path / "requeue"
    for name, value in {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, job.REQUEUE_FILE: requeue}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(SystemExit, match="3"):
        job.run_slurm_task(point, 6)
    assert not requeue.exists() and point.outcome().state == "failed"


@pytest.mark.parametrize("variable", ["SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"])
def test_the_batch_script_hands_the_jobs_cpus_to_srun(tmp_path, variable):
    programs(srun='echo "$@"')
    script = ROOT / "launch/job.sbatch"
    settings = {"PATH": f"{tmp_path}/bin:{os.defpath}", variable: "48"}
    assert (
        "--cpus-per-task=48"
        in subprocess.check_output(["/bin/bash", script], env=settings, text=True).split()
    )
    assert {"cpus-per-task": "32", "mem": "0"}.items() <= flags(script.read_text()).items()


def test_a_dry_run_adds_up_the_sweep(capsys):
    words = ["-m", "recipe=audiomcq_30b", "optim.lr=1e-6,2e-6", "run.seed=0,1,2", *DRY]
    assert main(words) == 0
    said = capsys.readouterr().out
    assert "# Points 0, 1, 2, 3, 4, 5, each:" in said
    assert "1,000 steps of 32 prompts x 8 replies: 256,000 episodes" in said
    controls = "256 again in silence, and 256 swapped in the first and last"
    assert f"101 times on 256 rows, {controls}: 52,224 episodes, 17% of all" in said
    assert "GPUs at once: up to 192" in said and "requeued 100 times" in said
    each, total = map(float, re.findall(r"Disk: ([\d.]+) GB", said))
    assert total == pytest.approx(6 * each, abs=1) and each > 8 * 12 * 31
    assert main([*words, "hydra.launcher.array_parallelism=2", "data.validation_size=0.1"]) == 0
    said = capsys.readouterr().out
    assert "GPUs at once: up to 64" in said and "`check` counts the steps" in said


def test_a_sweep_does_not_say_that_a_ruined_point_resumes(tmp_path):
    points = plan("train", read_launch(["-m", *TINY, "run.seed=1,2", "run.dir=sweep"]))[1]
    outcomes = iter([Outcome("failed", "Stopped at step 20.", RuinedError.exit_status)] * 2)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuinedError) as raised:
        patch.setattr(Point, "outcome", lambda self: next(outcomes))
        summarise(tmp_path, points, {})
    assert "2 stopped as ruined" in str(raised.value) and "resumes" not in str(raised.value)
