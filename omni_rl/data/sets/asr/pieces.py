"""`data.cut_seconds`: a row for each piece of a long recording that has no transcript."""

from __future__ import annotations

import io
import json
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

from omni_rl.core.errors import BadRowError
from omni_rl.core.sequences import LazySequence
from omni_rl.core.types import Media, Task
from omni_rl.data.messages import map_media
from omni_rl.data.tables.cache import write_cached


def cut_long_rows(tasks: Sequence[Task], max_seconds: float) -> Sequence[Task]:
    """A piece's id is its row's and its start, as in `talk@27.5`."""
    cuts: dict[int, list[float]] = {}
    for index in range(len(tasks)):
        with suppress(BadRowError):  # it stays one row, and is reported when it is used
            if not (task := tasks[index]).has_gold and (own := _cuts(task.media[-1], max_seconds)):
                cuts[index] = own
    if not cuts:
        return tasks
    firsts = list(accumulate((1 + len(cuts.get(at, ())) for at in range(len(tasks))), initial=0))

    def read(place: int) -> Task:
        task = tasks[index := bisect_right(firsts, place) - 1]
        if index not in cuts:
            return task
        whole, at = task.media[-1], place - firsts[index]
        start, end = [whole.start, *cuts[index]][at], [*cuts[index], whole.end][at]
        piece = replace(whole, start=start, end=end)
        messages = map_media(task.messages, lambda each: piece if each is whole else each)
        return replace(task, id=f"{task.id}@{start:.15g}", messages=messages)

    return LazySequence(firsts[-1], read)


def _cuts(clip: Media, max_seconds: float) -> list[float]:
    # Imported late, so that listing the options does not load the audio libraries.
    from omni_rl.media.audio import audio_seconds
    from omni_rl.media.pauses import find_cuts

    if audio_seconds(clip) <= max_seconds:
        return []
    write_cached(
        kept := io.BytesIO(),
        lambda file: file.write(json.dumps(find_cuts(clip, max_seconds)).encode()),
        "cuts",
        (clip, max_seconds),
    )
    return list(json.loads(kept.getvalue()))
