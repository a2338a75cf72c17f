"""`metric=[wer,cer]`: corpus error rates, which are total edits over total reference length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from omni_rl.core.options import DataOptions, MetricOptions
from omni_rl.core.protocols import Metric
from omni_rl.scoring.transcripts import (
    NORMALIZERS,
    EditCounter,
    SegmentedOption,
    SpacesOption,
    whisper_english,
)


class _ErrorRateOptions(SegmentedOption, MetricOptions):
    higher_is_better: bool = False
    percent: bool = True
    normalizer: Literal["basic", "whisper_english", "none"] = "basic"
    """`basic` folds case and punctuation. `whisper_english` matches published English scores."""
    spellings: str = "openai/whisper-tiny"
    """For `whisper_english`: a Hub id, folder or file with Whisper's normalizer.json."""

    def _normalize(self) -> Callable[[str], str]:
        if self.normalizer == "whisper_english":
            return whisper_english(self.spellings, f"metric.{self.plugin}.spellings")
        return NORMALIZERS[self.normalizer]


class WerOptions(_ErrorRateOptions):
    """Word error rate over the whole set."""

    def build(self, data: DataOptions) -> Metric:
        return EditCounter("word", self._normalize(), segmented=self.segmented)


class CerOptions(SpacesOption, _ErrorRateOptions):
    """Character error rate over the whole set."""

    def build(self, data: DataOptions) -> Metric:
        return EditCounter("character", self._normalize(), self.spaces, self.segmented)
