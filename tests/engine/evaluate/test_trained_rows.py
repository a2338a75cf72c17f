"""`eval` leaves out what any stage of a model was trained on."""

import json
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import yaml

import omni_rl
from omni_rl import UserError
from omni_rl.cli.main import main
from omni_rl.config import compose
from omni_rl.engine.dataset.splits import open_splits
from omni_rl.engine.evaluate.leakage import (
    RECORD_FILES,
    record_trained_rows,
    trained_rows,
    unseen_rows,
)
from omni_rl.engine.evaluate.selection import select_rows
from tests.support.tables import question, write_clip, write_jsonl

pytestmark = pytest.mark.slow

SHORT = "sampler.max_new_tokens=2"


def table(name, rows):
    for row in rows:
        write_clip(Path(row["audio"]))
    return ["data=mcq", f"data.path={write_jsonl(Path(f'{name}.jsonl').resolve(), rows)}"]


def stage(name, rows, *words, base=None):
    """The folder of a run on `rows`, without its training."""
    data = compose("train", [*table(name, rows), *words]).data
    (folder := Path(name)).mkdir()
    config = {"format_version": 1, "algo": {}, "model": {"path": base}}
    config["data"] = data.model_dump(mode="json")
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    record_trained_rows(folder, open_splits(data).trained, base)
    return name


def data_of(words):
    return compose("score", [*words, "predictions=unread.json"]).data


def scored(model, words, keep_all=False):
    data = data_of(words)
    split, tasks = select_rows(data, "auto", strict=True)
    tasks, notes = unseen_rows(data, tasks, trained_rows([model], data, split), keep_all)
    return [task.id for task in tasks], notes


def test_a_trained_clip_under_another_question_is_left_out_after_any_stage():
    first = stage("first", [question(n) for n in range(3)], "data.validation_size=0")
    second = stage("second", [question(3)], "data.validation_size=0", base=first)
    shutil.rmtree(first)
    asked = table("test", [question(n, question="Who?", answer="owl") for n in range(2, 6)])
    assert scored(second, asked) == (["q4", "q5"], {"trained_rows": 2, "trained_speaker_rows": 0})
    ids, notes = scored(second, asked, keep_all=True)
    assert len(ids) == 4 and notes["warning"].startswith("2 of these 4 rows were trained on")
    with pytest.raises(UserError, match=r"trained on this one row.*eval\.trained_rows=true"):
        scored(second, table("test", [question(0)]))


def test_a_trained_speaker_is_left_out_unless_the_set_is_of_such_speakers():
    run = stage("run", [question(0, speaker="ann")], "data.validation_size=0")
    rows = [question(1, speaker="ann"), question(2, speaker="bob")]
    counts = {"trained_rows": 0, "trained_speaker_rows": 1}
    assert scored(run, table("test", rows)) == (["q2"], counts)
    ids, notes = scored(run, table("test", rows[:1]))
    assert ids == ["q1"] and "do not show how the model does on new ones" in notes["warning"]


@pytest.mark.parametrize("record", ["keys", "none", "unscanned"])
def test_a_run_that_did_not_note_its_clips_is_still_known(record):
    rows = [question(n) for n in range(100)]
    held = table("held", [question(100)])[1].replace("data.path", "data.validation_path")
    words = ["data.scan_rows=false", held] if record == "unscanned" else ["data.validation_size=7"]
    run = stage("run", rows, *words)
    traces, keys = (Path(run, name) for name in RECORD_FILES)
    if record == "keys":
        np.load(traces)["keys"].tofile(keys)
    if record != "unscanned":
        traces.unlink()
    later = stage("later", [question(200)], "data.validation_size=0", base=run)
    if record == "unscanned":
        with pytest.raises(UserError, match="trained on all of these 100 rows"):
            scored(later, table("run", rows))
    else:
        assert len(scored(later, table("copy" if record == "keys" else "run", rows))[0]) == 7


def test_the_same_question_about_another_episode_is_new():
    def episodes(name, numbers):
        row = {"q": "Who?", "a0": "Ann", "a1": "Bob", "answer_idx": 0}
        rows = [row | {"vid_name": f"s01e0{n}_seg01_clip_00"} for n in numbers]
        return ["data=long_tvqa", f"data.path={write_jsonl(Path(name), rows)}"]

    data = data_of([*episodes("a.jsonl", [1]), "data.validation_size=0"])
    Path("run").mkdir()
    record_trained_rows(Path("run"), open_splits(data).trained, None)
    assert scored("run", episodes("b.jsonl", [1, 2]))[0] == ["1"]


def test_an_unscanned_training_table_is_not_read_for_its_validation_rows():
    held = table("held", [question(100)])[1].replace("data.path", "data.validation_path")
    run = stage("run", [question(n) for n in range(100)], "data.scan_rows=false", held)
    data = compose("eval", ["data=mcq", "data.path=run.jsonl", held]).data
    assert (
        len(trained_rows([run], data, "validation")) < 100 < len(trained_rows([run], data, "all"))
    )


def test_a_damaged_record_is_named():
    run = stage("run", [question(0)], "data.validation_size=0")
    Path(run, RECORD_FILES[0]).write_bytes(b"PK\3\4")
    with pytest.raises(UserError, match=r"trained_rows\.npz is damaged"):
        scored(run, table("test", [question(1)]))


def test_the_terminal_the_report_and_score_agree_on_the_rows(tiny, capsys):
    data, base = table("rows", [question(n) for n in range(10)]), tiny("qwen2_5_omni").folder
    training = ["algo=sft", SHORT, "run.steps=1", "run.eval_at_start=false", "run.dir=run"]
    omni_rl.train(f"model.path={base}", *data, "data.validation_size=3", *training)
    numbers = count()

    def evaluate(model):
        words = [f"model.path={model}", SHORT, "eval.silent=false", "metric=[accuracy,cer]"]
        return omni_rl.evaluate(*words, *data, f"run.dir=eval{next(numbers)}")

    before, after = evaluate(base), evaluate("run/model")
    assert (before["total"], after["total"], after["trained_rows"]) == (10, 3, 7)
    for text in (str(after), (after.dir / "report.html").read_text()):
        assert "7 rows that the model was trained on are left out" in text
    assert evaluate("run/checkpoints/step_1")["total"] == 3

    again = omni_rl.score(*data, f"predictions={after.dir}/predictions.json", "run.dir=again")
    assert (again["total"], again["missing"], again["trained_rows"]) == (3, 0, 7)
    capsys.readouterr()
    assert main(["report", str(before.dir), str(after.dir)]) == 0
    said = capsys.readouterr().out
    assert said.count("eval1 minus eval0") == 2 and "on the 3 rows that both score" in said

    # A copy of the record beside the weights is enough.
    shutil.copy(Path("run", RECORD_FILES[0]), "run/model")
    shutil.move("run/model", "moved")
    shutil.rmtree("run")
    assert json.loads((evaluate("moved").dir / "eval.json").read_text())["trained_rows"] == 7
