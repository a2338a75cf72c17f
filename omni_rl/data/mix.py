"""`data=mix`: several sets in one run, each with its own share, rewards and metrics."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import StringConstraints, model_validator

from omni_rl.core.options import DataOptions, Source
from omni_rl.core.sequences import concatenated
from omni_rl.core.types import Splits

# One hold-out, one loader and one sampler serve all sources, so these are the same for all.
SHARED_KEYS = (
    *("shuffle", "on_bad_row", "max_prompt_tokens", "max_clip_seconds", "scan_rows"),
    "keep_apart",
)


class MixOptions(DataOptions):
    """Several sets in one run, each with its own share, rewards and metrics."""

    sources: dict[Annotated[str, StringConstraints(pattern=r"^[\w-]+$")], Source] = {}
    """By name: `data` (its choice), that choice's keys, `weight`, `reward` and `metric`."""

    @model_validator(mode="after")
    def _has_sources(self) -> Self:
        if self.path or not any(source.weight for source in self.sources.values()):
            raise ValueError(
                "data=mix takes no path, but sources, of which one needs a weight above 0: "
                "data.sources.NAME.data=asr data.sources.NAME.path=train.jsonl"
            )
        return self

    def as_sources(
        self, reward: Iterable[str] = (), metric: Iterable[str] = ()
    ) -> dict[str, Source]:
        return self.sources

    def build(self) -> MixedSplits:
        return MixedSplits({name: source.data.build() for name, source in self.sources.items()})


class MixedSplits(Splits):
    """Each source's rows as it built them. The engine splits them together."""

    def __init__(self, parts: dict[str, Splits]) -> None:
        super().__init__(concatenated([part.train for part in parts.values()]))
        self.parts = parts
