"""Findings, ruin and the best step, from logs that are made up."""

import json
import random

import pytest

from omni_rl.cli.main import main
from omni_rl.engine.report.ranking import rank, watched_sets
from omni_rl.engine.report.watch import Watch
from omni_rl.scoring.statistics import wilson_interval

WER = {"wer": {"higher_is_better": False, "percent": True}}
CONFIG = {"algo": {"baseline": "mean", "prompts_per_step": 4}, "metric": WER, "optim": {"lr": 1e-5}}
WATCHING = {"data": {"validation_sets": {"old": "old.jsonl"}}}
STEP = {"reward/mean": 0.6, "groups/equal_rewards": 0.25, "accuracy": 0.25, "logprob_gap": 1e-6}
STEP |= {"response/truncated": 0.0, "response/empty": 0.0, "entropy": 0.8}
EQUAL = {"groups/equal_rewards": 1.0}


def wer(value, of_set="", half=0.1, **more):
    own = {"wer": value, "wer_low": value - half, "wer_high": value + half, "silent_wer": 1.0}
    own |= {"rows": 24, "reward/mean": 1 - value, "episodes/failed": 0} | more
    return {"/".join(filter(None, ("val", of_set, name))): v for name, v in own.items()}


def accuracy(right, rows, silent=0.25):
    low, high = wilson_interval(right, rows)
    own = {"accuracy": right / rows, "accuracy_low": low, "accuracy_high": high, "rows": rows}
    return {f"val/{n}": v for n, v in (own | {"silent_accuracy": silent, "chance": 0.25}).items()}


def validated(*validations, every=10):
    """The first is of step 0."""
    rows = [{}] * (every * (len(validations) - 1) + 1)
    rows[::every] = validations
    return rows


@pytest.fixture
def follow(tmp_path):
    def follow(rows, **config):
        """The step at which each kind arose, and the step of the stop. `rows[0]` is step 0."""
        watch, stop = Watch(tmp_path, CONFIG | config), None
        for step, row in enumerate(rows):
            watch.add(step, STEP | row if step else row)
            stop = stop or (step if watch.ruin() else None)
        follow.watch = watch
        return {kind: step for (kind, _), (step, _) in watch.arisen.items()}, stop

    return follow


def test_a_collapse_is_found_at_once_and_stops_at_the_second_validation(follow):
    found = follow(validated(wer(0.2), wer(1.0), wer(1.0), wer(1.0)))
    assert found == ({"collapse": 10, "silence": 20}, 20)
    assert "wer went from 20.0% at step 0 to 100.0% at step 10" in follow.watch.findings()[0]


def test_one_collapsed_validation_is_ruin_only_if_the_run_ends_there(follow):
    assert follow(validated(wer(0.2), wer(1.0))) == ({"collapse": 10}, None)
    assert follow.watch.ruin(is_last=True).kind == "collapse"
    assert follow(validated(wer(0.2), wer(1.0), wer(0.2))) == ({"collapse": 10}, None)
    assert not follow.watch.ruin(is_last=True) and "since passed" in follow.watch.findings()[0]


@pytest.mark.parametrize(
    "validations",
    [
        [wer(0.2), wer(0.45), wer(0.45)],  # worse, but far from useless
        [wer(0.2, rows=4), wer(1.0, rows=4), wer(1.0, rows=4)],
        [wer(0.5, half=0.4), wer(0.95, half=0.4), wer(0.95, half=0.4)],
        [wer(0.95), wer(0.2), wer(0.95), wer(0.95)],  # one lucky validation
        [wer(0.2, loss=3.0), wer(0.95, loss=2.0), wer(0.95, loss=1.0)],
    ],
)
def test_what_is_no_collapse(follow, validations):
    assert follow(validated(*validations)) == ({}, None)


def test_a_few_replies_that_loop_are_no_collapse(follow):
    start, looping = wer(0.2, wer_insertions=0.02), wer(3.0, half=1.5, wer_insertions=2.8)
    assert follow(validated(start, looping, looping)) == ({"silence": 20}, None)


@pytest.mark.parametrize("of_set", ["", "dev"])
def test_a_model_whose_replies_mostly_loop_has_collapsed(follow, of_set):
    looping = wer(20.0, of_set, half=5, wer_insertions=19.8, **{"response/truncated": 0.9})
    assert follow(validated(wer(0.2, of_set, wer_insertions=0.02), looping, looping))[1] == 20


def test_the_wide_intervals_of_two_speakers_hide_no_collapse(follow):
    rows = [wer(value, half=3, speakers=2) for value in (0.2, 1.0, 1.0)]
    assert follow(validated(*rows))[1] == 20


def test_a_fall_to_the_commonest_label_is_a_collapse_and_a_small_one_to_silence_is_not(follow):
    rows = validated(accuracy(190, 200, 0.55), *[accuracy(110, 200, 0.55)] * 2)
    assert follow(rows, metric=None)[1] == 20
    rows = validated(accuracy(1400, 2000, 0.65), *[accuracy(1200, 2000, 0.6)] * 2)
    assert follow(rows, metric=None) == ({"silence": 20}, None)


@pytest.mark.parametrize(
    "shares, expected",
    [
        ([0, 0.2, 0.4], ({}, None)),
        ([0, 0.9, 0.1], ({"collapse": 10}, None)),
        ([0, 0.9, 1.0], ({"collapse": 10}, 20)),
    ],
)
def test_a_preference_run_is_judged_by_its_chosen_replies(follow, shares, expected):
    rows = [{"val/loss": 0.69, "val/unlikely_chosen": each, "val/rows": 24} for each in shares]
    assert follow(validated(*rows), metric=None) == expected


def test_a_wrecked_step_is_not_the_best_whatever_its_loss(follow):
    steps = [(0.69, 0), (0.5, 0.1), (0.01, 0.9), (0.001, 1)]
    rows = [{"val/loss": loss, "val/unlikely_chosen": x, "val/rows": 24} for loss, x in steps]
    follow(validated(*rows), metric=None)
    assert "The best validated step is 10," in follow.watch.verdict()
    assert follow.watch.is_best_useful and follow.watch.validations_without_gain == 2


@pytest.mark.parametrize(
    "values, is_useful", [([0.2, 0.1, 1], True), ([0.2, 0.2, 1], False), ([None, 0.5, 1], True)]
)
def test_the_best_step_is_worth_taking_only_if_it_beat_the_start(follow, values, is_useful):
    follow(validated(*(wer(each) if each else {} for each in values)))
    assert follow.watch.is_best_useful == is_useful


def test_a_reward_without_an_interval_is_warned_of_and_stops_nothing(follow):
    rows = [
        {"val/reward/mean": v, "val/silent_reward/mean": 0, "val/rows": 24} for v in (0.8, 0, 0)
    ]
    assert follow(validated(*rows)) == ({"collapse": 10, "silence": 20}, None)


@pytest.mark.parametrize(
    ("later", "half", "stop"),
    [(-0.35, 0.1, 20), (-0.35, 0.4, None), (-0.28, 0.02, None), (0.1, 0.02, None)],
    ids=["as in silence", "within noise", "still hears", "a small fall"],
)
def test_a_reward_that_falls_to_its_level_in_silence_is_ruin(follow, later, half, stop):
    def reward(value):
        own = {"mean": value, "mean_low": value - half, "mean_high": value + half}
        others = {"val/silent_reward/mean": -0.35, "val/rows": 24}
        return others | {f"val/reward/{name}": each for name, each in own.items()}

    assert follow(validated(reward(0.2), reward(later), reward(later)))[1] == stop


@pytest.mark.parametrize("rows", [10, 24, 100])
def test_noise_around_a_steady_accuracy_stops_no_run(follow, rows):
    draw, logged = random.Random(rows), [accuracy(right, rows) for right in range(rows + 1)]
    for share in [0.3, 0.5, 0.7, 0.9] * 5:
        counts = (sum(draw.random() < share for _ in range(rows)) for _ in range(20))
        assert follow(validated(*(logged[n] for n in counts), every=1), metric=None)[1] is None


def test_a_reward_that_rises_while_validation_falls(follow):
    rows = validated(wer(0.2, **{"reward/mean": 0.05}), wer(0.6, **{"reward/mean": 0.5}))
    assert follow(rows) == ({"gamed": 10}, None)


@pytest.mark.parametrize(
    ("row", "config", "expected"),
    [
        ({"reward/mean": 1.0}, {}, (5, 20)),
        ({"reward/mean": 1.0, "accuracy": 0}, {}, (5, 20)),
        ({"reward/mean": 0.0}, {}, (5, 20)),  # it does not pay the right replies
        ({"reward/mean": 0.0, "accuracy": 0}, {}, (5, 100)),  # a slow start
        ({"reward/mean": 0.1, "accuracy": 0}, {}, (5, 100)),
        ({"reward/mean": 1.0, "accuracy": 1}, {}, (None, None)),  # solved
        ({"reward/mean": 1.0}, {"optim": {"lr": 0.0}}, (5, None)),
        ({"reward/mean": 1.0}, {"algo": {"plugin": "distill"}}, (None, None)),
        ({"reward/mean": 1.0}, {"algo": {"baseline": "mean", "overlong_limit": 9}}, (None, None)),
    ],
)
def test_rewards_that_never_differ(follow, row, config, expected):
    found, stop = follow([{}, *[EQUAL | row] * 110], **config)
    assert (found.get("equal rewards"), stop) == expected


@pytest.mark.parametrize(("steps", "is_ruined"), [(19, False), (30, True)])
def test_a_slow_start_is_ruin_if_the_run_ends_in_it(follow, steps, is_ruined):
    assert follow([{}, *[EQUAL | {"reward/mean": 0.1, "accuracy": 0}] * steps])[1] is None
    assert bool(follow.watch.ruin(is_last=True)) == is_ruined


def test_a_task_that_validation_shows_solved_is_no_ruin(follow):
    assert follow([wer(0.0), *[EQUAL | {"reward/mean": 1.0}] * 30]) == ({}, None)


def test_a_sure_model_whose_groups_seldom_differ_gets_longer(follow):
    rows = [EQUAL | {"reward/mean": 0.5 + n % 2 / 4} for n in range(60)]
    assert follow([{}, *rows]) == ({"equal rewards": 5}, None)


@pytest.mark.parametrize(
    ("before", "after", "stop"), [(0.6, 0.0, 23), (0.6, 0.7, None), (-0.5, 0.0, None)]
)
def test_equal_rewards_later_on_are_ruin_only_if_the_reward_is_gone(follow, before, after, stop):
    rows = [{}, *[{"reward/mean": before}] * 3, *[EQUAL | {"reward/mean": after}] * 150]
    assert follow(rows) == ({"equal rewards": 23}, stop)


@pytest.mark.parametrize(
    ("row", "found"),
    [
        ({"response/truncated": 0.9}, {"cut off": 13}),
        ({"response/truncated": 0.45}, {}),
        ({"response/truncated": 1.0, "accuracy": 1.0}, {}),
        ({"response/empty": 0.9}, {"empty": 13}),
        ({"logprob_gap": 0.6}, {"drift": 13}),
        ({"logprob_gap": 0.06}, {}),
        ({"entropy": 0.01, "groups/equal_rewards": 0.9}, {"entropy": 15}),
        ({"entropy": 0.01}, {}),
        ({"reward/mean": None, "logprob_gap": float("nan")}, {}),
    ],
)
def test_what_the_steps_show_is_named_and_stops_nothing(follow, row, found):
    assert follow([{}] * 11 + [row] * 30) == (found, None)


def test_a_watched_set_is_warned_of_but_neither_stops_nor_chooses(follow):
    rows = (wer(a, "dev") | wer(b, "old") for a, b in [(0.4, 0.1), (0.3, 0.1), *[(0.2, 1.0)] * 2])
    assert follow(validated(*rows), **WATCHING) == ({"watched": 20}, None)
    assert "best validated step is 20, with dev/wer 20.0%" in follow.watch.verdict()


def test_a_mixture_is_ruined_only_if_every_source_is(follow):
    start = wer(0.2, "a") | wer(0.2, "b")
    assert follow(validated(start, *[wer(1.0, "a") | wer(0.2, "b")] * 2))[1] is None
    assert follow(validated(start, *[wer(1.0, "a") | wer(1.0, "b")] * 2))[1] == 20


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("wer", ("a/dev+b/wer", -0.25)),
        ("a/wer", ("a/dev/wer", -0.125)),
        ("a/old/wer", ("a/old/wer", -0.5)),
        ("c/wer", ("c/wer", -1)),
    ],
)
def test_which_sets_rank(name, expected):
    sources = {"a": {"weight": 1, **WATCHING}, "b": {"weight": 2}, "c": {"weight": 0}}
    values = {"a/dev": 0.125, "a/old": 0.5, "b": 0.375, "c": 1}
    scores = {each: {"wer": value} for each, value in values.items()}
    found = rank(scores, {name: False}, watched_sets({"sources": sources}))
    assert (found.name, found.score) == expected


def test_validations_without_a_gain_count_from_the_first_best(follow):
    follow(validated(wer(0.4), wer(0.3), wer(0.35), wer(0.3)))
    assert follow.watch.validations_without_gain == 2


def test_the_report_leads_with_the_verdict_and_the_findings(tmp_path, capsys):
    start, *rows = validated(wer(0.2), wer(0.5), wer(1.0), wer(1.0))
    lines = (json.dumps({"step": step, **STEP, **row}) + "\n" for step, row in enumerate(rows, 1))
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    (tmp_path / "start.json").write_text(json.dumps(start))
    (tmp_path / "config.yaml").write_text(json.dumps(CONFIG))
    assert main(["report", str(tmp_path)]) == 0
    top = (tmp_path / "report.html").read_text().partition("<h2>")[0]
    for text in (top, capsys.readouterr().out):
        assert "the run is ruined. The best validated step is 10, with wer 50.0%" in text
        assert "Step 0 was better, with 20.0%" in text
        assert "Step 20: Validation has collapsed" in text


def test_a_run_with_no_gold_text_leads_with_its_validated_reward(tmp_path, capsys):
    own = {"val/rows": 24, "val/reward/mean": 0.625, "val/silent_reward/mean": 0.125}
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 1, **STEP, **own}) + "\n")
    (tmp_path / "config.yaml").write_text(json.dumps(CONFIG))
    assert main(["report", str(tmp_path)]) == 0
    _, first, summary, *_ = (tmp_path / "report.html").read_text().split("<h2>")
    assert first.startswith("Validation and its controls") and "val/reward/mean" in first
    for text in (first, summary):
        assert "0.625" in text and "0.125" in text
