"""The replies that the first metric ranks lowest, kept with their audio for the report."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from omni_rl.core.errors import BadRowError
from omni_rl.core.types import SAMPLE_RATE, Task
from omni_rl.engine.evaluate.scorer import CONTROLS, EvalRow, MetricScorer
from omni_rl.engine.report.samples import MAX_CLIP_SECONDS, MAX_CLIPS, MAX_QUESTIONS


def worst_replies(
    rows: Sequence[EvalRow],
    scorer: MetricScorer,
    read: Callable[[int], Task],
    count: int = MAX_QUESTIONS,
) -> list[dict[str, Any]]:
    """Entries of worst.json. `read` gives the task of a row's index, with its media."""
    name, options = next(iter(scorer.chosen.items()))
    sign = 1 if options.higher_is_better else -1
    values = [(value, row) for row in rows if (value := scorer.value(name, [row])) is not None]
    # For accuracy, a reward and an error rate alike, a reply at 1, or at 0, is flawless.
    flawed = [(value, row) for value, row in values if value != (1 if sign > 0 else 0)]
    return [
        {**shown_reply(row, scorer), "clips": list(_encoded_clips(read(row.index)))}
        for _, row in sorted(flawed, key=lambda pair: sign * pair[0])[:count]
    ]


def shown_reply(row: EvalRow, scorer: MetricScorer) -> dict[str, Any]:
    """A row's first reply, with all that the report shows beside it."""
    counts, firsts = row.heard.counts, {way: each.replies[0] for way, each in row.controls.items()}
    return {
        "task_id": row.task.id,
        "prompt": "\n".join(message.text for message in row.task.messages),
        "answer": row.task.answer,
        "response": first.text if (first := row.heard.replies[0]) else "",
        **{f"{way}_response": (reply := firsts.get(way)) and reply.text for way in CONTROLS},
        "correct": counts["accuracy"]["sum"] == 1 if "accuracy" in counts else None,
        "scores": {name: scorer.value(name, [row]) for name in scorer.chosen},
    }


def _encoded_clips(task: Task) -> Iterator[str | None]:
    """WAV files in base64. None is a clip that is not at hand, since `score` needs no audio."""
    from omni_rl.media.audio import load_audio, wav_bytes  # keeps the decoders out of start-up

    for media in [media for media in task.media if media.kind == "audio"][:MAX_CLIPS]:
        try:
            samples = load_audio(media)[: MAX_CLIP_SECONDS * SAMPLE_RATE]
        except BadRowError:
            yield None
        else:
            yield base64.b64encode(wav_bytes(samples)).decode()
