"""The limits and rules that several commands' options have in common."""

from __future__ import annotations

from typing import Annotated

from pydantic import AfterValidator, Field, SerializeAsAny

from omni_rl.backend import SamplerOptions
from omni_rl.clients.options import require_own_keys
from omni_rl.core.options import MetricOptions, RewardOptions
from omni_rl.metrics.accuracy import AccuracyOptions

MAX_EPISODES = 1 << 17  # under way at once
MAX_SAMPLES = 1024  # replies to one question


def _usable_metrics(metrics: dict[str, object]) -> dict[str, object]:
    if not metrics:
        raise ValueError("metric=[] leaves nothing to report. Choose one, such as accuracy")
    require_own_keys(metric=metrics)
    return metrics


# By name. The first one ranks checkpoints and replies.
ChosenMetrics = Annotated[
    dict[str, SerializeAsAny[MetricOptions | RewardOptions]],
    AfterValidator(_usable_metrics),
    Field(default_factory=lambda: {"accuracy": AccuracyOptions(plugin="accuracy")}),
]


def require_varied(section: str, samples: int, sampler: SamplerOptions) -> None:
    if samples > 1 and sampler.temperature == 0:
        raise ValueError(
            f"{section}.samples={samples} would repeat one greedy reply. "
            "Add sampler.temperature=1, or another value above 0."
        )
