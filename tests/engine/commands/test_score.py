import json
from itertools import combinations
from statistics import fmean

import pandas
import pytest

from omni_rl.config import compose
from omni_rl.core.errors import UserError
from omni_rl.data.sets.benchmarks import MmarOptions, MmauOptions
from omni_rl.data.sets.mcq import McqOptions
from omni_rl.engine.commands.score import score
from omni_rl.engine.evaluate.selection import select_rows
from omni_rl.engine.options.evaluate import ScoreOptions
from omni_rl.scoring.statistics import pass_at_k, wilson_interval
from tests.support.tables import question, write_jsonl


def run_score(tmp_path, data, predictions):
    path, folder = write_jsonl(tmp_path / "given.jsonl", predictions), tmp_path / "out"
    score(ScoreOptions(data=data, predictions=path, run={"dir": folder}))
    return [json.loads((folder / name).read_text()) for name in ("eval.json", "predictions.json")]


def questions(tmp_path, count=4, kind=McqOptions, **options):
    rows = [question(n, task=["sound", "music"][n % 2]) for n in range(count)]
    return kind(path=write_jsonl(tmp_path / "q.jsonl", rows), **options)


def test_the_official_rule_gives_the_official_scorers_verdicts(tmp_path, test_data):
    lines = (test_data / "mmau/verdicts.jsonl").read_text().splitlines()
    verdicts = [json.loads(line) for line in lines]
    given = [{"id": v["id"], "model_output": v["model_output"]} for v in verdicts]
    data = MmauOptions(path=str(test_data / "mmau/mmau-test-mini.json"))
    summary, rows = run_score(tmp_path, data, given)
    ours = {row["id"]: row["correct"] for row in rows}
    assert [ours[v["id"]] for v in verdicts] == [v["correct"] for v in verdicts]
    assert (summary["correct"], summary["total"], summary["missing"]) == (167, 1000, 700)


def test_always_the_first_option_on_mmau(tmp_path, test_data):
    path = test_data / "mmau/mmau-test-mini.json"
    items = json.loads(path.read_bytes())
    given = [{"id": i["id"], "model_output": f"<answer>{i['choices'][0]}</answer>"} for i in items]
    summary, rows = run_score(tmp_path, MmauOptions(path=str(path)), given)
    assert (summary["accuracy"], summary["rules"]["exact_alnum"]["correct"]) == (0.398, 395)
    totals = {name: tally["total"] for name, tally in summary["by"]["difficulty"].items()}
    assert totals == {"easy": 224, "medium": 540, "hard": 236}
    assert len(summary["by"]["sub-category"]) == 27
    assert all(item.keys() <= row.keys() for item, row in zip(items, rows, strict=True))


def test_the_two_rules_side_by_side_and_a_missing_prediction(tmp_path):
    outputs = {"q0": "<answer>cat</answer>", "q1": "It is a cat.", "q2": "cat or dog", "zz": "cat"}
    given = [{"id": name, "model_output": text} for name, text in outputs.items()]
    summary, _ = run_score(tmp_path, questions(tmp_path), given)
    assert (summary["accuracy"], summary["rules"]["official"]["accuracy"]) == (0.25, 0.5)
    assert (summary["missing"], summary["unmatched"]) == (1, 1)
    assert summary["by"]["task"]["sound"]["accuracy"] == 0.5
    summary, rows = run_score(tmp_path, questions(tmp_path, kind=MmarOptions), given)
    assert (summary["accuracy"], rows[1]["answer_prediction"]) == (0.5, "It is a cat.")


def test_several_samples_give_pass_at_k(tmp_path):
    right, wrong = "<answer>cat</answer>", "<answer>owl</answer>"
    given = [{"id": "q0", "model_output": [wrong, right]}, {"id": "q1", "model_output": [wrong]}]
    summary, _ = run_score(tmp_path, questions(tmp_path, 2), given)
    assert (summary["accuracy"], summary["pass_at_k"]) == (0.25, {"1": 0.25, "2": 0.5})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([{"id": "q0", "model_output": "a"}] * 2, "row 2: a duplicate id"),
        ([{"id": "q0", "reply": "a"}], "needs `id` and `model_output`"),
        ([{"id": "other", "model_output": "a"}], "No id in"),
    ],
)
def test_unusable_predictions_are_refused(tmp_path, given, message):
    with pytest.raises(UserError, match=message):
        run_score(tmp_path, questions(tmp_path), given)


def test_score_never_replaces_a_models_predictions(tmp_path):
    write_jsonl(tmp_path / "out/predictions.json", [{"id": "q0", "model_output": "precious"}])
    with pytest.raises(UserError, match="holds other predictions"):
        run_score(tmp_path, questions(tmp_path), [{"id": "q0", "model_output": "a"}])


@pytest.mark.parametrize(
    ("options", "split", "expected"),
    [
        ({}, "auto", ("all", 20)),
        ({"validation_size": 0}, "auto", ("all", 20)),
        ({"validation_size": 6}, "auto", ("validation", 6)),
        ({"validation_size": 6}, "train", ("train", 14)),
        ({"validation_size": 6}, "all", ("all", 20)),
        ({"validation_size": 6}, "full", ("all", 20)),
    ],
)
def test_which_rows_are_scored(tmp_path, options, split, expected):
    name, tasks = select_rows(questions(tmp_path, 20, **options), split, strict=False)
    assert (name, len(tasks)) == expected


def test_all_rows_are_those_of_every_split(tmp_path):
    held = write_jsonl(tmp_path / "held.jsonl", [question(n) for n in (7, 8, 9)])
    data = questions(tmp_path, 6, validation_path=held, validation_size=2)
    sizes = [len(select_rows(data, split, strict=False)[1]) for split in ("all", "auto", "full")]
    assert sizes == [9, 2, 3]


def test_a_recipe_s_validation_size_does_not_shorten_a_benchmark(tmp_path):
    path = questions(tmp_path, 40).path
    data = compose("eval", ["recipe=avqa_3b", "data=mmau", f"data.path={path}"]).data
    assert data.validation_size == 32 and len(select_rows(data, "auto", strict=False)[1]) == 40


@pytest.mark.parametrize(("correct", "total"), [(81, 263), (0, 20), (1, 29), (29, 29)])
def test_each_end_of_the_interval_is_where_the_score_test_turns(correct, total):
    low, high = wilson_interval(correct, total)
    assert low <= correct / total <= high > low
    for end in (low, high):
        assert (correct / total - end) ** 2 == pytest.approx(1.959964**2 * end * (1 - end) / total)


def test_pass_at_k_is_the_mean_over_every_draw():
    samples = [True, True, False, False, False, False]
    for k in range(1, 7):
        assert pass_at_k(6, 2, k) == pytest.approx(fmean(map(any, combinations(samples, k))))


def test_samples_that_pandas_wrote_into_a_csv_are_samples(tmp_path):
    outputs = ["<answer>cat</answer>", "<answer>dog</answer>"]
    rows = [{"id": f"q{n}", "model_output": outputs[0], "model_outputs": outputs} for n in range(4)]
    pandas.DataFrame(rows).to_csv(path := tmp_path / "given.csv", index=False)
    options = ScoreOptions(
        data=questions(tmp_path), predictions=path, run={"dir": tmp_path / "out"}
    )
    assert score(options)["accuracy"] == 0.5


def test_all_rows_of_sets_that_use_the_same_ids(tmp_path):
    for split, count in (("train", 2), ("test", 3)):
        write_jsonl(tmp_path / f"{split}.jsonl", [question(n) for n in range(count)])
    _, rows = select_rows(McqOptions(path=str(tmp_path)), "all", strict=False)
    assert [task.id for task in rows] == ["q0", "q1", "test-q0", "test-q1", "q2"]


def test_the_full_split_of_a_training_set_is_still_its_hold_out(tmp_path):
    class ForTraining(McqOptions):
        evaluates_held_out = True

    data = questions(tmp_path, 40, ForTraining, validation_size=1)
    split, rows = select_rows(data, "full", strict=False)
    assert (split, len(rows)) == ("validation", 2)


def test_predictions_have_an_encoding_apart_from_the_data_s(tmp_path):
    path = tmp_path / "said.jsonl"
    path.write_text('{"id": "a", "audio": "a.wav", "text": "żółw"}', "utf-8")
    (tmp_path / "p.csv").write_text("id,model_output\na,żółw\n", "cp1250")
    words = ["data=asr", f"data.path={path}", f"predictions={tmp_path}/p.csv"]
    words += [f"run.dir={tmp_path}/out", "predictions_encoding=cp1250"]
    assert score(compose("score", words)).scores["wer"]["value"] == 0
