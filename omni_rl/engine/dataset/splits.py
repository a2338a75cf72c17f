"""Opening a data set, and splitting its rows into training and validation."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from omni_rl.core.errors import UserError
from omni_rl.core.options import DataOptions
from omni_rl.core.sequences import LazySequence, concatenated, mapped
from omni_rl.core.types import Splits, Task
from omni_rl.data.mix import MixedSplits, sources_of
from omni_rl.engine.dataset.hold_out import Indices, hold_out
from omni_rl.engine.dataset.order import Share
from omni_rl.engine.dataset.prompts import with_prompt_settings
from omni_rl.engine.dataset.scan import Scan, scan_rows, spot_rows, text_hash

log = logging.getLogger(__name__)

_TIES = "Rows stay together if they share a clip, or a value in data.group_by"


@dataclass(frozen=True)
class ScannedSplits(Splits):
    digest: str = ""  # of every row that was scanned, so that a resume can refuse changed data
    # The `row_key` of each training row that was scanned.
    train_keys: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    shares: Sequence[Share] = ()  # of a mixture's sources in `train`


def open_splits(data: DataOptions) -> ScannedSplits:
    """The rows to train and validate on. A bad row raises here, unless `on_bad_row=skip`."""
    splits = split_dataset(data, data.build(), strict=data.on_bad_row == "error")
    require_training_rows(data, splits)
    return splits


def require_training_rows(data: DataOptions, splits: Splits) -> None:
    if len(splits.train):
        return
    if data.headline_rule == "official":
        raise UserError(f"data={data.plugin} is a benchmark with no rows to train on. Use `eval`.")
    raise UserError(
        f"data={data.plugin} has no rows to train on. If its split is not named `train`, set "
        "data.train_split."
    )


def split_dataset(data: DataOptions, built: Splits, strict: bool) -> ScannedSplits:
    """Apply `data.validation_size`. With `strict`, a bad row or a missing file raises at once."""
    if isinstance(built, MixedSplits):
        return _split_mixture(data, built, strict)
    size = data.validation_size
    if built.validation or not size or not len(built.train):
        train = _screen(data, built.train, strict)
        sets = {n: _screen(data, rows, strict) for n, rows in built.validation.items() if size}
        own = {name: subsample(each.tasks, size, data.seed) for name, each in sets.items()}
        digest = "".join(each.digest for each in (train, *sets.values()))
        return ScannedSplits(train.tasks, own, digest, train.keys)
    scan = scan_rows(data, built.train, strict)
    if not len(scan.good):
        scan.tasks[0]  # every row is bad, so this raises the first one's error
    wanted = size if isinstance(size, int) else max(1, round(size * len(scan.good)))
    held = scan.good
    if wanted < len(held):
        held = held[hold_out(scan.families, scan.split_hashes, wanted)]
    if len(held) == len(scan.good):
        fix = "Lower it, or set it to 0."
        if wanted < len(held):
            fix = f"{_TIES}, and these all do. Give data.validation_path, or set the size to 0."
        raise UserError(
            f"data.validation_size={size} leaves none of the {len(held)} rows to train on. {fix}"
        )
    if len(held) != wanted:
        log.warning("%d rows are held out, not %d. %s.", len(held), wanted, _TIES)
    rest = np.delete(np.arange(len(scan.tasks)), held)
    keys, own = scan.keys[~np.isin(scan.good, held)], {"validation": _subset(scan.tasks, held)}
    return ScannedSplits(_subset(scan.tasks, rest), own, scan.digest, keys)


def _split_mixture(data: DataOptions, built: MixedSplits, strict: bool) -> ScannedSplits:
    """Each source is split as it would be alone. Its name then goes in front of its rows' ids."""
    train: list[Sequence[Task]] = []
    sets, shares, digests, keys = {}, [], [], []
    for name, source in sorted(sources_of(data).items()):
        own = source.data.model_copy(update={"scan_rows": data.scan_rows})
        part = split_dataset(own, built.parts[name], strict)
        for label, rows in part.validation.items():
            key = name if len(part.validation) == 1 else f"{name}/{label}"
            sets[key] = mapped(partial(_of_source, name), rows)
        digests.append(part.digest)
        if source.weight:
            if not len(part.train):
                raise UserError(
                    f"The source {name} has no rows to train on. To validate on it alone, set "
                    f"data.sources.{name}.weight=0."
                )
            shares.append(Share(sum(map(len, train)), len(part.train), source.weight))
            train.append(mapped(partial(_of_source, name), part.train))
            keys.append(part.train_keys)
    return ScannedSplits(concatenated(train), sets, "".join(digests), np.concatenate(keys), shares)


def _of_source(name: str, task: Task) -> Task:
    return replace(task, id=f"{name}/{task.id}", source=name)


def validate_rows(data: DataOptions, tasks: Sequence[Task], strict: bool) -> Sequence[Task]:
    """The same rows, but a duplicate id is a bad row. With `strict`, bad rows raise now."""
    if data.scan_rows:
        return scan_rows(data, tasks, strict).tasks
    return with_prompt_settings(data, tasks)


def _screen(data: DataOptions, tasks: Sequence[Task], strict: bool) -> Scan:
    """A scan of every row, or with `data.scan_rows=false` of a few, for the digest alone."""
    if data.scan_rows:
        return scan_rows(data, tasks, strict)
    few = scan_rows(data, spot_rows(tasks), strict=False)
    return replace(few, tasks=with_prompt_settings(data, tasks))


def subsample(tasks: Sequence[Task], size: float | None, seed: int) -> Sequence[Task]:
    """At most `size` random rows, if `size` is a count. A file is often sorted by label."""
    if not isinstance(size, int) or size >= len(tasks):
        return tasks
    split_hashes = np.fromiter((text_hash(f"{seed}/{i}") for i in range(len(tasks))), np.uint64)
    return _subset(tasks, np.sort(np.argsort(split_hashes)[:size]))


def _subset(tasks: Sequence[Task], rows: Indices) -> Sequence[Task]:
    return LazySequence(len(rows), lambda index: tasks[int(rows[index])])
