"""`doctor` on the torch back ends. tests/backends has it on Ray, vLLM and Megatron."""

import re
from pathlib import Path

import pytest
import torch

from omni_rl.cli.main import main
from omni_rl.cluster.local import LocalClusterOptions, LocalWorkers
from omni_rl.config import compose
from omni_rl.engine.commands.doctor import Stages
from omni_rl.learners.torch_learner import TorchLearner
from tests.support.replays import frozen, record

pytestmark = pytest.mark.slow

STAGES = [
    "libraries",
    "model",
    "start",
    "sample",
    "graphs",
    "train",
    "publish",
    "sleep",
    "wake",
    "save",
    "resume",
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def passed(said):
    return re.findall(r"^ok +(\w+)", said, re.M)


@pytest.mark.parametrize(
    "words",
    ["", "model=tiny_omni_moe model.dtype=bfloat16 learner.lora.rank=4"],
    ids=["defaults", "as on a GPU"],
)
def test_every_stage_passes_and_only_the_report_is_left(capsys, words):
    assert main(["doctor", *words.split()]) == 0
    said = capsys.readouterr().out
    assert passed(said) == STAGES and f"torch {torch.__version__}" in said
    (report,) = Path("runs/doctor").iterdir()
    assert said.startswith(report.read_text()) and "Every stage passed" in report.read_text()


@pytest.mark.parametrize(
    ("capture", "finding"),
    [(record, "; with CUDA graphs, sampler and"), (frozen, "because a replayed step differs")],
)
def test_it_says_whether_graphs_were_used(monkeypatch, capsys, capture, finding):
    for module in ("engine.commands.doctor", "samplers.torch_sampler"):
        monkeypatch.setattr(f"omni_rl.{module}.device_capture", lambda model: capture)
    assert main(["doctor"]) == 0
    assert finding in capsys.readouterr().out


def test_a_sampler_that_keeps_its_old_weights_fails_that_stage(monkeypatch, capsys):
    def with_a_copy(self, learner, sampler, setup):
        return LocalWorkers(learner.build(setup), sampler.build(setup.model))

    monkeypatch.setattr(LocalClusterOptions, "build", with_a_copy)
    monkeypatch.setattr(LocalWorkers, "publish", lambda *_: None)
    assert main(["doctor"]) == 1
    said = capsys.readouterr().out
    assert passed(said) == STAGES[:6] and "FAILED  publish   The sampler and the learner" in said


def test_a_resume_that_forgets_the_optimizer_fails_that_stage(monkeypatch, capsys):
    load = TorchLearner.load

    def forget(self, folder):
        load(self, folder)
        self._optimizer._adam.state.clear()

    monkeypatch.setattr(TorchLearner, "load", forget)
    assert main(["doctor"]) == 1
    assert "FAILED  resume    The optimizer did not continue" in capsys.readouterr().out


def test_a_failure_shows_no_secret(monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", token := "hf_not_a_real_token")

    def fail(_):
        raise RuntimeError(f"{token} was refused by http://ann:{token[::-1]}@localhost")

    monkeypatch.setattr(LocalClusterOptions, "require_installed", fail)
    assert main(["doctor", "sampler=vllm", f"sampler.engine_args.hf_token={token[::-1]}"]) == 1
    said = "".join([*capsys.readouterr(), Path("runs/doctor/doctor.txt").read_text()])
    assert "FAILED  libraries Traceback" in said and "[$HF_TOKEN] was refused" in said
    assert token not in said and token[::-1] not in said


@pytest.mark.parametrize("recipe", ["audiomcq_7b", "audiomcq_30b"])
def test_the_model_is_made_to_fit_a_recipes_layout(tmp_path, recipe):
    options = compose("doctor", [f"recipe={recipe}"])
    assert options.sampler.tensor_parallel > 1
    stages = Stages(options, tmp_path)
    assert ("moe" in stages.model()) == ("30b" in recipe)
    stages.close()
