"""One row for the runs that differ only in their seed, with differences that are paired by seed."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, TypeAlias

from omni_rl.core.errors import UserError
from omni_rl.engine.report.folders import Evaluation, Training, read_options
from omni_rl.engine.report.pairing import Pair
from omni_rl.engine.report.tables import MISSING, Table, flatten, show_score
from omni_rl.engine.report.watch import Watch
from omni_rl.models.options import read_marker
from omni_rl.scoring.statistics import Interval, t_quantile

Run: TypeAlias = Training | Evaluation
# By stage and key. Stage 0 is a model's last training, 1 the one before, and -1 its evaluation.
Settings: TypeAlias = Mapping[tuple[int, str], str]

_SEED = "run.seed"
_BOOKKEEPING = ("id", "versions", "format_version", "kept_defaults", "logger")
_PLACE_KEYS = ("run.dir", "run.sweep")
_BOOKKEEPING_KEYS = (_SEED, *_PLACE_KEYS)
# These keys of `data` do not choose validation's rows.
_SAME_ROWS = ("prompt", "system", "shuffle", "augment")


@dataclass(frozen=True)
class SeedRow:
    name: str
    metric: str
    percent: bool
    scores: Mapping[str, float]  # by seed
    steps: Sequence[int]  # at which the runs were last validated; none for evaluations
    run: Run  # the first of them
    against: SeedRow | None = None

    @property
    def mean(self) -> float:
        return fmean(self.scores.values())

    @property
    def deviation(self) -> float | None:
        return stdev(self.scores.values()) if len(self.scores) > 1 else None

    @property
    def gaps(self) -> list[float]:
        """Each seed's score less that of `against`. A lone run is compared with every seed."""
        if self.against is None:
            return []
        ours, theirs = self.scores, self.against.scores
        if 1 in (len(ours), len(theirs)):
            return [own - other for own in ours.values() for other in theirs.values()]
        return [ours[seed] - theirs[seed] for seed in ours if seed in theirs]

    @property
    def difference(self) -> float | None:
        return fmean(self.gaps) if self.gaps else None

    @property
    def interval(self) -> Interval | None:
        if (count := len(gaps := self.gaps)) < 2:
            return None
        margin = t_quantile(count - 1) * stdev(gaps) / math.sqrt(count)
        return fmean(gaps) - margin, fmean(gaps) + margin


@dataclass(frozen=True)
class Seeds:
    rows: Sequence[SeedRow]
    unnamed: Sequence[str]  # the keys that differ too, but are not needed to tell the rows apart
    ruined: Sequence[str]  # the names of such runs

    @classmethod
    def of(cls, runs: Sequence[Run]) -> Seeds:
        rows: list[SeedRow] = []
        unnamed: list[str] = []
        for kind in (Training, Evaluation):
            alike: dict[frozenset[Any], list[tuple[Run, Settings]]] = {}
            for run in (run for run in runs if isinstance(run, kind)):
                settings = _settings(run)
                alike.setdefault(_without(settings, _BOOKKEEPING_KEYS), []).append((run, settings))
            groups = [part for group in alike.values() for part in _twins_apart(group)]
            firsts = [group[0][1] for group in groups]
            naming, others = _telling_keys(firsts)
            unnamed += others
            for group, settings in zip(groups, firsts, strict=True):
                name = _name(settings, naming) or _folders([run for run, _ in group])
                rows += _rows(name, group, rows)
        trainings = (run for run in runs if isinstance(run, Training))
        ruined = [run.name for run in trainings if Watch(run.folder, run.config).ruin(is_last=True)]
        return cls(rows, list(dict.fromkeys(unnamed)), ruined)

    @property
    def has_repeats(self) -> bool:
        return any(len(row.scores) > 1 for row in self.rows)

    def table(self) -> Table:
        header = ["runs", "metric", "seeds", "step", "mean", "SD", "paired difference", "against"]
        cells = [
            [
                *(row.name, row.metric, str(len(row.scores)), _show_steps(row.steps)),
                *(show_score(value, row.percent) for value in (row.mean, row.deviation)),
                _show_difference(row),
                row.against.name if row.against else MISSING,
            ]
            for row in self.rows
        ]
        note = (
            "A training run counts with its last validation. SD is the standard deviation over "
            "seeds. A difference is from the first row that is scored on the same data, seed by "
            "seed, and its interval covers the choice of seeds, not of rows."
        )
        if any(len(set(row.steps)) > 1 for row in self.rows):
            note += " Some runs of one row were last validated at different steps."
        if self.ruined:
            note += f" The means include runs that are ruined: {', '.join(self.ruined)}."
        if self.unnamed:
            note += f" The rows also differ in {', '.join(self.unnamed)}."
        return Table("Seeds", header, cells, note)

    def records(self) -> Iterator[dict[str, object]]:
        """The table with its numbers unrounded, and shares in 0..1."""
        for row in self.rows:
            low, high = row.interval or (None, None)
            yield {
                "runs": row.name,
                "metric": row.metric,
                "seeds": len(row.scores),
                "step": _show_steps(row.steps) if row.steps else None,
                "mean": row.mean,
                "sd": row.deviation,
                "difference": row.difference,
                "difference_low": low,
                "difference_high": high,
                "pairs": len(row.gaps),
                "against": row.against and row.against.name,
            }


def _without(settings: Settings, keys: Sequence[str]) -> frozenset[Any]:
    return frozenset((key, value) for key, value in settings.items() if key[1] not in keys)


def _twins_apart(group: list[tuple[Run, Settings]]) -> Iterator[list[tuple[Run, Settings]]]:
    """By parent folder, if a seed is there twice: what differs may be a file, or the code."""
    if len({_without(settings, _PLACE_KEYS) for _, settings in group}) == len(group):
        yield group
        return
    seen = Counter[object]()
    parts: dict[object, list[tuple[Run, Settings]]] = {}
    for run, settings in group:
        seen[twin := (run.folder.parent, _without(settings, _PLACE_KEYS))] += 1
        parts.setdefault((run.folder.parent, seen[twin]), []).append((run, settings))
    for part in parts.values():
        key, names = (min(part[0][1])[0], "folder"), _folders([run for run, _ in part])
        yield [(run, {**settings, key: names}) for run, settings in part]


def _settings(run: Run) -> Settings:
    """With those of the runs that its model came from, in place of their folders."""
    settings: dict[tuple[int, str], str] = {}
    stage, config, seen = -isinstance(run, Evaluation), run.config, {run.folder}
    while True:
        own = dict(flatten({k: v for k, v in config.items() if k not in _BOOKKEEPING}))
        if _SEED not in own:  # as from `score`; nothing says that another run is its repeat
            own["folder"] = run.name
        model = Path(own.get("model.path", "null"))
        source, earlier = _trained_by(model)
        if source:
            place = model.relative_to(source) if model.is_relative_to(source) else Path("export")
            # A reward may name the model too, as it was typed.
            for key in (key for key in own if key.endswith(".path")):
                typed = tuple(part for part in Path(own[key]).parts if part != "..")
                if typed and model.parts[-len(typed) :] == typed:
                    own[key] = str("RUN" / place)
        settings |= {(stage, key): value for key, value in own.items()}
        if not source or source in seen:
            return settings
        seen.add(source)
        stage, config = stage + 1, earlier


def _trained_by(model: Path) -> tuple[Path | None, Mapping[str, Any]]:
    """The folder and the options of the run that this export or checkpoint is of, if any."""
    if not model.is_absolute():
        return None, {}
    folders = [model, *model.parents[:2]]
    with suppress(UserError, OSError):  # an export may be outside its run
        if run := read_marker(model).get("run"):
            folders.append((model.resolve() / run).resolve())
    for folder in folders:
        with suppress(UserError, OSError):  # a config.yaml above a model may be anything
            if "algo" in (config := read_options(folder)):
                return folder, config
    return None, {}


def _telling_keys(rows: Sequence[Settings]) -> tuple[list[tuple[int, str]], list[str]]:
    """The keys that tell the rows apart, choices first, and the others that differ."""
    keys = dict.fromkeys(key for row in rows for key in row if key[1] not in _BOOKKEEPING_KEYS)
    naming: list[tuple[int, str]] = []
    others = []

    def kinds(chosen: Sequence[tuple[int, str]]) -> int:
        return len({tuple(map(row.get, chosen)) for row in rows})

    for key in sorted(keys, key=lambda key: (key[1] != "algo.plugin", ".plugin" not in key[1])):
        if kinds([*naming, key]) > kinds(naming):
            naming.append(key)
        elif len({row[key] for row in rows if key in row}) > 1:
            others.append(key[1].removesuffix(".plugin"))
    return naming, others


def _name(settings: Settings, keys: Sequence[tuple[int, str]]) -> str:
    return " ".join(
        f"{'after ' * stage}{key.removesuffix('.plugin')}={settings[stage, key]}"
        for stage, key in sorted(keys, key=lambda key: key[0])
        if (stage, key) in settings
    )


def _folders(runs: Sequence[Run]) -> str:
    return ", ".join(run.name for run in runs)


def _rows(
    name: str, group: Sequence[tuple[Run, Settings]], earlier: Sequence[SeedRow]
) -> list[SeedRow]:
    # Runs that share an earlier stage are not independent, so the earliest seed that varies counts.
    stages = sorted({stage for stage, _ in group[0][1]}, reverse=True)
    varied = (n for n in stages if len({each.get((n, _SEED)) for _, each in group}) > 1)
    seed = next(varied, stages[0]), _SEED
    found: dict[tuple[str, str, bool], list[tuple[Run, str, float, int | None]]] = {}
    for run, settings in group:
        for label, metric, percent, score, step in _scores(run):
            entry = run, settings.get(seed, ""), score, step
            found.setdefault((label, metric, percent), []).append(entry)
    rows = []
    for (label, metric, percent), entries in found.items():
        by_seed: dict[str, list[float]] = {}
        for _, own, score, _ in entries:
            by_seed.setdefault(own, []).append(score)
        scores = {own: fmean(repeats) for own, repeats in by_seed.items()}
        first, steps = entries[0][0], [step for *_, step in entries if step is not None]
        fitting = (r for r in earlier if r.metric == label and _same_test(r.run, first, metric))
        rows.append(SeedRow(name, label, percent, scores, steps, first, next(fitting, None)))
    return rows


def _scores(run: Run) -> Iterator[tuple[str, str, bool, float, int | None]]:
    """A label, the metric, whether it is a percentage, the score and its step."""
    if isinstance(run, Evaluation):
        for name, score in run.metrics.items():
            if score["value"] is not None:
                yield name, name, score["percent"], score["value"], None
        return
    for curve in run.leading_curves:
        step, value = max(run.curves[curve.key].items())
        yield curve.key, curve.metric, curve.percent, value, step


def _same_test(first: Run, second: Run, metric: str) -> bool:
    if isinstance(first, Evaluation) and isinstance(second, Evaluation):
        pair = Pair(first, second, metric)
        return not (pair.obstacle or pair.is_partial)

    def test(run: Run) -> object:
        data = {k: v for k, v in run.config.get("data", {}).items() if k not in _SAME_ROWS}
        if data.get("validation_path"):
            data.pop("path", None)
        # Without replies, as in DPO, accuracy is that of the preferences.
        samples = isinstance(run, Training) and any("response/truncated" in k for k in run.curves)
        return data, run.metrics.get(metric, run.config.get("reward")), samples

    return test(first) == test(second)


def _show_steps(steps: Sequence[int]) -> str:
    return " to ".join(map(str, sorted({min(steps), max(steps)}))) if steps else MISSING


def _show_difference(row: SeedRow) -> str:
    def signed(value: float) -> str:
        return f"{100 * value:+.1f}" if row.percent else f"{value:+.3g}"

    if row.difference is None:
        return "no seed in common" if row.against else MISSING
    shown = signed(row.difference) + " points" * row.percent
    if row.interval:
        shown += f" (95% interval {' to '.join(map(signed, row.interval))})"
    is_partial = len(row.gaps) < len(row.scores)
    return shown + f", on {len(row.gaps)} of the seeds" * is_partial
