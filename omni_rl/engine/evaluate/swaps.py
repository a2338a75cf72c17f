"""The `swapped` control: which other row's clips each row hears."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from omni_rl.core.errors import BadRowError
from omni_rl.core.seeds import derive_seed
from omni_rl.core.types import Task

_MOST_TRIES = 8  # donors for one row, since a donor's clip may be bad, or too long beside its text


class _Row(NamedTuple):
    id: str
    at: int  # its index in the tasks
    answer: str | None  # in folded case; None is a row without gold


@dataclass(frozen=True)
class _Ring:
    """One row for each distinct set of clips, of those with one number of clips."""

    rows: Sequence[_Row]
    answers: frozenset[str | None]  # of those rows

    def after(self, place: int, options: Sequence[str]) -> Iterator[_Row]:
        """A clip that fits none of the options asks a question with no right answer.

        A model that names what it hears would then fall below chance, which flatters its gain. So
        such clips are passed over, but only if each option has a clip: else the gold is favoured.
        """
        offered = set(map(str.casefold, options))
        is_limited = len(offered) > 1 and offered <= self.answers
        for ahead in range(1, len(self.rows)):
            row = self.rows[(place + ahead) % len(self.rows)]
            if not is_limited or row.answer in offered:
                yield row


class Swaps:
    """The distinct clips stand in a ring, in an order drawn by the seed. A row hears the next.

    The ring ignores the order of the file, which may be sorted by answer. It ignores a row's own
    answer too: a donor that always had another would put a model that listens below chance.
    """

    def __init__(
        self, tasks: Sequence[Task], seed: int = 0, check: Callable[[Task], object] = bool
    ) -> None:
        """`check` raises `BadRowError` for a task that the model cannot take."""
        self._tasks, self._check = tasks, check
        pools: dict[int, dict[tuple[str, ...], list[_Row]]] = defaultdict(dict)  # by count, clips
        for index in range(len(tasks)):
            with suppress(BadRowError):
                # A video's own sound cannot be swapped without its pictures.
                if (task := tasks[index]).clips and not any(each.sound for each in task.media):
                    clips = tuple(each.digest for each in task.clips)
                    row = _Row(task.id, index, task.answer.casefold() if task.has_gold else None)
                    pools[len(clips)].setdefault(clips, []).append(row)
        self._places: dict[int, tuple[_Ring, int]] = {}  # by row: a ring, and its place there
        for pool in pools.values():
            answers = {row.answer for rows in pool.values() for row in rows}
            # If every row has one answer, any clip is as good as the row's own.
            if len(pool) > 1 and (len(answers) > 1 or None in answers):
                order = sorted(pool.values(), key=lambda rows: derive_seed(seed, min(rows).id))
                donors = [min(rows) for rows in order]
                ring = _Ring(donors, frozenset(row.answer for row in donors))
                self._places |= {r.at: (ring, n) for n, rows in enumerate(order) for r in rows}

    def __len__(self) -> int:
        """The rows that have a fair swap."""
        return len(self._places)

    def of(self, index: int, task: Task) -> Task | None:
        """The row's task with another's clips; None if it has no fair swap."""
        if index not in self._places:
            return None
        ring, place = self._places[index]
        for donor in islice(ring.after(place, task.options), _MOST_TRIES):
            with suppress(BadRowError):
                self._check(swapped := task.swapped(self._tasks[donor.at]))
                return swapped
        return None
