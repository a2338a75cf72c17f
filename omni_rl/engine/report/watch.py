"""Following a run's logged metrics, live or afterwards: its findings, best step and verdict."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from omni_rl.core.files import read_optional
from omni_rl.core.logs import counted
from omni_rl.engine.report.findings import (
    RECENT,
    Drought,
    Finding,
    Point,
    Row,
    preference_findings,
    step_findings,
    validation_findings,
    watched_findings,
)
from omni_rl.engine.report.folders import read_lines
from omni_rl.engine.report.ranking import (
    UNLIKELY,
    Rank,
    Scores,
    choosing_sets,
    rank,
    rankable,
    split_name,
    watched_sets,
)
from omni_rl.engine.report.tables import show_score

Key = tuple[str, str]  # a finding's kind and set


class Watch:
    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        """Reads what is logged so far. `config` has the run's options, as JSON values."""
        self._folder, self._config = folder, config
        self._metrics = config.get("metric") or {"accuracy": {"percent": True}}
        self._watched = watched_sets(config.get("data", {}))
        self._first: list[Row] = []
        self._recent: deque[Row] = deque(maxlen=RECENT)
        self._drought = Drought()
        self._points: dict[str, list[Point]] = {}  # by set
        self._unlikely: dict[str, list[Point]] = {}  # by set
        self._ranks: dict[int, Rank] = {}  # by step
        self._choosing: list[str] = []  # the sets that rank the steps
        self._of_validation: list[Finding] = []  # they hold until the next one
        self.holding: dict[Key, Finding] = {}
        self.arisen: dict[Key, tuple[int, Finding]] = {}  # with the step at which each first did
        self.add(0, read_optional(folder / "start.json"))
        for line in read_lines(folder / "metrics.jsonl"):
            self.add(line["step"], line)

    def add(self, step: int, metrics: Mapping[str, Any]) -> list[Finding]:
        """Take in a step's metrics, and return the findings that are new to the run."""
        row = {n: v for n, v in metrics.items() if isinstance(v, int | float) and math.isfinite(v)}
        if scores := _scores(row):
            has_replies = any(n.startswith("val/") and n.endswith("/episodes/failed") for n in row)
            self._validated(step, scores, has_replies)
        found = list(self._of_validation)
        if step:
            self._recent.append(row)
            self._first += [row] * (len(self._first) < RECENT)
            found += step_findings(self._first, self._recent, self._config)
            self._drought = self._drought.after(row)
            latest = self._latest
            if not (latest and all(point.is_solved and point.is_judged for point in latest)):
                found += self._drought.findings(row, self._config)
        self.holding = {(each.kind, each.of_set): each for each in found}
        new = {key: (step, each) for key, each in self.holding.items() if key not in self.arisen}
        self.arisen |= new
        return [each for _, each in new.values()]

    def ruin(self, is_last: bool = False) -> Finding | None:
        """What has ruined the run, if anything. At a rate of 0 it only samples, and nothing can."""
        if self._config.get("optim", {}).get("lr") == 0:
            return None
        levels = ("yes", "if last") if is_last else ("yes",)
        ruins = {key: each for key, each in self.holding.items() if each.ruin in levels}
        # One source of a mixture may give way while the others gain.
        if not all(("collapse", name) in ruins for name in self._choosing):
            ruins = {key: each for key, each in ruins.items() if each.kind != "collapse"}
        return next(iter(ruins.values()), None)

    @property
    def validations_without_gain(self) -> int:
        scores = [each.score for each in self._comparable().values()]
        return len(scores) - 1 - scores.index(max(scores)) if scores else 0

    @property
    def is_best_useful(self) -> bool:
        """Whether the best step beat step 0, if that was validated."""
        ranks = self._comparable()
        return max(ranks, key=lambda step: ranks[step].score, default=0) > 0  # a tie is step 0's

    def findings(self) -> list[str]:
        """Each as it first arose."""
        return [
            f"Step {step}: {each.text}" + " This has since passed." * (key not in self.holding)
            for key, (step, each) in self.arisen.items()
        ]

    def verdict(self) -> str:
        """A few sentences: whether anything is wrong, the best step, and what listening gains."""
        state = f"{counted(len(self.arisen), 'finding')}." if self.arisen else "No findings."
        if self.ruin(is_last=True):
            state = "As it stands, the run is ruined."
        return " ".join(filter(None, [state, *self._best(), *(p.headline for p in self._latest)]))

    @property
    def _latest(self) -> list[Point]:
        """Of each set that ranks the steps."""
        return [self._points[name][-1] for name in self._choosing if name in self._points]

    def _comparable(self) -> dict[int, Rank]:
        """A resume may have chosen other metrics, and the latest are the run's own."""
        latest = next(reversed(self._ranks.values()), None)
        return {at: each for at, each in self._ranks.items() if latest and each.name == latest.name}

    def _best(self) -> Iterator[str]:
        ranks = self._comparable()
        if not (trained := {at: each for at, each in ranks.items() if at and not each.is_wrecked}):
            return
        link = self._folder / "checkpoints" / "best"
        kept = link.readlink().name if link.is_symlink() else ""
        step = max(trained, key=lambda at: (trained[at].score, kept == f"step_{at}"))
        best, last = trained[step], max(trained)

        def shown(at: int) -> str:
            return show_score(ranks[at].value, self._is_percent(best.metric))

        where = "in checkpoints/best" if kept == f"step_{step}" else "not in checkpoints/best"
        yield f"The best validated step is {step}, with {best.name} {shown(step)}. It is {where}."
        if trained[last].score < best.score:
            yield f"Step {last} has {shown(last)}."
        if 0 in ranks and ranks[0].score > best.score:
            yield f"Step 0 was better, with {shown(0)}: no validation beat the starting model."
        elif 0 in ranks:
            yield f"Step 0 had {shown(0)}."

    def _validated(self, step: int, scores: Scores, has_replies: bool) -> None:
        higher = {name: each.get("higher_is_better", True) for name, each in self._metrics.items()}
        has_loss = any("loss" in own for own in scores.values())
        has_replies = has_replies or not has_loss
        known = rankable(higher, self._config.get("reward", ()), has_replies, has_loss)
        chosen = (self._config.get("run", {}).get("best_metric") or "").removeprefix("val/")
        named, first = split_name(chosen)
        ranking = {chosen: known.get(first, True)} if chosen else known
        if ranked := rank(scores, ranking, self._watched):
            self._ranks[step] = ranked
        self._choosing, self._of_validation = choosing_sets(scores, named, self._watched), []
        # A loss has no interval and no level that is plainly bad, so the rules pass it over.
        names = [n for n in (first, *known) if has_replies and n in known and n != "loss"]
        for of_set, values in scores.items():
            if UNLIKELY in values and of_set in self._choosing:
                shares = self._unlikely.setdefault(of_set, [])
                shares.append(Point(step, of_set, UNLIKELY, values, sign=-1, percent=True))
                self._of_validation += preference_findings(shares)
            if (metric := next((n for n in names if n in values), None)) is None:
                continue
            sign, points = 1 if known[metric] else -1, self._points.setdefault(of_set, [])
            points.append(Point(step, of_set, metric, values, sign, self._is_percent(metric)))
            points = [each for each in points if each.metric == metric]
            if of_set in self._choosing:
                self._of_validation += validation_findings(points, has_rewards=not has_loss)
            else:
                self._of_validation += watched_findings(points)

    def _is_percent(self, metric: str) -> bool:
        return bool(self._metrics.get(metric, {}).get("percent", metric == "accuracy"))


def _scores(row: Row) -> Scores:
    """A step's validation by set, as it was before it was logged."""
    scores: dict[str, dict[str, float]] = {}
    for key, value in row.items():
        if key.startswith("val/"):
            of_set, metric = split_name(key)
            scores.setdefault(of_set, {})[metric] = value
    # Keys such as `val/episodes/failed` only look like a set's.
    return {name: own for name, own in scores.items() if "rows" in own}
