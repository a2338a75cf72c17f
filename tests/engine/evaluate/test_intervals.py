"""Intervals resample what is independent."""

import json
import re

import numpy as np
import pytest

from benchmarks.intervals import POPULATIONS, coverage
from omni_rl.cli.main import main
from omni_rl.scoring.statistics import (
    difference_interval,
    linear_terms,
    mean_interval,
    rate_interval,
    t_quantile,
)
from tests.support.scripted import rows_of


@pytest.mark.parametrize(("speakers", "trials"), [(6, 400), (10, 300), (100, 100)])
def test_the_intervals_cover_the_truth(speakers, trials):
    population = next(iter(POPULATIONS.values()))
    assert min(coverage(population, speakers, trials).values()) >= 0.9


@pytest.mark.parametrize(
    ("freedom", "printed"), [(1, 12.706), (2, 4.303), (3, 3.182), (5, 2.571), (30, 2.042)]
)
def test_student_s_quantiles_are_those_of_the_tables(freedom, printed):
    assert t_quantile(freedom) == pytest.approx(printed, rel=0.002)


def test_equal_speakers_give_the_t_interval_of_their_means():
    before, after = np.array([[1.0, 4, 2, 8, 5, 7], [2, 4, 5, 9, 9, 8]])
    old, new = ([(value, 1) for value in np.repeat(each, 5)] for each in (before, after))
    speakers = np.repeat(range(6), 5).tolist()
    found = mean_interval(old, speakers), difference_interval(old, new, speakers)
    for interval, means in zip(found, (before, after - before), strict=True):
        margin = 2.571 * means.std(ddof=1) / 6**0.5
        assert interval == pytest.approx((means.mean() - margin, means.mean() + margin), abs=0.002)


def test_a_perfect_transcript_is_not_proof_of_no_errors():
    # The exact Poisson bound for no event is 3.69.
    assert rate_interval([(0, 10)] * 100, range(100)) == pytest.approx((0, 3.69e-3), abs=3e-4)


def test_any_metric_gets_the_interval_that_its_own_formula_would():
    words = np.random.default_rng(0).integers(4, 20, 200)
    rows = [{"letters": int(n * n / 3), "words": int(n)} for n in words]
    totals = {name: sum(row[name] for row in rows) for name in rows[0]}
    terms = linear_terms(rows, totals, lambda sums: sums["letters"] / sums["words"])
    exact = mean_interval([tuple(row.values()) for row in rows], range(200))
    assert mean_interval(terms, range(200)) == pytest.approx(exact, abs=0.003)


def spoken(column, voices, each=10):
    """Rows on which the model is right for every other voice, and wrong for the rest."""
    speech = [("a", "ab"[n // each % 2]) for n in range(voices * each)]
    rows = [row | {"task": "all"} for row in rows_of(speech)]
    return [row | {column: f"{n // each}.wav"} if column else row for n, row in enumerate(rows)]


@pytest.mark.parametrize(("column", "unit"), [("speaker_id", "speakers"), ("audio", "recordings")])
def test_score_and_its_breakdowns_and_the_report_resample_voices(commands, capsys, column, unit):
    rows, metric = spoken(column, 6), "metric=[accuracy,wer,chrf]"
    said = [row["says"] for row in rows]
    by_row = commands.score(spoken(None, 6), said, metric, folder="plain")
    assert "All rows have one recording" in capsys.readouterr().out
    summary = commands.score(rows, said, metric, folder="before")
    assert f"only 6 {unit}" in capsys.readouterr().out
    for name, score in summary["scores"].items():
        assert np.ptp(score["interval"]) > 2 * np.ptp(by_row["scores"][name]["interval"])
    intervals = [summary["by"]["task"]["all"], summary["scores"]["accuracy"], summary]
    assert len({tuple(each["interval"]) for each in intervals}) == 1

    # Three voices of six gain, which 30 rows of 60 would have made certain.
    commands.score(rows, ["a"] * 60, metric, folder="after")
    assert main(["report", "before", "after"]) == 0
    found = re.findall(rf"interval (\S+) to (\S+)\) .* 6 {unit}", capsys.readouterr().out)
    assert [float(low) < 0 < float(high) for low, high in found] == [True] * 3


def test_another_column_s_groups_are_not_called_speakers(commands):
    rows = spoken("room", 4)
    summary = commands.score(rows, [row["says"] for row in rows], "data.group_by=room")
    assert summary["resampled"] == {"unit": "groups", "count": 4, "only": ""}


def test_validation_resamples_speakers_and_the_report_says_how_few(commands, tmp_path):
    rows = spoken("speaker", 4, each=3)
    (logged,) = commands.train(rows)
    expected = commands.score(rows, [row["says"] for row in rows])["interval"]
    assert [logged["val/accuracy_low"], logged["val/accuracy_high"]] == expected
    assert logged["val/speakers"] == 4
    assert "only 4 speakers" in (tmp_path / "run/report.html").read_text()


def test_evaluations_without_their_rows_counts_are_paired_or_say_why_not(
    commands, tmp_path, capsys
):
    rows = spoken("speaker", 6)
    for folder, draws in (("a", [0.4, 0.6]), ("b", [0.5, 0.7]), ("new", None)):
        commands.score(rows, [row["says"] for row in rows], "metric=[accuracy,wer]", folder=folder)
        if draws:
            (tmp_path / folder / "pairing.json").unlink()
            stored = {"wer": {"basis": "same", "resamples": draws}}
            (tmp_path / folder / "bootstrap.json").write_text(json.dumps(stored))
    capsys.readouterr()
    assert main(["report", "a", "b", "new"]) == 0
    said = capsys.readouterr().out
    assert len(re.findall(r"minus a .* accuracy +6 speakers", said)) == 2
    assert re.search(r"b minus a .*\+10.0 to \+10.0.* wer +60 rows", said)
    assert "new and a cannot be paired by wer: one was stored without its rows' counts" in said
