"""One verdict for a reply, and scores that do not mislead."""

import json
import random
import re

import pytest

from omni_rl import Trajectory
from tests.support.runs import lines
from tests.support.scripted import Scripted, rows_of

pytestmark = pytest.mark.slow

# Within each script, options differ only by marks, signs, points, case or punctuation.
SCRIPTS = [
    ["क", "का", "कि", "की", "म", "मु", "ं"],
    ["ข", "ข้", "ข่", "า", "ดี", "ดู"],
    ["-", "1", "5", ".", ",", "/", " dB"],
    ["C", "c", "#", "\N{MUSIC FLAT SIGN}", " ", "+", "?", "'"],
    ["ك", "كَ", "كُ", "ب", "بّ"],
    ["か", "が", "狗", "。", "é", "e"],
]
# A reply that names {0}, with {1} as a distraction; and whether it gives an answer at all.
FORMS = [
    ("<answer>{0}</answer>", True),
    ("<think>Not <answer>{1}</answer>.</think>\n<answer> {0} </answer>", True),
    ("Not <answer>{1}</answer>.</think><answer>{0}</answer>", True),
    ("<think><answer>{0}</answer></think>{1}", False),
    ("<think>It is <answer>{0}</answer>, or", False),
    ("<answer>{0}</answer> or <answer>{1}</answer>", False),
]


@pytest.mark.parametrize("seed", range(2))
def test_every_judge_agrees_and_no_other_option_is_right(commands, tmp_path, seed):
    draw, rows, expected = random.Random(seed), [], {}
    for number in range(96):
        pieces, options = draw.choice(SCRIPTS), set()
        while len(options) < 4:
            options |= {" ".join("".join(draw.choices(pieces, k=draw.randint(1, 3))).split())} - {
                ""
            }
        gold, *others = draw.sample(sorted(options), 4)
        named, distraction = draw.choice([(gold, others[0]), (others[0], gold)])
        form, answers = draw.choice(FORMS)
        (row,) = rows_of([(gold, form.format(named, distraction))], options=sorted(options))
        rows.append(row | {"id": f"u{number}"})
        expected[f"u{number}"] = answers and named == gold
    share = sum(expected.values()) / len(rows)
    assert 0.1 < share < 0.5

    words = ("reward=[exact_alnum]", f"algo.prompts_per_step={len(rows)}")
    (logged,) = commands.train(rows, *words, on=rows)
    rewards = {x["task_id"]: x["reward"] for x in lines(tmp_path / "run/rollouts.jsonl")}
    assert rewards == expected and logged["val/accuracy"] == pytest.approx(share)
    commands.eval(rows, "eval.silent=false")
    commands.score(rows, [row["says"] for row in rows])
    for folder in ("eval", "score"):
        predictions = json.loads((tmp_path / folder / "predictions.json").read_text())
        assert {row["id"]: row["correct"] for row in predictions} == expected


def test_chance_and_replies_that_name_no_option(commands, capsys, tmp_path):
    said = ["<answer>dog</answer>", "<answer>cat</answer>", "<answer>dgo</answer>", "dog"]
    rows = rows_of([("dog", reply) for reply in said], options=["dog", "cat", "owl", "hen"])
    assert commands.train(rows)[0]["val/chance"] == 0.25
    assert "val/chance 25.0%" in capsys.readouterr().err
    assert commands.eval(rows)["no_option"] == 2
    assert re.search(r"chance +25.0%\n2 replies name none", capsys.readouterr().out)
    assert "2 replies name no option" in (tmp_path / "eval/report.html").read_text()


def test_an_episode_whose_reward_failed_counts_as_wrong(commands):
    rows = rows_of([("poison", "poison"), ("a", "a")])
    (logged,) = commands.train(rows, "reward=[short]", "reward.short.on_error=skip")
    assert (logged["val/accuracy"], logged["val/episodes/failed"]) == (0.5, 1)


def test_an_environment_s_unnamed_reward_is_refused(commands, monkeypatch, capsys):
    async def rollout(self, task, policy):
        return Trajectory(task.id, (await policy.reply(task.messages),), reward=1.0)

    monkeypatch.setattr(Scripted, "rollout", rollout)
    commands.train(rows_of([("a", "a")]), status=2)
    assert "Return it under a name" in capsys.readouterr().err


def test_a_row_that_the_reward_cannot_judge_is_a_bad_row(commands, capsys):
    rows = rows_of([("a", "a"), ("", "a")])
    words = ("algo.prompts_per_step=2", "data.on_bad_row=skip", "data.shuffle=false")
    assert commands.train(rows[:1], *words, on=rows)[0]["data/skipped_rows"] == 1
    assert "has no gold answer" in capsys.readouterr().err
