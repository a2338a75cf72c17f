"""Several references, chrF and the `choice` rule."""

import pytest
import sacrebleu

import omni_rl
from omni_rl import Message, Task, Trajectory
from omni_rl.data.sets.chat import ChatOptions
from omni_rl.rewards.answer import ChoiceOptions, ExactAlnumOptions
from omni_rl.rewards.chrf import ChrfRewardOptions
from omni_rl.rewards.error_rates import WerRewardOptions
from tests.support.tables import write_jsonl

REFERENCES = [["A dog barks twice", "Two barks"], ["Rain on a roof"], ["Ein Zug fährt", "Ein Zug"]]
REPLIES = ["a dog barks", "<think>Hm.</think><answer>Rain falls on a roof</answer>", "Ein Zug hält"]
ANSWERS = ["a dog barks", "Rain falls on a roof", "Ein Zug hält"]


def reward(options, task, reply):
    return options.build()(task, Trajectory("t", (Message("assistant", (reply,)),)))


@pytest.mark.parametrize("word_order", [0, 2])
def test_chrf_is_sacrebleus(tmp_path, word_order):
    rows = [{"id": n, "prompt": "?", "answer": golds} for n, golds in enumerate(REFERENCES)]
    given = [{"id": n, "model_output": text} for n, text in enumerate(REPLIES)]
    data = ChatOptions(path=write_jsonl(tmp_path / "rows.jsonl", rows))
    for task, reply, answer in zip(data.build().train, REPLIES, ANSWERS, strict=True):
        expected = sacrebleu.sentence_chrf(answer, task.golds, word_order=word_order).score
        assert 100 * reward(ChrfRewardOptions(word_order=word_order), task, reply) == pytest.approx(
            expected
        )
    words = [f"predictions={write_jsonl(tmp_path / 'given.jsonl', given)}", f"run.dir={tmp_path}/s"]
    words += ["data=chat", f"data.path={data.path}", f"metric.chrf.word_order={word_order}"]
    streams = [[golds[0] for golds in REFERENCES], [golds[-1] for golds in REFERENCES]]
    expected = sacrebleu.corpus_chrf(ANSWERS, streams, word_order=word_order).score
    score = omni_rl.score(*words, "metric=[chrf]").scores["chrf"]
    assert 100 * score["value"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "text",
    [
        '{"prompt": "?", "answer": ["Two barks", "A dog"]}',
        '{"prompt": "?", "answer": "Two barks", "references": ["A dog", "Two barks"]}',
        '{"prompt": "?", "captions": ["Two barks", "", "A dog"]}',
        "prompt;References\n?;['Two barks', 'A dog']",
    ],
)
def test_any_reference_is_right(tmp_path, text):
    (path := tmp_path / ("rows.jsonl" if text[0] == "{" else "rows.csv")).write_text(text)
    (task,) = ChatOptions(path=str(path)).build().train
    assert (task.answer, task.references) == ("Two barks", ("Two barks", "A dog"))
    for options in (ExactAlnumOptions(), WerRewardOptions()):
        assert [reward(options, task, x) for x in ("a dog", "two barks.", "no no")] == [1, 1, 0]


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        *[("B", 1), ("b.", 1), ("(B)", 1), ("**B**", 1), ("Answer: B", 1), ("The answer is B.", 1)],
        *[("B. Dog bark", 1), ("dog bark", 1), ("<think>A?</think><answer>B</answer>", 1)],
        *[("A", 0), ("D", 0), ("B. A cat", 0), ("A. Dog bark", 0), ("A cat", 0), ("B or C", 0)],
        *[("", 0), ("Bird", 0), ("<think>B", 0)],
    ],
)
def test_choice_takes_a_letter_or_a_text(reply, value):
    task = Task("t", (), "Dog bark", ("A cat", "Dog bark", "Bird"))
    assert reward(ChoiceOptions(), task, reply) == value


def test_an_option_that_is_a_letter_is_read_as_its_text():
    task = Task("t", (), "C", ("C", "A"))
    assert [reward(ChoiceOptions(), task, text) for text in ("C", "A", "A. C")] == [1, 0, 1]
