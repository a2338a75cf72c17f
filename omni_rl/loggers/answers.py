"""The sampled answers that trackers show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from omni_rl.core.types import MAX_CLIP_SECONDS, SAMPLE_RATE, Floats, Group
from omni_rl.media.audio import load_audio


def answers_of(samples: Sequence[Group]) -> Iterator[tuple[dict[str, object], list[Floats]]]:
    """Each answer's cells by name, and the start of each of its clips at `SAMPLE_RATE`."""
    for group in samples:
        task = group.task
        prompt = "\n".join(message.text for message in task.messages)
        asked = {"task": task.id, "prompt": prompt, "answer": task.answer}
        audio = (media for media in task.media if media.kind == "audio")
        clips = [load_audio(each)[: MAX_CLIP_SECONDS * SAMPLE_RATE].clip(-1, 1) for each in audio]
        for episode in group.trajectories:
            yield {**asked, "response": episode.response, "correct": episode.correct}, clips
