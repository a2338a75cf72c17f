"""No clip, recording or speaker is on both sides, and training leaves `test` alone."""

from itertools import product

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_rl import Media, Message, Task, UserError
from omni_rl.cli.main import main
from omni_rl.config import compose
from omni_rl.data.in_memory import TasksOptions, with_data
from omni_rl.data.sets.asr.options import AsrOptions
from omni_rl.data.sets.benchmarks import MmarOptions
from omni_rl.engine.dataset.scan import scan_rows
from omni_rl.engine.dataset.splits import open_splits, split_dataset
from omni_rl.engine.evaluate.selection import select_rows
from tests.support.tables import question, write_clip, write_jsonl, write_questions


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def speech(clips, speaker=None, column="speaker"):
    """A row for each clip's number. `speaker` gives a number's speaker."""
    rows = [{"id": n, "audio": f"{n}.wav", "text": "a b"} for n in clips]
    return [row | {column: speaker(row["id"])} for row in rows] if speaker else rows


def table(tmp_path, name, rows):
    return write_jsonl(tmp_path / f"{name}.jsonl", rows)


def sides(data):
    splits = split_dataset(data, data.build(), strict=False)
    return list(splits.train), [t for rows in splits.validation.values() for t in rows], splits


def numbers(tasks):
    return {int(task.media[0].source.stem) for task in tasks}


def mixture(*more, **sources):
    words = [f"data.sources.{name}.{word}" for name, own in sources.items() for word in own]
    return compose("train", ["data=mix", *words, *more]).data


@pytest.mark.parametrize("column", ["speaker", "Speaker ID", "spk_id", "client_id"])
def test_enough_speakers_decide_the_hold_out(tmp_path, column):
    path = table(tmp_path, "a", speech(range(300), lambda n: n % 30, column))
    train, held, splits = sides(AsrOptions(path=path))
    assert (len(train), len(held), splits.notes) == (280, 20, ())
    assert not {n % 30 for n in numbers(train)} & {n % 30 for n in numbers(held)}
    assert numbers(sides(AsrOptions(path=path, seed=1))[1]) != numbers(held)
    train, held, _ = sides(AsrOptions(path=path, keep_apart="recordings"))
    assert len(held) == 15 and {n % 30 for n in numbers(held)} <= {n % 30 for n in numbers(train)}


def test_a_count_is_drawn_from_several_speakers_of_whom_no_row_is_trained_on(tmp_path):
    path = table(tmp_path, "a", speech(range(2000), lambda n: n // 20))
    train, held, _ = sides(AsrOptions(path=path, validation_size=16))
    assert (len(train), len(held)) == (1900, 16) and len({n // 20 for n in numbers(held)}) > 2
    assert not {n // 20 for n in numbers(train)} & {n // 20 for n in numbers(held)}


def test_fewer_rows_of_the_same_people_hold_the_same_ones_out(tmp_path):
    rows = speech(range(400), lambda n: n // 10)
    whole, half = (sides(AsrOptions(path=table(tmp_path, "a", r)))[1] for r in (rows, rows[::2]))
    assert {n // 10 for n in numbers(whole)} == {n // 10 for n in numbers(half)}


def test_few_speakers_are_split_by_recording_and_that_is_said(tmp_path):
    rows = [row | {"video_id": row["id"] // 5} for row in speech(range(200), lambda n: n % 4)]
    train, held, splits = sides(AsrOptions(path=table(tmp_path, "a", rows)))
    assert (len(train), len(held)) == (190, 10) and "too few speakers" in splits.notes[0]
    assert not {n // 5 for n in numbers(train)} & {n // 5 for n in numbers(held)}


@pytest.mark.parametrize("more", [{"speaker": "N/A"}, {"speaker": "a b"}, {"recording": "all"}])
def test_a_name_that_cannot_divide_the_rows_changes_nothing(tmp_path, more):
    plain = sides(AsrOptions(path=table(tmp_path, "a", speech(range(100)))))
    named = sides(AsrOptions(path=table(tmp_path, "a", [r | more for r in speech(range(100))])))
    assert list(map(numbers, named[:2])) == list(map(numbers, plain[:2])) and not named[2].notes


def test_the_sources_of_a_mixture_hold_out_the_same_clips(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    quiz = table(tmp_path, "quiz", [question(n, audio=f"link/{n}.wav") for n in range(100)])
    sources = {"quiz": ["data=mcq", f"path={quiz}"]}
    sources["speech"] = ["data=asr", f"path={table(tmp_path, 'speech', speech(range(100)))}"]
    train, held, splits = sides(mixture(**sources))
    assert (len(train), len(held), len(numbers(held)), splits.notes) == (190, 10, 5, ())
    assert not numbers(train) & numbers(held)
    train, held, _ = sides(mixture("data.keep_apart=as_given", **sources))
    assert numbers(train) & numbers(held)


@pytest.mark.parametrize("role", ["weight=1", "weight=0", "validation_path=dev.jsonl"])
def test_a_speaker_that_one_source_names_is_kept_from_the_other(tmp_path, role):
    quiz = table(tmp_path, "quiz", [question(n) for n in range(200)])
    named = table(tmp_path, "speech", speech(range(200), lambda n: n // 5))
    table(tmp_path, "dev", speech([3, 500], lambda n: n // 5))
    data = mixture(quiz=["data=mcq", f"path={quiz}"], speech=["data=asr", f"path={named}", role])
    train, held, splits = sides(data)
    assert set(splits.validation) == {"quiz", "speech"} and len(train) >= 180
    assert not {n // 5 for n in numbers(train)} & {n // 5 for n in numbers(held)}


def test_given_validation_rows_are_taken_out_of_training_in_check_too(tmp_path, capsys):
    rows = [question(n) for n in range(12)]
    words = ["data=mcq", f"data.path={write_questions(tmp_path, rows)}"]
    words.append(f"data.validation_path={table(tmp_path, 'v', [question(1), question(7, id='x')])}")
    assert numbers(open_splits(compose("train", words).data).train) == {*range(12)} - {1, 7}
    assert main(["check", "model=tiny_omni", *words]) == 0
    said = capsys.readouterr().out
    assert "train: 10 rows" in said and "Warning: 2 training rows share a clip" in said

    table(tmp_path, "v", rows)
    for command in ("train", "check"):
        assert main([command, "model=tiny_omni", *words]) == 2
        assert "Every training row shares a clip" in capsys.readouterr().err
    assert len(open_splits(compose("train", [*words, "data.keep_apart=as_given"]).data).train) == 12

    write_clip(tmp_path / "99.wav", 200)  # a copy of 0.wav
    table(tmp_path, "v", [question(99)])
    assert main(["check", "model=tiny_omni", *words]) == 0
    assert "Warning: 1 validation rows have the same sound" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("speakers", "trained", "note"),
    [([20, 21], 100, ""), ([0, 21], 90, "are left out"), (range(5), 100, "too many to leave out")],
)
def test_speakers_of_given_validation_rows(tmp_path, speakers, trained, note):
    path = table(tmp_path, "a", speech(range(100), lambda n: n // 10))
    held = table(tmp_path, "v", speech([100 + n for n in speakers], lambda n: n - 100))
    train, _, splits = sides(AsrOptions(path=path, validation_path=held))
    assert len(train) == trained and [note in each for each in splits.notes] == [True] * bool(note)


def test_one_long_recording_loses_only_the_segments_that_overlap(tmp_path):
    def segments(name, starts):
        rows = [{"audio": "0.wav", "offset": at, "duration": 1, "text": "a"} for at in starts]
        return table(tmp_path, name, rows)

    data = AsrOptions(path=segments("a", range(6)), validation_path=segments("v", [4.5, 6]))
    assert [task.media[0].start for task in sides(data)[0]] == [0, 1, 2, 3]


CLIPS = st.tuples(st.integers(0, 3), st.integers(0, 5), st.sampled_from([1, 2, 5, None]))
ROWS = st.lists(st.lists(CLIPS, max_size=2), max_size=6)


@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(ROWS, ROWS)
def test_shared_clips_are_those_that_comparing_every_pair_finds(ours, theirs):
    def traces(rows):
        tasks = []
        for at, row in enumerate(rows):
            clips = (Media(b"%d" % f, start=s, end=n and s + n) for f, s, n in row)
            tasks.append(Task(str(at), (Message("user", tuple(clips)),)))
        return scan_rows(TasksOptions(), tasks, strict=False).traces

    def seconds(clip):
        return {(clip[0], at) for at in range(clip[1], clip[1] + (clip[2] or 99))}

    others = [clip for row in theirs for clip in row]
    expected = [any(seconds(a) & seconds(b) for a, b in product(row, others)) for row in ours]
    assert traces(ours).share_clip(traces(theirs)).tolist() == expected


def write_split(root, layout, name, rows):
    if layout == "kaldi":
        (root / name).mkdir(parents=True)
        for file, column in (("wav.scp", "audio"), ("text", "text")):
            (root / name / file).write_text("".join(f"{r['id']} {r[column]}\n" for r in rows))
    elif layout == "shards":
        datasets.Dataset.from_list(rows).to_parquet(root / f"data/{name}-00000-of-00001.parquet")
    else:
        write_jsonl(root / layout.format(name), rows)


@pytest.mark.parametrize("layout", ["{}.jsonl", "{}/rows.jsonl", "kaldi", "shards", "in memory"])
def test_training_holds_rows_out_and_eval_takes_the_test_split(tmp_path, layout):
    parts = {"train": speech(range(40)), "test": speech([50, 51, 52])}

    def data(**options):
        if layout == "in memory":
            given = {name: datasets.Dataset.from_list(rows) for name, rows in parts.items()}
            return with_data(AsrOptions(**options), datasets.DatasetDict(given))
        return AsrOptions(path=str(tmp_path), **options)

    def chosen(split, **options):
        name, tasks = select_rows(data(**options), split, strict=False)
        return name, numbers(tasks)

    for name, rows in parts.items() if layout != "in memory" else ():
        write_split(tmp_path, layout, name, rows)
    train, held, _ = sides(data())
    assert len(held) == 2 and numbers(train) | numbers(held) == {*range(40)}
    assert chosen("validation") == ("validation", numbers(held))
    for named in ({"validation_split": "test"}, {"validate_on_test": True}):
        assert numbers(sides(data(**named))[1]) == {50, 51, 52}

    parts["dev"] = speech([60])
    if layout != "in memory":
        write_split(tmp_path, layout, "dev", parts["dev"])
    assert numbers(sides(data())[1]) == {60}
    assert chosen("auto", validation_size=2) == chosen("full") == ("test", {50, 51, 52})
    assert chosen("validation") == chosen("auto", validation_split="dev") == ("dev", {60})
    assert len(chosen("all")[1]) == 44


def test_a_second_set_s_test_split_must_be_named(tmp_path):
    for name in ("train", "test"):
        write_jsonl(tmp_path / f"other/{name}.jsonl", speech([90]))
    data = AsrOptions(path=table(tmp_path, "a", speech(range(4))), validation_path="other")
    with pytest.raises(UserError, match=r"Choose with .*data\.validation_split"):
        data.build()


def test_a_benchmark_with_two_splits_is_scored_on_test(tmp_path):
    table(tmp_path, "validation", [question(0)])
    table(tmp_path, "test", [question(1)])
    assert numbers(select_rows(MmarOptions(path=str(tmp_path)), "auto", strict=False)[1]) == {1}
