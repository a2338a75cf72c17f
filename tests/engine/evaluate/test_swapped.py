"""The `swapped` control, on models that listen, read the text, or only detect sound."""

import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from omni_rl import BadRowError, Media, Message, Task
from omni_rl.cli.main import main
from omni_rl.engine.evaluate.swaps import Swaps
from omni_rl.scoring.statistics import paired_difference
from tests.support.chat_server import chat_server, heard, listen
from tests.support.runs import lines
from tests.support.tables import question, write_clip, write_jsonl


def task(number, *clips, answer=None, **media):
    parts = [Media(Path(f"/{clip}.wav"), **media) for clip in clips or [number]]
    return Task(f"q{number}", (Message("user", (*parts, "Which?")),), answer or str(number))


def donors(tasks, **settings):
    swaps = Swaps(tasks, **settings)
    found = (swaps.of(index, each) for index, each in enumerate(tasks))
    return {each.id: each.control.donor for each in found if each}


def test_each_row_hears_one_other_by_the_seed_whatever_the_order_of_the_file():
    tasks = [task(n) for n in range(20)]
    found = donors(tasks)
    assert sorted(found.values()) == sorted(found) and all(k != v for k, v in found.items())
    assert donors(tasks[::-1]) == found != donors(tasks, seed=1)


def test_rows_sorted_by_answer_get_each_answer_alike():
    tasks = [task(n, answer=str(n // 500)) for n in range(2000)]
    answers = {each.id: each.answer for each in tasks}
    same = Counter(answers[row] == answers[donor] for row, donor in donors(tasks).items())
    assert same[True] / 2000 == pytest.approx(0.25, abs=0.03)


def listeners_score(golds, unheard=()):
    """With swapped clips, of a model that names what it hears, or guesses if that is no option.

    Returns it with the share of rows that had to guess. `unheard` are options that no clip has.
    """
    rng, labels, tasks = np.random.default_rng(0), sorted(set(golds)), {}
    for number, gold in enumerate(golds):
        others = [n for n in rng.choice(labels, 4, replace=False) if n != gold]
        options = [f"Label {n}" for n in (gold, *unheard, *others)][:4]
        tasks[f"q{number}"] = replace(task(number, answer=f"label {gold}"), options=tuple(options))
    said = {row: tasks[donor].answer.title() for row, donor in donors([*tasks.values()]).items()}
    guessed = sum(said[row] not in each.options for row, each in tasks.items()) / len(golds)
    right = sum(said[row] == each.options[0] for row, each in tasks.items()) / len(golds)
    return right + guessed / 4, guessed


def test_where_each_option_has_clips_one_fits_and_a_listener_is_at_chance():
    score, guessed = listeners_score(np.repeat(range(10), 200))
    assert (score, guessed) == (pytest.approx(0.25, abs=0.03), 0)


def test_where_some_answers_are_rare_a_listener_is_not_below_chance():
    clips = [2 + 400 // n for n in range(1, 51)]
    assert listeners_score(np.repeat(range(50), clips))[0] >= 0.25


def labelled(counts):
    options = tuple("abcd"[: len(counts)])
    golds = np.repeat(options, counts).tolist()
    return [replace(task(n, answer=gold), options=options) for n, gold in enumerate(golds)]


@pytest.mark.parametrize("counts", [(150, 150), (290, 10), (200, 80, 15, 5)])
def test_a_model_that_hears_clips_but_not_their_labels_seldom_shows_a_gain(counts):
    """The paired interval should lie above 0 in 2.5% of trials."""
    tasks, rng, gains = labelled(counts), np.random.default_rng(0), []
    golds = {each.id: each.answer for each in tasks}
    for seed in range(10):
        found = donors(tasks, seed=seed)
        for said in rng.choice(tasks[0].options, (20, len(tasks))):
            says = dict(zip(golds, said.tolist(), strict=True))
            swapped = {row: says[found[row]] == gold for row, gold in golds.items()}
            own = {row: says[row] == gold for row, gold in golds.items()}
            gains.append(paired_difference(swapped, own).interval[0] > 0)
    assert np.mean(gains) <= 0.05


def test_a_row_hears_any_clip_if_the_model_cannot_take_those_of_its_drawn_option():
    def check(swapped):
        if int(swapped.control.donor[1:]) >= 20:
            raise BadRowError("too long")

    assert len(donors(labelled((20, 20)), check=check)) == 40


@pytest.mark.parametrize("labels, unheard", [(2000, ()), (1000, ()), (20, (-1, -2))])
def test_where_an_option_has_few_clips_the_gold_is_not_favoured_or_shunned(labels, unheard):
    assert listeners_score(np.arange(2000) % labels, unheard)[0] == pytest.approx(0.25, abs=0.04)


def test_a_row_gets_as_many_clips_and_never_its_own():
    tasks = [task(0, "a"), task(1, "a"), task(2, "b"), task(3, "a", "b"), task(4, "c", "d")]
    assert donors([*tasks, task(5, *"abc")]) == {
        "q0": "q2",
        "q1": "q2",
        "q2": "q0",
        "q3": "q4",
        "q4": "q3",
    }
    swapped = Swaps(tasks).of(3, tasks[3])
    assert (swapped.clips, swapped.own_clips) == (tasks[4].clips, tasks[3].clips)
    assert (swapped.answer, swapped.messages[0].text) == ("3", "Which?")


def test_a_donor_that_the_model_cannot_take_is_passed_over():
    def check(swapped):
        if swapped.control.donor == "q1":
            raise BadRowError("too long")

    found = donors([task(n) for n in range(4)], check=check)
    assert len(found) == 4 and "q1" not in found.values()


@pytest.mark.parametrize(
    "tasks",
    [
        [task(0)],
        [task(n, "a") for n in range(3)],
        [task(n, answer="dog") for n in range(3)],
        [task(n, kind="video", sound=True) for n in range(3)],
    ],
    ids=["one row", "one clip", "one answer", "videos"],
)
def test_some_sets_have_no_fair_swap(tasks):
    assert (len(Swaps(tasks)), donors(tasks)) == (0, {})


def pitches(folder, count=40):
    """The low ones come first. A question's number gives its answer away."""
    rows = []
    for number in range(count):
        pitch = "high" if number >= count / 2 else "low"
        write_clip(folder / f"{number}.wav", (2000 if pitch == "high" else 200) + 10 * number, 0.1)
        rows.append(question(number, choices=["low", "high"], answer=pitch))
    return rows


def evaluated(folder, respond, rows, *words):
    data = ["data=mcq", f"data.path={write_jsonl(folder / 'q.jsonl', rows)}"]
    with chat_server() as server:
        server.respond = respond
        served = ["sampler=openai", f"sampler.base_url={server.url}"]
        assert main(["eval", *data, *served, "run.dir=out", *words]) == 0
    assert main(["score", *data, "predictions=out/predictions.json", "run.dir=again"]) == 0
    summary, again = (json.loads(Path(each, "eval.json").read_text()) for each in ("out", "again"))
    assert again["scores"] == summary["scores"]
    return summary


def reads(body):
    number = int(re.search(r"Question (\d+)", json.dumps(body["messages"]))[1])
    return f"<answer>{'high' if number >= 20 else 'low'}</answer>"


def detects_sound(body):
    return reads(body) if heard(body).any() else "I hear nothing."


@pytest.mark.parametrize("respond, over_silence", [(reads, 0), (detects_sound, 1)])
def test_a_model_that_does_not_listen_gains_nothing(respond, over_silence, tmp_path, capsys):
    score = evaluated(tmp_path, respond, pitches(tmp_path))["scores"]["accuracy"]
    assert (score["value"], score["silent_gain"], score["swapped_gain"]) == (1, over_silence, 0)
    for text in (capsys.readouterr().out, Path("out/report.html").read_text()):
        assert "Listening gains +0.0 points" in text and "does not show that the model" in text


@pytest.mark.slow
@pytest.mark.parametrize("detects_silence", [False, True])
def test_a_model_trained_not_to_listen_gains_nothing(detects_silence, tiny, tmp_path):
    """The prompt gives the answer away. The second model also learns to say "-" to silence."""
    rng = np.random.default_rng(0)

    def table(name, silent_share=0.0):
        rows = []
        for number in range(64):
            answer, is_silent = "xy"[number % 2], rng.random() < silent_share
            clip = write_clip(
                tmp_path / f"{name}{number}.wav", rng.uniform(200, 2000) * (not is_silent)
            )
            rows.append(
                {"audio": clip.name, "prompt": answer, "answer": "-" if is_silent else answer}
            )
        return ["data=chat", f"data.path={write_jsonl(tmp_path / f'{name}.jsonl', rows)}"]

    words = ["algo=sft", f"model.path={tiny('qwen2_5_omni').folder}", "algo.prompts_per_step=8"]
    words += ["run.steps=120", "optim.lr=2e-3", "optim.schedule=linear", "data.validation_size=0"]
    assert main([*words, *table("train", detects_silence / 3), "run.dir=run"]) == 0
    words = ["eval", "model.path=run/model", "sampler.max_new_tokens=24", "run.dir=out"]
    assert main([*words, *table("test")]) == 0
    score = json.loads(Path("out/eval.json").read_text())["scores"]["accuracy"]
    assert (score["value"], score["silent_gain"], score["swapped_gain"]) == (1, detects_silence, 0)
    assert "does not show that the model" in Path("out/report.html").read_text()


def test_a_model_that_listens_gains_with_a_paired_interval(tmp_path, capsys):
    def respond(body):
        return listen(body) if heard(body).any() else "?"

    score = evaluated(tmp_path, respond, pitches(tmp_path))["scores"]["accuracy"]
    rows = {row["id"]: row for row in json.loads(Path("out/predictions.json").read_text())}
    right = {key: rows[row["swapped_with"]]["answer"] == row["answer"] for key, row in rows.items()}
    expected = paired_difference(right, dict.fromkeys(rows, True))
    assert 0.3 < score["swapped"] == sum(right.values()) / 40 < 0.7
    assert score["swapped_gain_interval"] == pytest.approx(expected.interval)
    shown = capsys.readouterr().out
    assert f"Listening gains {expected} of accuracy over the score with swapped clips" in shown
    assert "does not show" not in shown


def test_a_lower_error_rate_is_a_gain(tmp_path):
    data = ["data=chat", "data.path=q.jsonl", "metric=[wer]"]
    rows = [
        {"audio": r["audio"], "prompt": "Say.", "answer": r["answer"]} for r in pitches(tmp_path)
    ]
    write_jsonl(tmp_path / "q.jsonl", rows)
    with chat_server() as server:
        served = ["sampler=openai", f"sampler.base_url={server.url}"]
        assert main(["eval", *data, *served, "run.dir=out"]) == 0
    score = json.loads(Path("out/eval.json").read_text())["scores"]["wer"]
    low, high = score["swapped_gain_interval"]
    assert score["value"] == 0 < low < score["swapped_gain"] == score["swapped"] < high


def test_it_says_where_no_fair_swap_exists(tmp_path, capsys):
    summary = evaluated(tmp_path, listen, pitches(tmp_path)[:4])
    assert (summary["swapped_accuracy"], summary["unswapped_rows"]) == (None, 4)
    assert "No fair swap exists: it needs" in capsys.readouterr().out


def test_the_first_and_the_last_validation_swap(commands, tmp_path, capsys):
    rows = [
        {"audio": row["audio"], "prompt": "Say.", "answer": row["answer"], "says": row["answer"]}
        for row in pitches(tmp_path, 10)
    ]
    words = ["run.steps=2", "run.eval_every=1", "run.eval_at_start=true"]
    commands.train(rows, *words)
    logged = [
        json.loads(Path("run/start.json").read_text()),
        *lines(tmp_path / "run/metrics.jsonl"),
    ]
    assert [line.get("val/swapped_accuracy_gain") for line in logged] == [0, None, 0]
    assert all(line["val/silent_accuracy_gain"] == 1 for line in logged)
    assert "no better than with other rows' clips" in capsys.readouterr().err


def test_the_swapped_loss_is_the_loss_of_rows_that_have_traded_their_clips(tiny, tmp_path):
    def start(name, *clips):
        rows = [r | {"audio": clip} for r, clip in zip(pitches(tmp_path, 2), clips, strict=True)]
        words = ["algo=sft", f"model.path={tiny('qwen2_5_omni').folder}", "data=mcq", "run.steps=1"]
        words += [
            f"data.{key}={write_jsonl(tmp_path / f'{key}.jsonl', rows)}"
            for key in ("path", "validation_path")
        ]
        words += ["data.keep_apart=as_given", "sampler.max_new_tokens=1", "run.export=false"]
        assert main([*words, "algo.prompts_per_step=1", f"run.dir={name}"]) == 0
        return json.loads(Path(name, "start.json").read_text())

    own, traded = start("own", "0.wav", "1.wav"), start("traded", "1.wav", "0.wav")
    assert own["val/swapped_loss"] == traded["val/loss"] != own["val/loss"]
