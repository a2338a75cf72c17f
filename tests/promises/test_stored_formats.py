"""What releases stored. These files are never made again: a new format adds a folder."""

import json
from pathlib import Path

import pytest
import torch

import omni_rl
from omni_rl.cli.main import main
from omni_rl.models.weights.tensor_files import TensorFiles
from tests.support.stored import RUNS, assert_resumes, unpack

CHECKPOINT = "run/checkpoints/step_2"
# tests/backends resumes the sharded one, on Ray.
LOCAL_RUNS = [(release, name) for release, name in RUNS if name != "sharded"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda release, name: unpack(release, tmp_path)[name]


@pytest.mark.parametrize(("release", "name"), LOCAL_RUNS)
def test_it_resumes_to_the_same_next_step(stored, release, name):
    assert_resumes(stored(release, name), name)


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_it_exports_its_weights_and_reports(stored, release, name):
    tensor = stored(release, name)["tensor"]
    assert main(["export", f"checkpoint={name}/checkpoints/step_2", "to=model"]) == 0
    exported = TensorFiles(Path("model"))[tensor["name"]].flatten()[:8]
    torch.testing.assert_close(exported, torch.tensor(tensor["values"]), rtol=1e-6, atol=0)
    assert main(["report", name]) == 0


@pytest.mark.parametrize("release", sorted({release for release, _ in RUNS} - {"format_1"}))
def test_an_evaluation_reports_and_its_export_scores_the_same_again(stored, release):
    expected = stored(release, "evaluation")
    omni_rl.evaluate(*expected["words"], "run.dir=again")
    assert main(["report", "evaluation", "again", "to=both.html"]) == 0
    again = omni_rl.evaluate(*expected["words"], "run.dir=evaluation")
    assert again.scores["wer"]["value"] == expected["wer"]


@pytest.mark.parametrize(
    ("command", "newer"),
    [("train", "run"), *((command, CHECKPOINT) for command in ("train", "export", "eval"))],
)
def test_a_newer_format_is_refused_by_name(stored, capsys, command, newer):
    """It may have none of today's other entries, and is never taken for a damaged one."""
    expected = stored("format_1", "run")
    file = Path(newer, "config.yaml" if newer == "run" else "checkpoint.json")
    file.write_text(json.dumps({"format_version": 99}))
    kept = [file, Path("run/metrics.jsonl"), *Path(CHECKPOINT).rglob("*.safetensors")]
    before = [path.read_bytes() for path in kept]
    words = {
        "train": [*expected["words"], "run.steps=3"],
        "export": [f"checkpoint={CHECKPOINT}", "to=a"],
        "eval": [f"model.path={CHECKPOINT}", "data=sounds"],
    }
    assert main([command, *words[command]]) == 2
    assert f"{newer} has format_version 99" in capsys.readouterr().err
    assert [path.read_bytes() for path in kept] == before


def test_the_same_command_finds_a_run_that_old_defaults_named(stored):
    words = [
        each for each in stored("format_1_6165645", "whisper")["words"] if "run.dir" not in each
    ]
    Path("runs").mkdir()
    folder = Path("whisper").rename("runs/grpo-asr-0123abcd").resolve()
    assert omni_rl.train(*words, "run.steps=2").dir == folder
    assert [path.name for path in Path("runs").iterdir()] == [folder.name]
    with pytest.raises(omni_rl.UserError, match="keep_apart: was as_given, now speakers"):
        omni_rl.train(*words, f"run.dir={folder}", "data.keep_apart=speakers")
