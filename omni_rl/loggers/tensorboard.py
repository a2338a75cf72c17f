"""TensorBoard."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence

import yaml

from omni_rl.core.errors import require_extra
from omni_rl.core.options import LoggerOptions
from omni_rl.core.protocols import Logger, RunInfo
from omni_rl.core.types import SAMPLE_RATE, Group


class TensorBoardOptions(LoggerOptions):
    """TensorBoard event files in RUN/tensorboard/: metrics, options, answers and their audio."""

    samples: bool = True
    """Record sampled answers and their audio, and not only numbers."""

    def require_installed(self) -> None:
        require_extra("tensorboard", "tensorboard")

    def build(self, run: RunInfo) -> Logger:
        self.require_installed()
        return TensorBoardLogger(run, self.samples)


class TensorBoardLogger:
    def __init__(self, run: RunInfo, samples: bool) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._with_samples = samples
        # Purging hides what a killed run logged after its last checkpoint.
        purge_step = run.first_step if run.first_step > 1 else 0  # step 0 is the first validation
        self._writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=purge_step)
        config = yaml.safe_dump(dict(run.config), sort_keys=False, allow_unicode=True)
        self._writer.add_text("config", _verbatim(config), run.first_step)

    def log(self, step: int, metrics: Mapping[str, float], samples: Sequence[Group]) -> None:
        from omni_rl.loggers.answers import answers_of

        for name, value in metrics.items():
            if name != "step":
                self._writer.add_scalar(name, value, step)
        for index, (cells, clips) in enumerate(answers_of(samples) if self._with_samples else ()):
            text = "\n".join(f"{name}: {cell}" for name, cell in cells.items())
            self._writer.add_text(f"samples/{index}", _verbatim(text), step)
            for number, clip in enumerate(clips):
                self._writer.add_audio(f"samples/{index}/clip_{number}", clip, step, SAMPLE_RATE)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _verbatim(text: str) -> str:
    """Indent as a code block: TensorBoard's Markdown would hide tags and fetch linked images."""
    return textwrap.indent(text, "    ", lambda line: True)
