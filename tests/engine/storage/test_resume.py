import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import omni_rl
from omni_rl import BadRowError
from omni_rl.algos.grpo import Grpo
from omni_rl.cli.main import main
from omni_rl.engine.storage.checkpoints import Checkpoints
from omni_rl.engine.storage.run_logger import Validation
from omni_rl.engine.train import validator
from omni_rl.engine.train.sources import RolloutSource
from omni_rl.learners.torch_learner import TorchLearner
from omni_rl.models.options import AutoModelOptions, read_marker
from omni_rl.models.weights.tensor_files import TensorFiles
from omni_rl.testing import FAMILIES
from omni_rl.testing.cases import randomise
from tests.support.runs import assert_same_run, at_step, lines, train, words
from tests.support.tables import question, write_jsonl, write_questions

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("test_rewards")]

LONG = ("run.steps=6", "run.save_every=2", "run.eval_every=3", "optim.schedule=linear")
LONG += ("optim.warmup_steps=1",)


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen2_5_omni")


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory, test_rewards):
    return train(model, tmp_path_factory.mktemp("unbroken"), *LONG)


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(model, unbroken, tmp_path, test_rewards, capsys):
    command = [sys.executable, "-m", "omni_rl", *words(model, tmp_path, *LONG)]
    path = os.pathsep.join([str(test_rewards), "."])
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": path}) as process:
        metrics = tmp_path / "metrics.jsonl"
        while not metrics.exists() or metrics.read_text().count("\n") < 3:
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        train(model, tmp_path, *LONG, status=2)
        process.kill()
    assert "Another run is using" in capsys.readouterr().err
    assert_same_run(train(model, tmp_path, *LONG), unbroken)


@pytest.mark.parametrize(
    ("family", "more"),
    [
        (FAMILIES[1], ()),
        (FAMILIES[1], ("model.dtype=bfloat16", "algo.updates_per_step=2")),
        (FAMILIES[0], ("learner.lora.rank=2",)),
        (FAMILIES[0], ("algo=sft",)),
    ],
)
def test_a_larger_run_steps_continues_exactly(tiny, tmp_path, family, more):
    more = (*more, "data.validation_size=0")
    whole = train(tiny(family), tmp_path / "whole", "run.steps=3", *more)
    train(tiny(family), tmp_path / "parts", "run.steps=2", *more)
    assert_same_run(train(tiny(family), tmp_path / "parts", "run.steps=3", *more), whole)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(model, unbroken, tmp_path, monkeypatch, number):
    at_step(monkeypatch, 3, lambda: os.kill(os.getpid(), number))
    train(model, tmp_path, *LONG, status=128 + number)
    assert Checkpoints(tmp_path).steps() == [2, 3]
    # Step 3's validation is due, and is left to the resume.
    assert ["val/rows" in line for line in lines(tmp_path / "metrics.jsonl")] == [False] * 3
    assert_same_run(train(model, tmp_path, *LONG), unbroken)


def test_a_full_disk_in_a_save_loses_nothing(model, unbroken, tmp_path, monkeypatch, capsys):
    def save_until_full(learner, folder):
        (folder / "half.safetensors").write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device", str(folder))

    with monkeypatch.context() as patch:
        at_step(patch, 3, lambda: patch.setattr(TorchLearner, "save", save_until_full))
        train(model, tmp_path, *LONG, status=2)
    assert "Free some space" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_2"]
    assert_same_run(train(model, tmp_path, *LONG), unbroken)


@pytest.mark.parametrize("damage", ["truncated", "overwritten", "state"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    model, unbroken, tmp_path, capsys, damage
):
    run = shutil.copytree(unbroken, tmp_path / "run")
    newest = run / "checkpoints" / "step_6"
    file = newest / "checkpoint.json" if damage == "state" else next(newest.rglob("*.safetensors"))
    content = file.read_bytes()
    file.write_bytes(content[:-64] + (b"\x7f" * 64 if damage == "overwritten" else b""))
    assert_same_run(train(model, run, *LONG), unbroken)
    assert "Falling back to step 4" in capsys.readouterr().err


def test_a_changed_digit_in_a_checkpoint_s_progress_is_damage(unbroken, tmp_path):
    shutil.copytree(unbroken / "checkpoints", tmp_path / "checkpoints")
    file = tmp_path / "checkpoints" / "step_6" / "checkpoint.json"
    file.write_text(file.read_text().replace('"position": 12', '"position": 13'))
    assert Checkpoints(tmp_path).latest().step == 4


def test_options_that_change_the_result_are_refused_by_name(model, unbroken, capsys):
    train(model, unbroken, *LONG, "optim.lr=0.5", "algo.group_size=3", status=2)
    error = capsys.readouterr().err
    assert "optim.lr: was 0.001, now 0.5" in error and "algo.group_size" in error
    train(model, unbroken, *LONG, "learner.micro_batch_tokens=99")
    assert len(lines(unbroken / "metrics.jsonl")) == 6


def test_the_last_and_the_best_checkpoints_are_kept(model, tmp_path, monkeypatch):
    scores = iter([0.1, 0.9, 0.3, 0.8, 0.2, 0.0])
    monkeypatch.setattr(Validation, "score", lambda *_: ("loss", next(scores)))
    keep = ("run.keep_last=1", "run.keep_best=2", "run.save_every=1", "run.export=false")
    train(model, tmp_path, "algo=sft", "run.steps=6", *keep)
    assert Checkpoints(tmp_path).steps() == [2, 4, 6]


def test_every_new_best_is_saved_and_linked(model, tmp_path, monkeypatch):
    scores = iter([0.1, 0.9, 0.3, 0.8, 0.2, 0.95, 0.0])
    monkeypatch.setattr(Validation, "score", lambda *_: ("loss", next(scores)))
    more = ("algo=sft", "run.keep_last=1", "run.eval_every=1")
    train(model, tmp_path, *more, "run.steps=4")
    best = tmp_path / "checkpoints" / "best"
    assert Checkpoints(tmp_path).steps() == [2, 4] and best.readlink() == Path("step_2")
    exported = omni_rl.export(f"checkpoint={best}", f"to={tmp_path}/best")
    assert (read_marker(exported)["step"], read_marker(tmp_path / "model")["step"]) == (2, 4)
    train(model, tmp_path, *more, "run.steps=7")
    assert Checkpoints(tmp_path).steps() == [6, 7] and best.readlink() == Path("step_6")


@pytest.mark.parametrize("start", ["model", "adapter"])
def test_a_run_outlives_the_extension_of_the_one_that_it_started_from(model, tmp_path, start):
    sft, first = ("algo=sft", "learner.lora.rank=2", "optim.warmup_steps=0"), tmp_path / "first"
    train(model, first, *sft, "run.steps=1")
    later = (*sft, f"model.path={first / start}")
    unbroken = train(model, tmp_path / "unbroken", *later, "run.steps=2", "run.eval_every=1")
    second = train(model, tmp_path / "second", *later, "run.steps=1")
    merged = dict(AutoModelOptions(path=str(second / "adapter")).build().files)

    train(model, first, *sft, "run.steps=2")
    assert [read_marker(first / f"model{end}")["step"] for end in ("", "-1", "-2")] == [2, 1, 2]
    again = omni_rl.export(f"checkpoint={second}/checkpoints/step_1", f"to={tmp_path}/again")
    assert TensorFiles(again).fingerprint() == TensorFiles(second / "model").fingerprint()
    reopened = dict(AutoModelOptions(path=str(second / "adapter")).build().files)
    torch.testing.assert_close(reopened, merged, rtol=0, atol=0)
    assert_same_run(train(model, second, *later, "run.steps=2"), unbroken)


@pytest.mark.parametrize(
    ("owner", "name", "error", "saved"),
    [
        (RolloutSource, "next", BadRowError("a clip is corrupt"), [2, 3]),
        (RolloutSource, "next", ConnectionError("an environment's own"), [2, 3]),
        (TorchLearner, "logprobs", MemoryError("in the reference's pass"), [2, 3]),
        (Grpo, "annotate", SystemExit(0), [2, 3]),
        # The weights may be partly updated then.
        (TorchLearner, "train_step", MemoryError("in the update"), [2]),
    ],
)
def test_any_error_keeps_the_last_finished_step(
    model, unbroken, tmp_path, monkeypatch, owner, name, error, saved
):
    original = getattr(owner, name)

    def failing(*arguments):
        result = original(*arguments)
        if (tmp_path / "metrics.jsonl").exists() and len(lines(tmp_path / "metrics.jsonl")) == 3:
            raise error
        return result

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(owner, name, failing)
        omni_rl.train(words(model, tmp_path, *LONG, "run.keep_best=0"))  # or step 3 is the best
    assert Checkpoints(tmp_path).steps() == saved
    assert_same_run(train(model, tmp_path, *LONG), unbroken)


def test_an_error_in_validation_keeps_its_step(model, tmp_path, monkeypatch):
    async def failing(*_, **__):
        raise BadRowError("a clip is corrupt")

    with monkeypatch.context() as patch:
        patch.setattr(validator, "validate_answers", failing)
        train(model, tmp_path, "algo=sft", "run.steps=3", status=2)
    assert Checkpoints(tmp_path).steps() == [3] and len(lines(tmp_path / "metrics.jsonl")) == 3
    metrics = lines(train(model, tmp_path, "algo=sft", "run.steps=3") / "metrics.jsonl")
    assert ["val/accuracy" in line for line in metrics] == [False, False, True]


def test_a_base_model_that_has_changed_is_refused(model, tmp_path, capsys):
    base = shutil.copytree(model.folder, tmp_path / "base")
    more = ("algo=sft", "learner.lora.rank=2", f"model.path={base}", "run.export=false")
    train(model, tmp_path / "run", *more, "run.steps=1")
    randomise(base)
    train(model, tmp_path / "run", *more, "run.steps=2", status=2)
    export = ["export", f"checkpoint={tmp_path}/run/checkpoints/step_1", f"to={tmp_path}/out"]
    assert main(export) == 2 and main([*export, f"base={model.folder}"]) == 0
    assert capsys.readouterr().err.count("not those that this run started from") == 2


@pytest.mark.parametrize("change", ["order", "answer", "column", "validation", "blank line"])
def test_changed_data_is_refused(model, tmp_path, capsys, change):
    rows, held = [question(n, level=1) for n in range(4)], [question(0, id="held")]
    data = ["data=mcq", f"data.path={(path := write_questions(tmp_path, rows))}", "algo=sft"]
    data += [f"data.validation_path={write_jsonl(tmp_path / 'held.jsonl', held)}"]
    train(model, tmp_path / "run", *data, "run.steps=1", "run.export=false")
    edited = {"answer": rows[1] | {"answer": "owl"}, "column": rows[1] | {"level": 2}}
    rows[1] = edited.get(change, rows[1])
    write_jsonl(Path(path), rows[::-1] if change == "order" else rows)
    Path(path).write_text(Path(path).read_text() + "\n\n")
    write_jsonl(
        tmp_path / "held.jsonl", [question(1, id="held")] if change == "validation" else held
    )
    status = 0 if change == "blank line" else 2
    train(model, tmp_path / "run", *data, "run.steps=2", "run.export=false", status=status)
    assert ("The data has changed" in capsys.readouterr().err) == bool(status)


def test_a_log_that_was_cut_inside_a_line_is_continued_after_its_last_whole_one(
    model, unbroken, tmp_path
):
    run = shutil.copytree(unbroken, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/step_6")
    text = (run / "metrics.jsonl").read_text()
    (run / "metrics.jsonl").write_text(text[: text.index('{"step": 3') + 20])
    assert [x["step"] for x in lines(train(model, run, *LONG) / "metrics.jsonl")] == [1, 2, 5, 6]
