import json

import pytest

from omni_rl import BadRowError, Media, Message, UserError
from omni_rl.data.sets.chat import ChatOptions
from omni_rl.data.sets.preference import PreferenceOptions
from tests.support.tables import write_jsonl


def said(role, text):
    return {"role": role, "content": text}


ASKED, GOOD, BAD = said("user", "Who?"), said("assistant", "Ann"), said("assistant", "Bo")
RANKED = [{"rank": 1, "completion": [BAD]}, {"rank": 0, "completion": [GOOD]}]


def write(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def first(tmp_path, row, options=PreferenceOptions, **settings):
    return options(path=write(tmp_path / "rows.jsonl", row), **settings).build().train[0]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Who?", "chosen": "Ann", "rejected": "Bo"},
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"chosen": "Who? Ann", "rejected": "Who? Bo"},
        {"prompt": "Who?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"messages": [ASKED, GOOD], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"messages": [ASKED, GOOD], "rejected_response": "Bo"},
        {"context": [ASKED], "completions": RANKED},
        {"input": "Who?", "chosen": json.dumps([GOOD]), "rejected": json.dumps([BAD])},
        {"question": "Who?", "chosen": "x", "chosen_response": "Ann", "rejected_response": "Bo"},
    ],
)
def test_every_format_gives_the_same_pair(tmp_path, row):
    task = first(tmp_path, {**row, "audio": "a.wav"})
    assert task.messages == (Message("user", (Media(tmp_path / "a.wav"), "Who?")),)
    assert (task.demonstration, task.rejected) == ("Ann", "Bo")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Who?", "chosen": "Ann", "rejected": "Ann"}, "the same"),
        ({"prompt": "Who?", "chosen": "Ann", "rejected": " "}, "rejected reply is blank"),
        ({"prompt": " ", "chosen": "It is Ann", "rejected": "It is Bo"}, "no prompt"),
        ({"chosen": "Ann", "rejected": "Bo"}, "no prompt"),
        ({"chosen": [ASKED, GOOD], "rejected": [said("user", "Eh?"), BAD]}, "differ before"),
        ({"context": [ASKED], "completions": RANKED[:1] * 2}, "both completions"),
        ({"context": [ASKED], "completions": RANKED * 2}, "exactly two"),
        (
            {"prompt": "<image> <image>", "images": ["a.png"], "chosen": "a", "rejected": "b"},
            "more places",
        ),
    ],
)
def test_a_bad_pair_is_named(tmp_path, row, cause):
    with pytest.raises(BadRowError, match=f"rows.jsonl, .*{cause}"):
        first(tmp_path, row)


def test_unpaired_labels_are_refused(tmp_path):
    with pytest.raises(UserError, match="need pairs"):
        first(tmp_path, {"prompt": "Who?", "completion": "Ann", "label": True})


def test_mmpr(tmp_path):
    meta = {}
    for name, question, image in [
        ("a", "Who?", "1.png"),
        ("b", "<image_1> or <image_2>", ["1.png", "2.png"]),
    ]:
        (tmp_path / "MMPR" / name).mkdir(parents=True)
        row = {"id": 0, "image": image, "question": question, "chosen": "Ann", "rejected": "Bo"}
        write(tmp_path / "MMPR" / f"{name}.jsonl", row)
        meta[name] = {"root": f"MMPR/{name}", "annotation": f"MMPR/{name}.jsonl", "length": 1}
    (tmp_path / "MMPR" / "meta.json").write_text(json.dumps(meta))
    one, two = PreferenceOptions(path=str(tmp_path / "MMPR" / "meta.json")).build().train
    pictures = [
        Media(tmp_path / "MMPR" / name, "image") for name in ("a/1.png", "b/1.png", "b/2.png")
    ]
    assert one.messages[0].parts == (pictures[0], "Who?") and one.id != two.id
    assert two.messages[0].parts == (pictures[1], " or ", pictures[2])


def test_mmpr_s_repeat_time_weighs_the_training_rows(tmp_path):
    def questions(tasks):
        return " ".join(task.messages[0].text for task in tasks)

    meta = {}
    for name, times in {"a": 0.5, "b": 2, "c": 0}.items():
        rows = [{"question": f"{name}{n}", "chosen": "Ann", "rejected": "Bo"} for n in range(4)]
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
        meta[name] = {"annotation": f"{name}.jsonl", "repeat_time": times}
    for name in ("meta.json", "other.json"):
        (tmp_path / name).write_text(json.dumps(meta))
    path, once = str(tmp_path / "meta.json"), "a0 a1 a2 a3 b0 b1 b2 b3 c0 c1 c2 c3"
    splits = PreferenceOptions(path=path, validation_path=str(tmp_path / "other.json")).build()
    assert questions(splits.train) == "a0 a2 b0 b1 b2 b3 b0 b1 b2 b3"
    assert questions(splits.validation["validation"]) == once
    assert questions(PreferenceOptions(path=path, repeat_time=False).build().train) == once
    (tmp_path / "meta.json").write_text(json.dumps(meta).replace("0.5", '"half"'))
    with pytest.raises(UserError, match="repeat_time of a must be a number"):
        PreferenceOptions(path=path).build()


@pytest.mark.parametrize("sound", [True, False])
def test_chat_rows_mix_clips_images_and_video(tmp_path, sound):
    row = {
        "prompt": "<video>and<audio><image>",
        "videos": ["v.mp4"],
        "audios": ["a.wav"],
        "image": "i.png",
    }
    task = first(tmp_path, row, ChatOptions, video_sound=sound)
    assert [(media.kind, media.audible) for media in task.media] == [
        ("video", sound),
        ("audio", True),
        ("image", False),
    ]
