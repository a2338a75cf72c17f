import csv
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from omni_rl.core.errors import BadRowError, UserError
from omni_rl.data.sets.chat import ChatOptions
from omni_rl.data.sets.mcq import McqOptions
from omni_rl.data.tables import text_files
from omni_rl.media.audio import load_audio, wav_bytes
from tests.support.tables import faults, question, tone, write_clip, write_jsonl

quick = settings(derandomize=True, database=None, max_examples=30, deadline=None)
CLEAN = (
    "id,audio,question,A,B,C,answer\n"
    "q0,clips/é.wav,Which café?,dog,cat,owl,B\n"
    'q1,clips/1.wav,"Two, or one?",one,two,,A\n'
)


@pytest.fixture(autouse=True)
def private_cache(request, tmp_path, monkeypatch):
    if "datasets" in request.fixturenames:
        config = request.getfixturevalue("datasets").config
        monkeypatch.setattr(config, "HF_DATASETS_CACHE", tmp_path / ".cache")


@pytest.fixture
def datasets():
    import datasets

    return datasets


def read(path, **options):
    """The tasks, without what differs between two files of the same content."""
    return [replace(t, origin="") for t in McqOptions(path=str(path), **options).build().train]


def from_rows(tmp_path, rows, **options):
    return McqOptions(path=write_jsonl(tmp_path / "q.jsonl", rows), **options).build().train


def test_a_row_becomes_a_task(tmp_path):
    [task] = from_rows(tmp_path, [question(topic="pets", cot="It purrs.")], reasoning=True)
    clip, text = task.messages[0].parts
    assert clip.source == tmp_path / "0.wav"
    assert text == "Question 0? Choose from ['dog', 'cat', 'owl']. Reply in <answer> </answer>."
    assert (task.id, task.answer, task.origin) == ("q0", "cat", "q.jsonl, row 1")
    assert task.demonstration == "<think>It purrs.</think><answer>cat</answer>"
    assert task.metadata == {"topic": "pets", "question": "Question 0?"}


def test_the_prompt_is_a_template_and_a_question_is_not(tmp_path):
    [task] = from_rows(tmp_path, [question(question="{options}")], prompt='{question} {"a": 1}')
    assert task.messages[0].text == '{options} {"a": 1}'
    with pytest.raises(ValidationError, match="choices"):
        McqOptions(prompt="{question} {choices}")


SAVED = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: "sep=;\n" + text.replace(",", ";").replace("Two;", "Two,"),
    "tabs": lambda text: text.replace(",", "\t").replace("Two\t", "Two,"),
    "header case": lambda text: text.replace("id,audio,question", " ID , Audio Path,QUESTION"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n,,,,,,\n\n"),
    "title": lambda text: "Quiz, spring, with, many, commas, in, its, title\n\n" + text,
    "backslashes": lambda text: text.replace("clips/", ".\\clips\\"),
    "another drive": lambda text: text.replace("clips/", "C:\\Users\\Ann\\quiz\\clips\\"),
    "decomposed accents": lambda text: text.replace("é", "e\u0301"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "trailing commas": lambda text: text.replace("\n", ",,\n"),
}


@pytest.mark.parametrize("change", SAVED)
def test_a_file_as_people_save_it_gives_the_same_tasks(tmp_path, change):
    write_clip(tmp_path / "clips/é.wav"), write_clip(tmp_path / "clips/1.wav")
    (tmp_path / "clean.csv").write_bytes(CLEAN.encode())
    (tmp_path / "saved.csv").write_bytes(SAVED[change](CLEAN).encode())
    clean = read(tmp_path / "clean.csv")
    assert [(t.answer, len(t.options)) for t in clean] == [("cat", 3), ("one", 2)]
    assert read(tmp_path / "saved.csv") == clean


@pytest.mark.parametrize(("encoding", "word"), [("cp1251", "собака"), ("gbk", "哪种动物")])
def test_another_encoding_is_asked_for_and_then_read(tmp_path, encoding, word):
    (tmp_path / "q.csv").write_bytes(CLEAN.replace("café", word).replace("é", "e").encode(encoding))
    with pytest.raises(UserError, match=r"data\.encoding="):
        read(tmp_path / "q.csv")
    assert read(tmp_path / "q.csv", encoding=encoding)[0].metadata["question"] == f"Which {word}?"


def test_every_format_gives_the_same_tasks(tmp_path, datasets):
    rows = [question(n, audio=str(tmp_path / f"{n}.wav")) for n in range(5)]
    expected = read(write_jsonl(tmp_path / "q.jsonl", rows))
    table = datasets.Dataset.from_list(rows)
    (tmp_path / "q.json").write_text(json.dumps(rows, indent=1))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "q [1].parquet")
    table.save_to_disk(tmp_path / "saved", num_shards=2)
    for name in ("q.json", "q [1].parquet", "saved"):
        assert read(tmp_path / name) == expected
    datasets.DatasetDict(train=table, dev=table.select([0])).save_to_disk(tmp_path / "both")
    splits = McqOptions(path=str(tmp_path / "both")).build()
    assert (len(splits.train), len(splits.validation["dev"])) == (5, 1)


def test_a_clip_is_the_same_in_every_form(tmp_path, datasets):
    content = wav_bytes(tone())
    (tmp_path / "0.wav").write_bytes(content)
    expected = load_audio(read(write_jsonl(tmp_path / "q.jsonl", [question()]))[0].media[0])
    samples = expected.tolist()
    forms = [
        {"audio": {"array": samples, "sampling_rate": 16_000}},
        {"audio": {"array": [samples, samples], "sampling_rate": 16_000}},
        {"audio": [round(sample * 2**15) for sample in samples], "sampling_rate": 16_000},
        {"audio": {"bytes": None, "path": "0.wav"}},
    ]
    tasks = list(from_rows(tmp_path, [question(**form) for form in forms]))
    column = datasets.Dataset.from_list([question(audio={"bytes": content, "path": "gone.wav"})])
    column.cast_column("audio", datasets.Audio()).save_to_disk(tmp_path / "column")
    pq.write_table(pa.Table.from_pylist([question(audio=content)]), tmp_path / "bytes.parquet")
    for task in tasks + read(tmp_path / "column") + read(tmp_path / "bytes.parquet"):
        np.testing.assert_array_equal(load_audio(task.media[0]), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"options": "['dog', 'cat', 'owl']"},
        {"options": "dog | cat | owl"},
        {"options": ["A. dog", "B. cat", "C. owl"]},
        {"options": {"B": "cat", "A": "dog", "C": "owl"}},
        {"option_1": "dog", "option_2": "cat", "option_3": "owl", "option_4": None},
        {"choice_a": "dog", "choice_b": "cat", "choice_c": "owl"},
    ],
)
@pytest.mark.parametrize("answer", ["cat", "CAT ", "b", "(B)", "B. cat"])
def test_options_and_answers_in_their_usual_forms(tmp_path, options, answer):
    [task] = from_rows(tmp_path, [{"audio": "0.wav", "question": "?", "answer": answer, **options}])
    assert (task.options, task.answer) == (("dog", "cat", "owl"), "cat")


def test_other_rows_settle_where_an_index_starts(tmp_path):
    def answers(*indices, **options):
        return [
            t.answer for t in from_rows(tmp_path, [question(answer=i) for i in indices], **options)
        ]

    assert answers(1, 0) == ["cat", "dog"]
    assert answers(1.0, "3") == ["dog", "owl"]
    assert answers(1, 2, answer_format="index1") == ["dog", "cat"]
    for unsettled in [(1, 2), (1, 0, 0, 3)]:
        with pytest.raises(UserError, match=r"row 1.*ambiguous.*data.answer_format=index"):
            answers(*unsettled)


def test_an_answer_that_is_both_a_letter_and_an_option_is_ambiguous(tmp_path):
    with pytest.raises(UserError, match="answer_format=letter"):
        from_rows(tmp_path, [question(choices=["C", "A", "G"], answer="A")])


def test_the_r1_aqa_manifest_is_read_as_it_is(tmp_path):
    row = {"id": 183, "video_name": "x", "video_id": 341, "question_text": "What is it?"}
    row |= {"multi_choice": ["a bus", "a boat"], "answer": 1, "audio_path": "/data/x.wav"}
    [task] = from_rows(tmp_path, [row])
    assert (task.id, task.answer, task.media[0].source) == ("183", "a boat", Path("/data/x.wav"))


def test_unusual_columns_are_asked_for_and_then_read(tmp_path):
    rows = [{"son": "0.wav", "question": "?", "x": "oui", "y": "non", "answer": "non"}]
    with pytest.raises(UserError, match=r"data.columns.audio=NAME"):
        from_rows(tmp_path, rows)
    with pytest.raises(UserError, match="Did you mean son"):
        from_rows(tmp_path, rows, columns={"audio": "sonn"})
    [task] = from_rows(tmp_path, rows, columns={"audio": "son", "options": ["x", "y"]})
    assert task.options == ("oui", "non")


def test_shuffled_options_keep_the_answer_and_follow_the_seed(tmp_path):
    rows = [question(n) for n in range(30)]
    one, again, other = (
        list(from_rows(tmp_path, rows, shuffle_options=True, seed=seed)) for seed in (1, 1, 2)
    )
    assert one == again != other
    assert {task.options.index("cat") for task in one} == {0, 1, 2}
    assert all(str(list(task.options)) in task.messages[0].text for task in one)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (json.dumps(question(answer="fox")), "not among the options"),
        (json.dumps(question(audio=" ")), "`audio` is blank"),
        (json.dumps(question(audio="https://example.invalid/a.wav")), "is a URL"),
        (json.dumps(question(audio=[0.1, 0.2])), "sampling_rate"),
        (json.dumps(question(choices=["cat", "", "owl"])), "option 2 is blank"),
        (json.dumps(question(question="\ud800")), "surrogate"),
        ('{"id": "q9", "quest', "not valid JSON"),
        ('{"answer": "a", "answer": "b"}', "two values"),
        ("[1]", "JSON object"),
        ('{"a": ' * 40 + "1" + "}" * 40, "limit of 32 levels"),
        ("[" * 100_000, "limit of 32 levels"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_named_and_spares_its_neighbours(tmp_path, line, message):
    good = json.dumps(question())
    (tmp_path / "q.jsonl").write_text(f"{good}\n\n{line}\n{good}\n")
    [fault] = faults(McqOptions(path=str(tmp_path / "q.jsonl")).build().train)
    assert fault.startswith("q.jsonl, row 3: ")
    assert message in fault


def test_a_row_past_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_ROW_CHARS", 200)
    with pytest.raises(UserError, match="row 2: longer than the limit of 200"):
        from_rows(tmp_path, [question(), question(question="?" * 200)])


def test_an_open_quote_does_not_swallow_the_rows_after_it(tmp_path):
    (tmp_path / "q.csv").write_text(
        CLEAN.splitlines()[0] + '\nq0,0.wav,?,a,b,c,"B\nq1,1.wav,?,a,b,c,A\n'
    )
    with pytest.raises(UserError, match=r"row 2.*quote"):
        read(tmp_path / "q.csv")


def test_a_folder_of_splits_and_a_folder_in_doubt(tmp_path):
    for name, count in {"train": 3, "val": 2, "test": 1}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [question(n) for n in range(count)])

    def sizes(**options):
        sets = McqOptions(path=str(tmp_path), **options).build().validation
        return {name: len(tasks) for name, tasks in sets.items()}

    assert sizes() == {"val": 2}
    assert sizes(validation_split="test") == {"test": 1}
    assert sizes(validation_path=str(tmp_path / "test.jsonl")) == {"validation": 1}
    write_jsonl(tmp_path / "notes.jsonl", [question()])
    with pytest.raises(UserError, match="Several files"):
        sizes()


def test_threads_can_share_a_split(tmp_path):
    tasks = from_rows(tmp_path, [question(n) for n in range(300)])
    with ThreadPoolExecutor(8) as pool:
        ids = [task.id for task in pool.map(tasks.__getitem__, range(300))]
    assert ids == [f"q{n}" for n in range(300)]


def test_the_options_and_score_import_nothing_heavy():
    modules = "mcq", "audiomcq", "avqa", "chat", "audio_folder", "benchmarks", "sounds"
    modules += ("asr.options",)
    code = "".join(f"import omni_rl.data.sets.{name}\n" for name in modules)
    code += "import sys, omni_rl.engine.commands.score, omni_rl.samplers.served\n"
    code += "print(sorted({'torch', 'datasets', 'pyarrow', 'soundfile'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


words = st.text("aé漢 ,;\"'\t\n|", min_size=1, max_size=8).map(lambda text: f"x{text}y")


@quick
@given(
    st.lists(st.tuples(words, st.lists(words, min_size=2, max_size=4, unique=True)), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from([json.dumps, repr]),
)
def test_what_the_csv_module_writes_is_read_back(rows, delimiter, write_list):
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "q.csv")).open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter=delimiter)
            writer.writerow(["audio", "question", "choices", "answer"])
            writer.writerows(["0.wav", q, write_list(options), options[-1]] for q, options in rows)
        tasks = read(path)
    found = [(t.metadata["question"], list(t.options), t.answer) for t in tasks]
    assert found == [(text, options, options[-1]) for text, options in rows]


KEYS = ["array", "bytes", "path", "sampling_rate", "role", "content", "type", "text", "audio"]
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
    | st.sampled_from([*KEYS, "user", "assistant", "<audio>", "[", "data:,é", "[]", "{}"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=8,
)  # fmt: skip


@settings(quick, max_examples=80)
@given(st.sampled_from([*question(), "messages", "completion"]), values)
def test_any_value_in_any_cell_is_a_task_or_a_named_bad_row(column, value):
    row = {**question(), "messages": "Hello", column: value}
    with tempfile.TemporaryDirectory() as folder:
        path = write_jsonl(Path(folder, "q.jsonl"), [row])
        for options in (McqOptions(path=path, answer_format="text"), ChatOptions(path=path)):
            try:
                assert options.build().train[0].messages
            except BadRowError as error:
                assert str(error).startswith("q.jsonl, row 1: ")


def test_a_csv_cell_may_list_clips(tmp_path):
    table = tmp_path / "q.csv"
    table.write_text('audio,question,A,B,answer\n"[""a.wav"", ""b.wav""]",Which?,dog,cat,B\n')
    (task,) = read(table)
    assert [clip.source.name for clip in task.messages[-1].media] == ["a.wav", "b.wav"]


def test_a_further_validation_set_needs_no_splits_and_is_named_when_absent(tmp_path):
    (tmp_path / "set").mkdir()
    for name in ("set/train.csv", "set/test.csv", "near.csv"):
        (tmp_path / name).write_text(CLEAN, encoding="utf-8")
    options = McqOptions(
        path=str(tmp_path / "set"),
        validation_split="test",
        validation_sets={"near": str(tmp_path / "near.csv")},
    )
    assert list(options.build().validation) == ["test", "near"]
    (tmp_path / "near.csv").unlink()
    with pytest.raises(UserError, match=r"data\.validation_sets=.*does not exist"):
        options.build()
