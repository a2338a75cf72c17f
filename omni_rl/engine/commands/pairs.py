"""The `pairs` command: a model's right and wrong replies, as rows for `data=preference`."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import Any

from omni_rl.core.types import Group, Task
from omni_rl.engine.commands.row_writer import RowWriter
from omni_rl.engine.commands.task_rows import TaskRows
from omni_rl.engine.dataset.splits import open_splits, subsample
from omni_rl.engine.options.tools import PairsOptions

log = logging.getLogger(__name__)


def write_pairs(options: PairsOptions) -> str:
    """Returns a line that says what was written."""
    writer, splits, settings = RowWriter(options), open_splits(options.data), options.pairs
    tasks = subsample(splits.train, settings.limit, options.data.seed)
    held_out = sum(map(len, splits.validation.values()))
    log.info("Asking %d training rows. The %d validation rows are left out.", len(tasks), held_out)
    form = TaskRows(writer.to, options.data)

    def lines(_: int, task: Task, group: Group) -> Iterator[dict[str, Any]]:
        for number, pair in enumerate(_pairs(group, settings.per_question, writer.counts)):
            yield form.pair(task, number, *pair)

    writer.ask_all(tasks, settings.samples, lines)
    return writer.finish(
        "No question got both a right and a wrong reply ({summary}). Warm the model up with "
        "algo=sft, or raise pairs.samples or sampler.temperature."
    )


def _pairs(group: Group, most: int, counts: Counter[str]) -> list[tuple[str, str]]:
    if errors := [each.error for each in group.trajectories if each.status == "failed"]:
        log.warning("%s: %s", group.task.label, errors[0])
        counts["failed replies"] += len(errors)
    replies = [each for each in group.trajectories if each.response.strip()]
    right = dict.fromkeys(t.response for t in replies if t.correct and t.status == "done")
    wrong = dict.fromkeys(t.response for t in replies if not t.correct)
    if not right or not wrong:
        counts[f"questions with no {'wrong' if right else 'right'} reply"] += 1
        return []
    # Pairs of replies that have not been used yet come first.
    ranked = sorted(
        product(enumerate(right), enumerate(wrong)),
        key=lambda pair: (abs(pair[0][0] - pair[1][0]), pair[0][0]),
    )
    pairs = [(chosen, rejected) for (_, chosen), (_, rejected) in ranked[:most]]
    counts["pairs"] += len(pairs)
    return pairs
