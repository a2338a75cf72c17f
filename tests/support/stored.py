"""The runs that releases stored, as `tests/promises/store_runs.py` lays them out."""

import json
import shutil
from pathlib import Path

import pytest

from omni_rl.cli.main import main
from tests.support.runs import lines

STORED = Path(__file__).parents[1] / "promises" / "stored"
RUNS = sorted(each.parts[-3:-1] for each in STORED.glob("*/*/checkpoints"))


def unpack(release, folder):
    """Copies a release's files, and returns what is expected of each run."""
    shutil.copytree(STORED / "format_1/base", folder / "base")
    shutil.copytree(STORED / release, folder, symlinks=True, dirs_exist_ok=True)
    for file in (*folder.rglob("*.json"), *folder.rglob("*.yaml")):
        if "ROOT/" not in (text := file.read_text()):
            continue
        file.write_text(text.replace("ROOT/", f"{folder.resolve()}/"))
    expected = json.loads((folder / "expected.json").read_text())
    return {"run": expected} if release == "format_1" else expected


def assert_resumes(expected, name, again=True):
    """To the third step that the release itself logged."""
    assert main([*expected["words"], "run.steps=3"]) == 0
    metrics = lines(Path(name, "metrics.jsonl"))
    assert [line["step"] for line in metrics] == [1, 2, 3]
    found = {key: metrics[2][key] for key in expected["step_3"]}
    assert found == pytest.approx(expected["step_3"], rel=1e-4)
    if again:  # its config.yaml is now of today's format
        assert main([*expected["words"], "run.steps=3"]) == 0
