"""Counting the edits between a transcript and its reference."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from omni_rl.core.options import Options
from omni_rl.core.protocols import Counts
from omni_rl.core.types import Task, Trajectory
from omni_rl.scoring.answers import parse_reply
from omni_rl.scoring.normalizers import close_up, fold, space_out

Unit = Literal["word", "character"]
NORMALIZERS: dict[str, Callable[[str], str]] = {"basic": fold, "none": str}


class SegmentedOption(Options):
    segmented: bool = False
    """Chinese, Japanese, Thai and the like have spaces between their words here. Otherwise each of
    their characters is a word, and spaces beside them do not count."""


class SpacesOption(Options):
    spaces: bool = True
    """Count the spaces between words, as jiwer does."""


@dataclass(frozen=True)
class EditCounter:
    unit: Unit
    normalize: Callable[[str], str]
    spaces: bool = True
    segmented: bool = False

    def count(self, task: Task, trajectory: Trajectory) -> Counts | None:
        return self.edits(task, trajectory) if task.has_gold else None

    def edits(self, task: Task, trajectory: Trajectory) -> Counts:
        """The edits that turn the nearest gold answer into the reply's, and that gold's length."""
        answer = parse_reply(trajectory.response).answer
        return min((self._edits(gold, answer) for gold in task.golds), key=self.reduce)

    def _edits(self, *texts: str) -> Counts:
        import jiwer

        reference, hypothesis = map(self._spaced, texts)
        align = jiwer.process_words if self.unit == "word" else jiwer.process_characters
        found = align(reference, hypothesis)
        return {
            "edits": found.substitutions + found.deletions + found.insertions,
            "length": found.substitutions + found.deletions + found.hits,
        }

    def _spaced(self, text: str) -> str:
        text = self.normalize(text)
        if not self.segmented:
            text = space_out(text) if self.unit == "word" else close_up(text)
        return (" " if self.spaces else "").join(text.split())

    def reduce(self, totals: Counts) -> float:
        """The error rate. As in jiwer, it is the number of edits if the reference is empty."""
        return totals["edits"] / (totals["length"] or 1)
