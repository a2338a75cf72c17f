import asyncio

import jiwer
import pytest

from omni_rl.rewards.consensus import ConsensusOptions
from tests.support.listeners import group


def values(*replies, max_repeats=4, **fields):
    asked, reward = (
        group(None, *replies, **fields),
        ConsensusOptions(max_repeats=max_repeats).build(),
    )
    return asyncio.run(reward.score_group(asked.task, asked.trajectories))


def test_it_is_the_mean_similarity_of_words():
    said = ["we call it bear", "we call it bear", "we call it a pear", "call", "no such thing"]

    def similarity(one, other):
        longer, shorter = sorted([one, other], key=lambda text: -len(text.split()))
        return 1 - jiwer.wer(longer, shorter)

    expected = [sum(similarity(one, other) for other in said) / len(said) for one in said]
    replies = ["We call it, bear.", "<think>hm</think><answer>we call it bear</answer>", *said[2:]]
    assert values(*replies) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("bad", "cut"),
    [("", ()), (" ... ", ()), ("we call", range(7)), ("so " + "it is " * 5, ()), ("好" * 5, ())],
)
def test_empty_cut_and_looping_replies_lose_to_a_lone_sound_one(bad, cut):
    assert values(*[bad] * 7, "we call it", cut=cut) == [0] * 7 + [1 / 8]


def test_a_few_repeats_are_speech():
    assert values("no no no no", "no no no no") == [1, 1]
    assert values("no no no no", "no no no no", max_repeats=3) == [0, 0]


def test_options_get_a_majority_vote_however_they_are_named():
    options = ("dog", "cat", "owl")
    replies = ["B", "<answer>cat</answer>", "(b) cat", "dog", "A", "owl", *["who knows"] * 4]
    assert values(*replies, options=options, answer="owl") == [1] * 3 + [0] * 7
    assert values("cat", "cat", "dog", options=options, cut=(0, 1)) == [0, 0, 1]
    assert values("what", "what", options=options) == [0, 0]


def test_it_does_not_apply_to_one_reply():
    assert values("we call it") == [None]
