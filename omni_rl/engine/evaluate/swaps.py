"""The `swapped` control: which other row's clips each row hears."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from omni_rl.core.errors import BadRowError
from omni_rl.core.seeds import derive_seed
from omni_rl.core.types import Task

_MOST_TRIES = 8  # donors for one row, since a donor's clip may be bad, or too long beside its text
# How often an option may be drawn for each row that has it as the answer. An interval takes rows as
# independent, which fails if the few clips of a rare answer are heard by many.
_MOST_DRAWS = 1.5


class _Row(NamedTuple):
    id: str
    at: int  # its index in the tasks
    answer: str | None  # in folded case; None is a row without gold
    options: tuple[str, ...]  # in folded case


class _Ring:
    """The rows with one number of clips, by their clips, in an order drawn by the seed."""

    def __init__(self, by_clips: Iterable[list[_Row]], seed: int) -> None:
        self.clips = sorted(by_clips, key=lambda rows: derive_seed(seed, min(rows).id))
        self._seed = seed
        self._places: dict[str | None, list[int]] = defaultdict(list)  # of the clips, by answer
        self._spare: dict[str | None, float] = defaultdict(float)  # draws, by answer
        for place, rows in enumerate(self.clips):
            for answer in {row.answer for row in rows}:
                self._places[answer].append(place)
            for row in sorted(rows):
                self._spare[row.answer] += _MOST_DRAWS
                for option in row.options:
                    self._spare[option] -= 1 / len(row.options)

    @property
    def is_fair(self) -> bool:
        """If every row has one answer, any clip is as good as the row's own."""
        return len(self.clips) > 1 and (len(self._places) > 1 or None in self._places)

    def donors(self, own: int, task: Task) -> Iterator[_Row]:
        """For the row at the place `own`, in order of choice.

        A clip that fits none of the options asks a question with no right answer, and a model that
        names what it hears would fall below chance. So one is drawn, if each has clips to spare.
        """
        options = [each.casefold() for each in sorted(task.options)]
        if len(options) > 1 and all(
            self._spare[each] >= 0 and self._places[each] != [own] for each in options
        ):
            drawn = options[derive_seed(self._seed, task.id, "option") % len(options)]
            yield from self._after(own, self._places[drawn])
        yield from self._after(own, range(len(self.clips)))

    def _after(self, own: int, places: Sequence[int]) -> Iterator[_Row]:
        start = bisect(places, own)
        for ahead in range(min(len(places), _MOST_TRIES)):
            if (place := places[(start + ahead) % len(places)]) != own:
                yield min(self.clips[place])


class Swaps:
    """The distinct clips stand in a ring, and a row hears the next.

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
                    answer = task.answer.casefold() if task.has_gold else None
                    row = _Row(task.id, index, answer, tuple(map(str.casefold, task.options)))
                    pools[len(clips)].setdefault(clips, []).append(row)
        self._places: dict[int, tuple[_Ring, int]] = {}  # by row: a ring, and its place there
        for pool in pools.values():
            if (ring := _Ring(pool.values(), seed)).is_fair:
                self._places |= {r.at: (ring, n) for n, rows in enumerate(ring.clips) for r in rows}

    def __len__(self) -> int:
        """The rows that have a fair swap."""
        return len(self._places)

    def of(self, index: int, task: Task) -> Task | None:
        """The row's task with another's clips; None if it has no fair swap."""
        if index not in self._places:
            return None
        ring, place = self._places[index]
        for donor in ring.donors(place, task):
            with suppress(BadRowError):
                self._check(swapped := task.swapped(self._tasks[donor.at]))
                return swapped
        return None
