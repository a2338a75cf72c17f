"""An evaluation's mistakes: the options that it confused, and the rows that it gained or lost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from omni_rl.engine.report.folders import Evaluation
from omni_rl.engine.report.pairing import pairings
from omni_rl.engine.report.samples import Question, SampleReader
from omni_rl.engine.report.tables import Table

_MATRIX_LABELS = 12  # with more answers than this, the commonest confusions are listed instead
_LISTED = 20  # confusions, gained rows or lost rows
_NO_OPTION = "(no option)"


@dataclass(frozen=True)
class Changes:
    title: str
    questions: Sequence[Question]


def confusion_tables(runs: Sequence[Evaluation]) -> Iterator[Table]:
    for run in runs:
        rows = [row for row in run.predictions.values() if "named_option" in row]
        pairs = Counter(
            (row["answer"], row["answer"] if row["correct"] else row["named_option"] or _NO_OPTION)
            for row in rows
        )
        wrong = [(gold, said, n) for (gold, said), n in pairs.most_common() if gold != said]
        if not wrong:
            continue
        title = f"Confusions: {run.name}" if len(runs) > 1 else "Confusions"
        golds = sorted({gold for gold, _ in pairs})
        labels = [*golds, *sorted({said for _, said in pairs} - {*golds})]
        if len({*labels} - {_NO_OPTION}) <= _MATRIX_LABELS:
            cells = [[gold, *(str(pairs[gold, said] or "") for said in labels)] for gold in golds]
            note = "A row for each right answer, and a column for each reply."
            yield Table(title, ["answer", *labels], cells, note)
        else:
            listed = [[gold, said, str(count)] for gold, said, count in wrong[:_LISTED]]
            note = f"The commonest {len(listed)} of {len(wrong)}."
            yield Table(title, ["answer", "reply", "rows"], listed, note)


def changes(runs: Sequence[Evaluation], reader: SampleReader) -> Iterator[Changes]:
    """By each pair's first metric, the largest changes first."""
    shown = set()
    for pair in pairings(runs):
        first, second, metric = pair.first, pair.second, pair.metric
        if pair.obstacle or (first.name, second.name) in shown:
            continue
        shown.add((first.name, second.name))
        gains = pair.gains()
        for word, sign in (("gained", 1), ("lost", -1)):
            if ids := sorted(
                (k for k in gains if sign * gains[k] > 0), key=lambda k: -abs(gains[k])
            ):
                title = f"{second.name} {word} {len(ids)} rows on {first.name}, by {metric}"
                title += f". Here are {_LISTED}" * (len(ids) > _LISTED)
                yield Changes(title, reader.side_by_side([first, second], ids[:_LISTED]))
