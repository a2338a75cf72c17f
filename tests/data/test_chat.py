import base64

import pytest

from omni_rl.core.types import Media, Message
from omni_rl.data.sets.chat import ChatOptions
from tests.support.tables import faults, write_jsonl


def tasks_of(tmp_path, *rows):
    return ChatOptions(path=write_jsonl(tmp_path / "chat.jsonl", rows)).build().train


def user(*content):
    return [{"role": "user", "content": list(content) if len(content) > 1 else content[0]}]


TEXT = {"type": "text", "text": "Same?"}
BOTH = ["a.wav", "b.wav"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": user("<audio><audio>Same?"), "audios": BOTH, "solution": "no"},
        {"messages": user("Same?"), "audios": BOTH, "solution": "<answer> no </answer>"},
        {"prompt": user({"type": "audio"}, {"type": "audio"}, TEXT), "audio": BOTH, "answer": "no"},
        {
            "prompt": user(
                {"type": "audio", "audio": "a.wav"}, {"type": "audio", "path": "b.wav"}, TEXT
            ),
            "completion": [{"role": "assistant", "content": "<answer>no</answer>"}],
        },
        {
            "conversations": [
                {"from": "human", "value": "<audio><audio>Same?"},
                {"from": "gpt", "value": "<answer>no</answer>"},
            ],
            "audios": BOTH,
        },
    ],
)
def test_each_dialect_gives_the_same_task(tmp_path, row):
    [task] = tasks_of(tmp_path, row)
    clips = [Media(tmp_path / name) for name in BOTH]
    assert task.messages == (Message("user", (*clips, "Same?")),)
    assert (task.answer, task.demonstration) == ("no", "<answer>no</answer>")


def test_text_rows_and_history_and_embedded_audio(tmp_path):
    clip = {"type": "input_audio", "input_audio": {"data": base64.b64encode(b"RIFF").decode()}}
    history = [*user("Hi"), {"role": "assistant", "content": "Hello"}, *user(clip, TEXT)]
    plain, long = tasks_of(
        tmp_path,
        {"messages": user("2+2?"), "solution": 4},
        {"messages": [*history, {"role": "assistant", "content": "Yes."}], "system": "Be brief."},
    )
    assert (plain.media, plain.answer) == ((), "4")
    assert [m.role for m in long.messages] == ["system", "user", "assistant", "user"]
    assert (long.media, long.demonstration) == ((Media(b"RIFF"),), "Yes.")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": user("<audio>?")}, "more places for audio"),
        (
            {"messages": user("<audio>?"), "audios": BOTH},
            "has 2 clips, but the messages have a place for 1",
        ),
        ({"messages": user({"type": "image"}, TEXT)}, "more places for image"),
        ({"messages": user({"type": "file"}, TEXT)}, "type 'file'"),
        ({"messages": user({"type": "text"}, TEXT)}, "no `text`"),
        ({"messages": [{"role": "robot", "content": "?"}]}, "role 'robot'"),
        ({"messages": [{"role": "assistant", "content": "?"}]}, "no user message"),
    ],
)
def test_nothing_in_a_row_is_passed_over(tmp_path, row, message):
    [fault] = faults(tasks_of(tmp_path, row))
    assert fault.startswith("chat.jsonl, row 1: ")
    assert message in fault
