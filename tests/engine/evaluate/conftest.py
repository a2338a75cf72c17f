"""Validation, `eval` and `score`, on rows that say what the model replies."""

import json

import pytest

from omni_rl.cli.main import main
from tests.support import scripted
from tests.support.packages import install_package
from tests.support.runs import lines
from tests.support.scripted import rows_of
from tests.support.tables import write_clip, write_jsonl


@pytest.fixture(autouse=True)
def plugins(monkeypatch, tmp_path):
    install_package(monkeypatch, tmp_path / "site", "scripted", scripted.PLUGINS)
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "a.wav", 440)


@pytest.fixture
def commands(tiny, tmp_path):
    model = [f"model.path={tiny('qwen2_5_omni').folder}", "sampler.max_new_tokens=2"]
    model.append("env=scripted")

    class Commands:
        def data(self, rows):
            return ["data=chat", f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}"]

        def train(self, rows, *words, status=0, on=None):
            train = write_jsonl(tmp_path / "train.jsonl", on or rows_of([("a", "a")]))
            given = [*model, "data=chat", f"data.path={train}", "algo.prompts_per_step=1"]
            given += [f"data.validation_path={write_jsonl(tmp_path / 'held.jsonl', rows)}"]
            given.append("data.keep_apart=as_given")  # every row has the same clip
            given += ["algo.group_size=2", "algo.kl_coef=0", "run.export=false", "run.steps=1"]
            assert main([*given, "run.eval_at_start=false", "run.dir=run", *words]) == status
            return status or lines(tmp_path / "run/metrics.jsonl")

        def eval(self, rows, *words, folder="eval", status=0):
            assert main(["eval", *model, *self.data(rows), f"run.dir={folder}", *words]) == status
            return status or json.loads((tmp_path / folder / "eval.json").read_text())

        def score(self, rows, predictions, *words, folder="score"):
            if isinstance(predictions, list):
                given = [{"id": f"u{n}", "model_output": x} for n, x in enumerate(predictions)]
                predictions = write_jsonl(tmp_path / f"{folder}.jsonl", given)
            given = [*self.data(rows), f"predictions={predictions}", f"run.dir={folder}"]
            assert main(["score", *given, *words]) == 0
            return json.loads((tmp_path / folder / "eval.json").read_text())

    return Commands()
