"""The rules that say what is wrong with a run. docs/training.md lists their thresholds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean
from typing import Any, Literal, TypeAlias

from omni_rl.engine.report.controls import UNSWAPPED, Gain, headline, logged_gains
from omni_rl.engine.report.ranking import FEWEST_ROWS, is_wrecked
from omni_rl.engine.report.tables import show_score
from omni_rl.scoring.statistics import FEW, wilson_interval

Row: TypeAlias = Mapping[str, float]  # a step's metrics
# Whether the run is ruined: at once, or only if it ends here and so cannot recover.
Ruin: TypeAlias = Literal["no", "if last", "yes"]

TRUNCATED = "response/truncated"  # the share of replies that were cut off
RECENT = 5  # steps that a mean is taken over
_SOON, _LATE = 20, 100  # steps without a signal that stop a run: if that is plain, and if not
_LATE_GROUPS = 400
_SOLVED = 0.9  # the accuracy of a step's episodes
_LARGEST_GAP = 0.3  # nats a token, which is twice the preflight's tolerance in bf16


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str  # the evidence, and the key to change
    of_set: str = ""
    ruin: Ruin = "no"


@dataclass(frozen=True)
class Point:
    """One set's validation at one step, seen through one metric."""

    step: int
    of_set: str
    metric: str
    own: Row  # all of the set's values
    sign: int  # -1 if lower is better
    percent: bool

    def __str__(self) -> str:
        return f"{self.show(self.own[self.metric])} at step {self.step}"

    def show(self, score: float) -> str:
        return show_score(score, self.percent)

    @property
    def label(self) -> str:
        return f"{self.of_set}/{self.metric}".lstrip("/")

    @property
    def score(self) -> float:
        """Higher is better, as for all that follow."""
        return self.sign * self.own[self.metric]

    @property
    def silent(self) -> float:
        return self.sign * self.own.get(f"silent_{self.metric}", math.nan)

    @property
    def gains(self) -> dict[str, Gain]:
        return logged_gains(self.own, self.metric, self.sign)

    @property
    def headline(self) -> str:
        return headline(self.label, self.gains, self.percent, self.own.get(UNSWAPPED, 0))

    @property
    def has_interval(self) -> bool:
        return f"{self.metric}_low" in self.own and f"{self.metric}_high" in self.own

    @property
    def interval(self) -> list[float]:
        """Without a logged one, the widest that a mean of values from 0 to 1 can have."""
        if self.has_interval:
            return sorted(self.sign * self.own[f"{self.metric}_{end}"] for end in ("low", "high"))
        half = max(1, abs(self.score)) / math.sqrt(self.own["rows"])
        return [self.score - half, self.score + half]

    @property
    def floor(self) -> float:
        """What a useless model scores: chance, an error rate of 100%, or as in silence."""
        if not self.percent:
            return self.silent
        return self.own.get("chance", 0) * (self.metric == "accuracy") if self.sign > 0 else -1

    @property
    def is_solved(self) -> bool:
        return self.percent and self.score >= (self.sign > 0) - 0.02

    @property
    def is_judged(self) -> bool:
        return self.own.get("rows", 0) >= FEWEST_ROWS

    def on_these_rows(self) -> Point:
        """As a share with an interval over rows, where the logged score would mislead.

        One reply that loops can take an error rate past 100%, so insertions are left out, unless
        most replies loop. An interval over a few speakers says little of other voices, but here the
        voices stay the same.
        """
        own, name, rows = self.own, self.metric, self.own["rows"]
        inserted = own.get(f"{name}_insertions")
        is_few = any(own.get(unit, FEW) < FEW for unit in ("speakers", "groups", "recordings"))
        share = own[name] - (inserted or 0) * (own.get(TRUNCATED, 0) <= 0.5)
        if not self.percent or (inserted is None and not (is_few and 0 <= share <= 1)):
            return self
        low, high = wilson_interval(min(max(share, 0), 1) * rows, rows)
        return replace(self, own={**own, name: share, f"{name}_low": low, f"{name}_high": high})

    def is_clearly_below(self, other: Point) -> bool:
        pairs = (self, other), (self.on_these_rows(), other.on_these_rows())
        return any(a.score < b.interval[0] and a.interval[1] < b.score for a, b in pairs)


def validation_findings(points: Sequence[Point], has_rewards: bool) -> Iterator[Finding]:
    """`points` are all of one set's so far."""
    if len(points) < 2 or not (now := points[-1]).is_judged:
        return
    # The best level that two validations in a row held, so that one lucky draw sets no standard.
    held = (min(pair, key=lambda point: point.score) for pair in pairwise(points))
    good = max([points[0], *held], key=lambda point: point.score)
    fall = f"{now.label} went from {good} to {now}"
    if _has_collapsed(now, good):
        text = f"Validation has collapsed: {fall}. Lower optim.lr, or check the reward."
        # A reward has no level that is plainly bad, unless hearing no longer adds to it.
        is_certain = now.has_interval and (now.percent or now.interval[0] <= now.silent)
        ruin: Ruin = "yes" if _has_collapsed(points[-2], good) else "if last"
        yield Finding("collapse", text, now.of_set, ruin if is_certain else "no")
    if points[-2].step and all(map(_is_deaf, points[-2:])):
        text = (
            f"The score is no better than in silence: {now.label} is {now}, and "
            f"{now.show(now.sign * now.silent)} without the sound. Check that the rows need "
            "their audio, or start from a model.path that has had SFT."
        )
        yield Finding("silence", text, now.of_set)
    elif (swapped := now.gains.get("swapped")) and swapped.value <= 0:
        text = (
            f"The score is no better than with other rows' clips: {now.label} is {now}, and "
            f"{now.show(now.own[f'swapped_{now.metric}'])} with those. The model may answer from "
            "the text: `omni-rl filter` keeps the rows that need their audio."
        )
        yield Finding("swapped", text, now.of_set)
    before, after = (each.own.get("reward/mean", math.nan) for each in (good, now))
    if has_rewards and now.is_clearly_below(good) and after > before + 0.05 * abs(before):
        text = (
            f"The reward rises while validation falls: it went from {before:.3g} to {after:.3g}, "
            f"and {fall}. Read rollouts.jsonl for what it pays for, and change `reward` or raise "
            "algo.kl_coef."
        )
        yield Finding("gamed", text, now.of_set)


def watched_findings(points: Sequence[Point]) -> Iterator[Finding]:
    if points and (now := points[-1]).is_judged and now.is_clearly_below(points[0]):
        text = (
            f"A watched set got worse: {now.label} went from {points[0]} to {now}. Train on such "
            "rows too with data=mix, or lower optim.lr."
        )
        yield Finding("watched", text, now.of_set)


def preference_findings(points: Sequence[Point]) -> Iterator[Finding]:
    is_lost = [is_wrecked(point.own) for point in points[-2:]]
    if is_lost[-1]:
        now = points[-1]
        text = (
            f"Most chosen replies have become unlikely: {now.label} is {now}. Lower optim.lr, or "
            "raise loss.sft_weight."
        )
        yield Finding("collapse", text, now.of_set, "yes" if sum(is_lost) == 2 else "if last")


def _has_collapsed(now: Point, good: Point) -> bool:
    if not (good.is_judged and now.is_judged):
        return False
    # SFT may pass through replies of no use on its way to a new format.
    if now.own.get("loss", math.nan) < good.own.get("loss", math.nan):
        return False
    most_left = 0.5 if now.score <= now.silent else 0.2  # of the lead over the floor
    now, good = now.on_these_rows(), good.on_these_rows()
    if not good.interval[0] > max(good.floor, now.interval[1]):
        return False
    return now.score - good.floor <= most_left * (good.score - good.floor)


def _is_deaf(point: Point) -> bool:
    loss_hears = point.own.get("loss", math.nan) < 0.99 * point.own.get("silent_loss", math.nan)
    return point.score <= point.silent and not (point.is_solved or loss_hears)


def step_findings(
    first: Sequence[Row], recent: Sequence[Row], config: Mapping[str, Any]
) -> Iterator[Finding]:
    """From the run's first steps and its latest, which are `RECENT` each."""
    if len(recent) < RECENT:
        return

    def mean(name: str, rows: Sequence[Row] = recent) -> float:
        return fmean([row.get(name, math.nan) for row in rows]) if name in rows[-1] else math.nan

    latest, accuracy = f"in the last {RECENT} steps", mean("accuracy")
    # A reply that is right lacks nothing, as one letter for a question or no word for a noise.
    if (share := mean(TRUNCATED)) > 0.5 and not accuracy > 0.5:
        text = (
            f"Most replies are cut off: {share:.0%} {latest}. Raise sampler.max_new_tokens, or if "
            "they repeat themselves, lower optim.lr."
        )
        yield Finding("cut off", text)
    if (share := mean("response/empty")) > 0.5 and not accuracy > 0.5:
        text = (
            f"Most replies are empty: {share:.0%} {latest}. Check that `reward` does not pay for "
            "that, or lower optim.lr."
        )
        yield Finding("empty", text)
    is_stuck = mean("groups/equal_rewards") >= 0.8 and not accuracy >= _SOLVED
    if is_stuck and (entropy := mean("entropy")) < 0.1 * (start := mean("entropy", first)):
        text = (
            f"Entropy has collapsed: from {start:.3g} nats a token to {entropy:.3g} {latest}. "
            "Raise loss.entropy_coef, or lower optim.lr."
        )
        yield Finding("entropy", text)
    tolerance = config.get("run", {}).get("preflight_tolerance") or 0
    if (gap := mean("logprob_gap")) > max(_LARGEST_GAP, 2 * tolerance):
        text = (
            f"The sampler and the learner have drifted apart: by {gap:.3g} nats a token {latest}. "
            "Lower optim.lr, or set loss.importance_cap=2."
        )
        yield Finding("drift", text)


@dataclass
class Drought:
    """The latest steps in a row in which no group's rewards differed."""

    steps: int = 0
    lowest: float = math.inf  # of those steps' mean rewards
    highest: float = -math.inf
    right: float = 0.0  # the sum of their accuracies
    best_before: float | None = None  # the highest mean reward of an earlier step

    def after(self, row: Row) -> Drought:
        if (reward := row.get("reward/mean")) is None:
            return self
        if row.get("groups/equal_rewards") != 1:
            return Drought(best_before=max(reward, self.highest, self.best_before or 0))
        lowest, highest = min(self.lowest, reward), max(self.highest, reward)
        right = self.right + row.get("accuracy", 0)
        return Drought(self.steps + 1, lowest, highest, right, self.best_before)

    def findings(self, row: Row, config: Mapping[str, Any]) -> Iterator[Finding]:
        algo, is_from_start = config.get("algo", {}), self.best_before is None
        # Other algorithms, and a length penalty, learn from more than the logged rewards.
        if "baseline" not in algo or algo.get("overlong_limit"):
            return
        if self.steps < (RECENT if is_from_start else _SOON) or self.right >= _SOLVED * self.steps:
            return
        is_long = self.steps >= max(_LATE, _LATE_GROUPS / algo.get("prompts_per_step", 1))
        if is_from_start:
            # A full reward that no reply has earned yet may only be rare.
            is_rare = not self.right and any(n.startswith("reward/") and row[n] < 1 for n in row)
            is_plain = (
                "reward/mean" in row and math.isclose(self.lowest, self.highest) and not is_rare
            )
            is_ruin = is_long or (is_plain and self.steps >= _SOON)
        else:
            # Equal rewards that stay up are those of a run that has converged.
            is_lost = self.highest <= 0 and (self.best_before or 0) >= 0.25
            is_ruin = is_lost and (is_long or config.get("data", {}).get("shuffle", True))
        text = (
            f"No group's rewards have differed for {self.steps} steps, so nothing is learnt. The "
            f"mean reward is {row.get('reward/mean', self.highest):.3g}. Check `reward` against "
            "rollouts.jsonl, raise sampler.temperature or algo.group_size, or begin with algo=sft."
        )
        is_idle = is_from_start and self.steps >= _SOON  # if it ends here, it has learnt nothing
        ruin: Ruin = "yes" if is_ruin else "if last" if is_idle else "no"
        yield Finding("equal rewards", text, ruin=ruin)
