"""`reward=[consensus]`, for rows that have no answers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from pydantic import PositiveInt

from omni_rl.core.options import RewardOptions
from omni_rl.core.protocols import GroupReward, Reward, Values
from omni_rl.core.types import Task, Trajectory
from omni_rl.scoring.answers import is_right_choice, parse_reply
from omni_rl.scoring.transcripts import EditCounter, fold

_WORDS = EditCounter("word", fold)


class ConsensusOptions(RewardOptions):
    """Agreement with the group's other replies, word by word; for options, a majority vote."""

    max_repeats: PositiveInt = 4
    """A reply that says a word or phrase more often in a row is a loop, and gets 0."""

    is_label_free = True

    def build(self) -> Reward:
        return Consensus(self.max_repeats)


@dataclass(frozen=True)
class Consensus(GroupReward):
    """An empty, cut or looping reply has no vote, and gets 0. Every other open reply gets more."""

    max_repeats: int

    async def score_group(self, task: Task, trajectories: Sequence[Trajectory]) -> Values:
        if len(trajectories) < 2:
            return [None] * len(trajectories)
        said = [self._vote(task, each) for each in trajectories]
        votes = Counter(filter(None, said))
        if task.options:
            return [float(votes[each] == max(votes.values(), default=1)) for each in said]
        # A reply's own vote counts, so that the only sound one in a group still wins.
        support = {a: sum(n * _similarity(a, b) for b, n in votes.items()) for a in votes}
        return [support.get(each, 0.0) / len(said) for each in said]

    def _vote(self, task: Task, trajectory: Trajectory) -> str:
        """The option that it names, or its normalised words. Empty for no vote."""
        if trajectory.status != "done":
            return ""
        if task.options:
            rivals = (replace(task, answer=each, references=()) for each in task.options)
            return next((r.answer for r in rivals if is_right_choice(r, trajectory.response)), "")
        text = _WORDS.spaced(parse_reply(trajectory.response).answer)
        return "" if _loops(text.split(), self.max_repeats) else text


def _similarity(one: str, other: str) -> float:
    """1 less the word edits over the longer text's words, so that neither length is favoured."""
    longer = max(len(one.split()), len(other.split()))
    return 1 - _WORDS.between(one, other)["edits"] / longer


def _loops(words: Sequence[str], max_repeats: int) -> bool:
    for period in range(1, len(words) // (max_repeats + 1) + 1):
        runs = groupby(a == b for a, b in zip(words, words[period:], strict=False))
        if any(sum(run) >= period * max_repeats for _, run in runs):
            return True
    return False
