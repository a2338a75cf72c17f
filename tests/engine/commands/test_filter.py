"""`filter`, and how it and `pairs` resume."""

import base64
import re
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

import omni_rl
from omni_rl import Media, Message, Task, UserError
from omni_rl.cli.main import main
from omni_rl.config import compose
from omni_rl.data.sets.chat import ChatOptions
from omni_rl.data.sets.mcq import McqOptions
from omni_rl.data.sets.preference import PreferenceOptions
from omni_rl.engine.commands.filter import SilentRow, known_rows
from omni_rl.engine.commands.task_rows import TaskRows
from omni_rl.media.audio import load_audio
from tests.support.chat_server import chat_server, heard
from tests.support.runs import lines
from tests.support.tables import question, write_clip, write_jsonl

pytestmark = pytest.mark.slow


def asked(number):
    """Every fourth question spells its answer."""
    answer = ["cat", "dog"][number // 4 % 2]
    text = f"Is it the {answer}?" if number % 4 == 0 else f"Question {number}?"
    return question(number, audio="a.wav", question=text, answer=answer)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "a.wav", seconds=1)
    rows = [asked(n) | {"start": 0.5 * (n == 1), "speaker": "al"} for n in range(40)]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    with chat_server() as server:
        server.respond = guess
        server.served = ["sampler=openai", f"sampler.base_url={server.url}"]
        server.words = [
            *server.served,
            "data=mcq",
            "data.path=rows.jsonl",
            "data.validation_size=0",
        ]
        yield server


def spelt(body):
    found = re.search(r"Is it the (\w+)", body["messages"][0]["content"][-1]["text"])
    return found and found[1]


def guess(body):
    is_cat = not body["temperature"] or body["seed"] % 2
    return f"<answer>{spelt(body) or ('cat' if is_cat else 'dog')}</answer>"


def meaning(task):
    clips = [
        (load_audio(m).tolist() if m.kind == "audio" else m, m.start, m.end) for m in task.media
    ]
    messages = [(m.role, m.text) for m in task.messages]
    return messages, clips, task.template, task.metadata, task.family


def test_the_rows_that_silence_answers_are_dropped_and_the_rest_read_as_before(server, capsys):
    server.respond = lambda body: spelt(body) or "owl"
    assert main(["filter", *server.words, "to=out/kept.jsonl"]) == 0
    assert "10 dropped as answered in silence, 30 rows kept." in capsys.readouterr().out
    assert not any(heard(body).any() for body in server.requests)

    def seen(task):
        return meaning(task), task.id, task.answer, task.options, task.demonstration

    rows = McqOptions(path="rows.jsonl").build().train
    expected = [seen(task) for at, task in enumerate(rows) if at % 4]
    assert [*map(seen, ChatOptions(path="out/kept.jsonl").build().train)] == expected
    assert [path.name for path in Path("out").iterdir()] == ["kept.jsonl"]


def test_the_favourite_guess_loses_no_more_rows_than_another_label(server, capsys):
    assert main(["filter", *server.words, "to=kept.jsonl"]) == 0
    out = capsys.readouterr().out
    assert "30 rows kept, 15 of them right only as a guess" in out
    assert re.findall(r"(\d+) +(\d+) +'(\w+)'", out) == [("20", "15", "cat"), ("20", "15", "dog")]


def silent_rows(cases):
    """From (answer, options, reply, log-probability)."""
    return [SilentRow(at, a, o, {said: 1.0}, p) for at, (a, o, said, p) in enumerate(cases)]


def test_a_favourite_place_or_open_answer_is_a_guess_too():
    options = [[f"{n}a", f"{n}b", f"{n}c"] for n in range(30)]
    first = [(each[n % 3], each, each[0], 0) for n, each in enumerate(options)]
    assert known_rows(silent_rows(first), 0.5) == set()
    knowing = [(answer, each, answer, 0) for answer, each, _, _ in first]
    assert known_rows(silent_rows(knowing), 0.5) == set(range(30))
    # Among many other questions, "yes" is still the guess for every one that it could answer.
    others = [(str(n), (), "?", 0) for n in range(100)]
    yes = [("paris", (), "paris", 0), *((a, (), "yes", 0) for a in ("yes", "no") * 5), *others]
    assert known_rows(silent_rows(yes), 0.5) == {0}


def test_the_rows_that_the_model_is_surest_of_are_those_that_it_knows():
    pets = ["cat", "dog"]
    cats = [("cat", pets, "cat", logprob) for logprob in (-0.7, -0.1, -0.6, -0.2, -0.9)]
    dogs = [("dog", pets, said, 0) for said in ("cat", "dog", "cat", "dog", "cat")]
    assert known_rows(silent_rows(cats + dogs), 0.5) == {1, 3, 6, 8}


def test_a_label_is_not_emptied_unless_that_is_meant(server, capsys):
    rows = [asked(n) | ({"question": "Is it the dog?"} if n // 4 % 2 else {}) for n in range(16)]
    write_jsonl(Path("rows.jsonl"), rows)
    server.respond = lambda body: spelt(body) or "owl"
    assert main(["filter", *server.words, "to=kept.jsonl"]) == 2
    assert "No row of the label 'dog'" in capsys.readouterr().err
    assert not Path("kept.jsonl").exists()
    assert main(["filter", *server.words, "to=kept.jsonl", "filter.empty_labels=true"]) == 0
    assert [row["answer"] for row in lines(Path("kept.jsonl"))] == ["cat"] * 6
    assert len(server.requests) == 16


@pytest.mark.parametrize(
    ("command", "reader"), [("filter", ChatOptions), ("pairs", PreferenceOptions)]
)
def test_a_written_row_means_what_it_did(server, command, reader):
    embedded = "data:audio/wav;base64," + base64.b64encode(Path("a.wav").read_bytes()).decode()
    around = {"tools": [{"name": "look"}], "enable_thinking": False, "history": [["Hi", "Hello"]]}
    around |= {"conversation": "c-17", "references": ["Smith"], "response": "cat", "label": False}
    around |= {"chosen": "x", "take": 3, "choices": ["A. dog", "B. cat"], "answer": "A"}
    clips = ["a.wav", embedded, {"array": [0.1, -0.1] * 8000, "sampling_rate": 22050}]
    rows = [question(n, audio=clip, start=0.25, end=0.5, **around) for n, clip in enumerate(clips)]
    write_jsonl(Path("rows.jsonl"), rows)
    server.respond = lambda body: (
        f"<answer>{'dog' if body['temperature'] and body['seed'] % 2 else 'cat'}</answer>"
    )
    more = ["pairs.per_question=1"] if command == "pairs" else []
    assert main([command, *server.words, "data.group_by=take", "to=out.jsonl", *more]) == 0

    tasks = McqOptions(path="rows.jsonl", group_by="take").build().train
    written = reader(path="out.jsonl").build().train
    assert [*map(meaning, written)] == [*map(meaning, tasks)]
    assert written[0].media == tasks[0].media and written[0].template["tools"]
    if command == "filter":
        assert (written[0].golds, written[0].raw_row["answer"]) == (("dog",), "A")


def test_a_written_row_keeps_its_targets_its_initials_and_a_video_without_sound(tmp_path):
    seen = Message("user", (Media(tmp_path / "v.mp4", "video"), "Who?"))
    replies = [Message("assistant", ("Hm.",), trained=trained) for trained in (False, True)]
    messages = (seen, replies[0], Message("user", ("And?",)), replies[1], Message("user", ("So?",)))
    task = Task("t", messages, "B. King", ("A. Franklin", "B. King"), "B. King")
    row = TaskRows(tmp_path / "a.jsonl", McqOptions()).question(task)
    (read,) = ChatOptions(path=write_jsonl(tmp_path / "a.jsonl", [row])).build().train
    assert replace(read, origin="") == task


def test_transcripts_keep_their_rewards_and_metrics(server):
    def scoring(*words):
        options = compose("train", ["model=tiny_omni", *words])
        return list(options.reward), list(options.metric)

    write_jsonl(Path("said.jsonl"), [{"audio": "a.wav", "text": "one two", "lang": "de"}])
    server.respond = lambda body: "nothing"
    assert main(["filter", *server.served, "data=asr", "data.path=said.jsonl", "to=a b.jsonl"]) == 0
    assert main(["filter", *server.served, "data=chat", "data.path=a b.jsonl", "to=c.jsonl"]) == 0
    chat, asr = ["data=chat", "data.path=a b.jsonl"], scoring("data=asr")
    assert scoring(*chat, "reward.wer.weight=2") == scoring("data=chat", "data.path=c.jsonl") == asr
    assert scoring("data=mix", "data.sources.a.data=chat", "data.sources.a.path=c.jsonl") == asr
    assert scoring(*chat, "reward=[chrf]") == (["chrf"], asr[1])
    assert scoring(*chat, "data.scored_as=chat") == scoring("data=chat") != asr
    assert ChatOptions(path="c.jsonl").build().train[0].template == {"language": "de"}

    Path("folder").mkdir()
    shutil.copy("c.jsonl", "folder/train.jsonl")
    assert scoring("data=chat", "data.path=folder") == asr
    Path("c.jsonl").rename("c.json")  # whose first row is not looked at beforehand
    with pytest.raises(UserError, match=r"data\.scored_as=asr"):
        ChatOptions(path="c.json").build().train[0]


def test_a_benchmark_s_rows_keep_its_rule(server):
    """MMSU's scorer reads the first character, so `Answer: B` counts as A."""
    rows = [question(n, audio="a.wav", answer="dog", category="Pets") for n in range(2)]
    write_jsonl(Path("rows.jsonl"), rows)
    server.respond = lambda body: "C"
    words = ["data=mmsu", "data.path=rows.jsonl"]
    assert main(["filter", *server.served, *words, "filter.split=test", "to=kept.jsonl"]) == 0
    said = [{"id": "q0", "model_output": "Answer: B"}, {"id": "q1", "model_output": "dog"}]
    given = f"predictions={write_jsonl(Path('said.jsonl'), said)}"
    own = omni_rl.score(*words, given, "run.dir=own")
    kept = omni_rl.score("data=chat", "data.path=kept.jsonl", given, "run.dir=kept")
    assert own["accuracy"] == 1
    assert [kept[key] for key in ("accuracy", "rules", "by")] == [
        own[key] for key in ("accuracy", "rules", "by")
    ]


def test_a_file_that_was_begun_in_another_form_is_refused(server, capsys):
    Path("kept.partial.jsonl").write_text('{"id": "q0"}\n')
    Path(".kept.jsonl.progress").write_text('{"options": {}, "rows": 32, "bytes": 13, "data": ""}')
    assert main(["filter", *server.words, "to=kept.jsonl"]) == 2
    assert "Delete that file" in capsys.readouterr().err
    Path("kept.partial.jsonl").unlink()
    assert main(["filter", *server.words, "to=kept.jsonl"]) == 0


@pytest.mark.parametrize(("words", "samples"), [(["filter"], 1), (["pairs", "pairs.samples=3"], 3)])
def test_a_stopped_command_resumes_to_the_same_file(server, capsys, words, samples):
    words = [*words, *server.words]
    assert main([*words, "to=whole/rows.jsonl"]) == 0
    summary, calls = capsys.readouterr().out, count()
    server.respond = lambda body: 401 if next(calls) >= 33 * samples else guess(body)
    assert main([*words, "to=broken/rows.jsonl"]) == 2
    with Path("broken/rows.partial.jsonl").open("a") as file:
        file.write('{"half a li')
    server.respond, rows = guess, Path("rows.jsonl").read_text()
    assert main([*words, "to=broken/rows.jsonl", "run.seed=1"]) == 2
    assert "run.seed: was 0, now 1" in capsys.readouterr().err
    Path("rows.jsonl").write_text(rows.replace("al", "bo", 1))
    assert main([*words, "to=broken/rows.jsonl"]) == 2
    assert "the rows have changed" in capsys.readouterr().err
    Path("rows.jsonl").write_text(rows)
    server.requests.clear()
    assert main([*words, "to=broken/rows.jsonl"]) == 0
    assert len(server.requests) == 8 * samples
    assert capsys.readouterr().out == summary.replace("whole", "broken")
    assert Path("broken/rows.jsonl").read_text() == Path("whole/rows.jsonl").read_text()


def test_a_letter_counts_and_a_cut_off_reply_is_reported(server, capsys):
    cut = {"choices": [{"message": {"content": "<think>Hm"}, "finish_reason": "length"}]}
    server.respond = lambda body: {"dog": "A", "cat": "(b)", None: cut}[spelt(body)]
    assert main(["filter", *server.words, "to=kept.jsonl"]) == 0
    out = capsys.readouterr().out
    assert "30 with a reply that sampler.max_new_tokens cut off, 10 dropped" in out


def test_a_row_that_the_server_refuses_can_be_skipped_but_not_every_row(server, capsys):
    calls, words = count(), ["filter", *server.words, "data.on_bad_row=skip"]
    server.respond = lambda body: 400 if next(calls) == 5 else "owl"
    assert main([*words, "to=one.jsonl"]) == 0
    assert "1 bad row," in capsys.readouterr().out
    server.respond = lambda body: 400
    assert main([*words, "to=all.jsonl"]) == 1
    assert main([*words, "to=rows.jsonl/kept.jsonl"]) == 2


def test_both_halves_are_written_and_no_file_is_replaced(server, capsys):
    assert main(["filter", *server.words, "to=strong.jsonl", "filter.dropped_to=a/weak.jsonl"]) == 0
    weak, strong = (ChatOptions(path=p).build().train for p in ("a/weak.jsonl", "strong.jsonl"))
    rows = {task.id: task for task in McqOptions(path="rows.jsonl").build().train}
    assert (len(weak), sorted(task.id for task in (*weak, *strong))) == (10, sorted(rows))
    assert all(task.demonstration == rows[task.id].demonstration for task in weak)
    for taken in ("a/weak.jsonl", "new.jsonl"):
        assert main(["filter", *server.words, "to=new.jsonl", f"filter.dropped_to={taken}"]) == 2
        assert "Give a new file" in capsys.readouterr().err
