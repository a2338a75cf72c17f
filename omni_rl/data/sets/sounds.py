"""`data=sounds`: generated clips, so that a first run needs no download."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from pydantic import PositiveInt

from omni_rl.core.errors import UserError
from omni_rl.core.sequences import LazySequence
from omni_rl.core.types import SAMPLE_RATE, Floats, Media, Splits, Task, Waveform
from omni_rl.data.sets.questions import QuestionOptions

LABELS = ("beep", "rise", "fall", "siren", "buzz", "bell", "hiss", "click")
QUESTION = "Which sound is this?"


class SoundsOptions(QuestionOptions):
    """Half-second synthetic sounds of eight kinds, each with its own pitch, level and noise."""

    rows: PositiveInt = 4000
    """Rows to train on. The validation rows are made in addition."""
    scan_rows: bool = False
    """Make every row once at the start."""

    def build(self) -> Splits:
        if self.path:
            raise UserError(
                f"data=sounds is generated and cannot read data.path={self.path}. "
                "Choose its format too, such as data=mcq or data=audio_folder."
            )
        size = self.validation_size
        held_out = size if isinstance(size, int) else max(1, round(size * self.rows))
        return Splits(self._split(0, self.rows), {"validation": self._split(1, held_out)})

    def _split(self, stream: int, length: int) -> Sequence[Task]:
        def read(index: int) -> Task:
            rng = np.random.default_rng([self.seed, stream, index])
            options = [LABELS[i] for i in rng.permutation(len(LABELS))[:4]]
            answer = options[rng.integers(4)]
            return self.question_task(
                id=f"{('train', 'validation')[stream]}-{index}",
                clips=[Media(Waveform(_clip(answer, rng), SAMPLE_RATE))],
                question=QUESTION,
                options=options,
                answer=answer,
                origin=f"sounds, row {index + 1}",
            )

        return LazySequence(length, read)


def _clip(label: str, rng: np.random.Generator) -> Floats:
    """The length is drawn apart from the label, so that silence gives nothing away."""
    time = np.arange(int(rng.uniform(0.4, 0.6) * SAMPLE_RATE)) / SAMPLE_RATE
    sound = _sound(label, time, rng)
    noise = rng.uniform(0.002, 0.02) * rng.standard_normal(len(time))
    return (rng.uniform(0.3, 0.8) * (sound / np.abs(sound).max() + noise)).astype(np.float32)


def _sound(label: str, time: Floats, rng: np.random.Generator) -> Floats:
    pitch = 500 * 2 ** rng.uniform(0, 1.5)  # Hz
    progress = time / time[-1]

    def tone(ratio: Floats | float) -> Floats:
        frequency = np.broadcast_to(pitch * ratio, time.shape)
        return np.sin(2 * np.pi * np.cumsum(frequency) / SAMPLE_RATE)

    match label:
        case "beep":
            return tone(1.0)
        case "rise":
            return tone(4 ** (progress - 0.5))
        case "fall":
            return tone(4 ** (0.5 - progress))
        case "siren":
            return tone(1 + 0.3 * np.sin(2 * np.pi * rng.uniform(7, 12) * time))
        case "buzz":
            return 2 * (pitch / 5 * time % 1) - 1
        case "bell":
            return (tone(1.0) + 0.6 * tone(2.76) + 0.3 * tone(5.4)) * np.exp(-6 * progress)
        case "hiss":
            return rng.standard_normal(len(time))
        case _:
            since_click = time % rng.uniform(0.08, 0.16)
            return rng.standard_normal(len(time)) * np.exp(-400 * since_click)
