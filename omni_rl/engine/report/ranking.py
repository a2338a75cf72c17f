"""Which metric, on which validation sets, ranks a run's steps."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeAlias

Scores: TypeAlias = Mapping[str, Mapping[str, float]]  # by set, then metric; an only set is ""
MEAN_REWARD = ("reward/mean", "reward/mean_low", "reward/mean_high")  # with its interval
UNLIKELY = "unlikely_chosen"  # the share of pairs whose chosen reply the model has lost
FEWEST_ROWS = 10  # of a validation set that is judged


def split_name(name: str) -> tuple[str, str]:
    """The set and the metric of a name such as `wer`, `noisy/wer` or `val/noisy/reward/mean`."""
    found = re.fullmatch(
        r"(?:val/)?(?:(.*?)/)??(response/truncated|(?:(?:silent_|swapped_)?reward/)?[^/]*)",
        name,
        re.DOTALL,
    )
    assert found
    return found[1] or "", found[2]


def is_within(of_set: str, name: str) -> bool:
    """Whether `name` is the set's, or that of its source in a mixture."""
    return f"{of_set}/".startswith(f"{name}/")


def rankable(
    metrics: Mapping[str, bool], rewards: Iterable[str], has_replies: bool, has_loss: bool
) -> dict[str, bool]:
    """What a validation measures, in order of choice, and for each whether higher is better."""
    known = {}
    if has_replies:
        known = {**metrics, **{f"reward/{name}": True for name in ("mean", *rewards)}}
    if has_loss:
        first = next(iter(known), "accuracy")
        known = {"loss": False} | known if first == "accuracy" else known | {"loss": False}
        known.setdefault("accuracy", True)
    return known


def watched_sets(data: Mapping[str, Any]) -> frozenset[str]:
    """From the `data` options: `validation_sets`, and the sources that are not trained on."""
    names = set(data.get("validation_sets", ()))
    for name, source in data.get("sources", {}).items():
        names |= {f"{name}/{label}" for label in watched_sets(source.get("data", {}))}
        if source.get("weight") == 0:
            names.add(name)
    return frozenset(names)


def is_wrecked(own: Mapping[str, float]) -> bool:
    """From one set's values. DPO's own loss stays low then, as both replies fall alike."""
    return own.get(UNLIKELY, 0) > 0.5 and own["rows"] >= FEWEST_ROWS


@dataclass(frozen=True)
class Rank:
    name: str  # ranks compare only if this is the same
    metric: str
    value: float  # the mean over the sets
    sign: int  # -1 if lower is better
    is_wrecked: bool  # on every one of the sets

    @property
    def score(self) -> float:
        return -math.inf if self.is_wrecked else self.sign * self.value


def choosing_sets(sets: Iterable[str], named: str, watched: Collection[str]) -> list[str]:
    """Those that rank the steps. A watched one does only if it is named, or there is no other."""
    sets = [each for each in sets if not (named and each) or is_within(each, named)]
    return [each for each in sets if not any(is_within(each, w) for w in watched)] or sets


def rank(scores: Scores, ranking: Mapping[str, bool], watched: Collection[str]) -> Rank | None:
    """By the first name of `ranking` that was measured."""
    for name, higher_is_better in ranking.items():
        named, metric = split_name(name)
        own = choosing_sets(scores, named, watched)
        if measured := [each for each in own if metric in scores[each]]:
            value = fmean(scores[each][metric] for each in measured)
            is_whole = own == choosing_sets(scores, named, ())
            label = name if is_whole else f"{'+'.join(measured)}/{metric}"
            wrecked = all(is_wrecked(scores[each]) for each in measured)
            return Rank(label, metric, value, 1 if higher_is_better else -1, wrecked)
    return None
