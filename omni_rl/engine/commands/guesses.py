"""Telling the rows that a model can answer without their audio from its lucky guesses."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from omni_rl.core.seeds import derive_seed

_ENOUGH_OFFERS = 3  # as a wrong option, for an answer's own rate to say more than its place's


@dataclass(frozen=True, slots=True)
class SilentRow:
    """What a model said to one row in silence."""

    index: int
    answer: str
    options: Sequence[str]  # empty for an open question
    shares: dict[str, float]  # of the replies, by the answer that they give
    logprob: float  # the mean of the right replies'; 0 from a served model

    @property
    def right_share(self) -> float:
        return self.shares.get(self.answer, 0.0)


def known_rows(rows: Sequence[SilentRow], share: float) -> set[int]:
    """The rows with `share` of their replies right, less as many as guessing would get right.

    A guess is as likely where it is wrong as where it is right, so the rows with other answers
    show each answer's rate. The right rows of which the model is least sure count as the guesses.
    """
    said, offered = _wrong_answers(rows, share)
    groups: dict[str | int, list[SilentRow]] = defaultdict(list)
    for row in rows:
        by_place = row.answer in row.options and offered[row.answer] < _ENOUGH_OFFERS
        groups[row.options.index(row.answer) if by_place else row.answer].append(row)
    known: set[int] = set()
    for key, group in groups.items():
        guesses = round(len(group) * said[key] / max(offered[key], 1))
        right = [row for row in group if row.right_share >= share]
        right.sort(key=lambda row: (row.right_share, row.logprob, derive_seed(0, row.index)))
        known.update(row.index for row in right[guesses:])
    return known


def _wrong_answers(
    rows: Sequence[SilentRow], share: float
) -> tuple[Counter[str | int], Counter[str | int]]:
    """By answer and by place among the options: the rows that gave it wrongly, and that could."""
    said, offered = Counter[str | int](), Counter[str | int]()
    mistaken_for: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        given = {each for each, part in row.shares.items() if part >= share} - {row.answer}
        said.update(given)
        for place, option in enumerate(row.options):
            if option != row.answer:
                offered.update((option, place))
                said[place] += option in given
        for each in () if row.options else given:
            mistaken_for[each].add(row.answer)
    # An open question lists no rivals. Those of "yes" are the answers that it is mistaken for.
    sizes = Counter(row.answer for row in rows if not row.options)
    offered.update(
        {each: sum(map(sizes.__getitem__, golds)) for each, golds in mistaken_for.items()}
    )
    return said, offered
