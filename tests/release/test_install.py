"""Installing as a user does: in a new environment, away from the checkout."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PINS = ("--constraint", ROOT / "constraints.txt")
EXTRAS = sorted(
    tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
)


def run(*command, folder=None, status=0):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == status, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_and_a_missing_extra_names_its_command(wheel, source, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    programs = tmp_path / "env" / "bin"
    run(programs / "pip", "install", *PINS, wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
    output = run(programs / "omni-rl", "demo", "run.steps=5", folder=tmp_path)
    assert "then GRPO" in output
    assert next((tmp_path / "env").glob("lib/*/site-packages/omni_rl/py.typed"))
    tiny = ("model=tiny_omni", "data=sounds", "run.steps=1")
    choices = {"ray": "cluster=ray", "vllm": "sampler=vllm", "megatron": "learner=megatron"}
    choices |= {"wandb": "logger=wandb", "tensorboard": "logger=tensorboard"}
    for extra, word in choices.items():
        error = run(programs / "omni-rl", *tiny, word, folder=tmp_path, status=2)
        assert f'pip install ".[{extra}]"' in error and "Traceback" not in error


@pytest.mark.parametrize("extras", [*EXTRAS, ",".join(EXTRAS)])
def test_extras_resolve(extras, tmp_path):
    (tmp_path / "wanted.txt").write_text(f"omni-rl[{extras}] @ {ROOT.as_uri()}")
    output = run(
        sys.executable, "-m", "uv", "pip", "compile", "--no-cache", *PINS, tmp_path / "wanted.txt"
    )
    assert "torch==2.13.0" in output
