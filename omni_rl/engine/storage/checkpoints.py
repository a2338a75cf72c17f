"""A run's checkpoints: written whole or not at all, checked before use, and pruned."""

from __future__ import annotations

import json
import logging
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from omni_rl.core.errors import UserError
from omni_rl.core.files import (
    atomic_folder,
    read_json,
    remove_folder,
    replace_link,
    write_atomically,
)
from omni_rl.core.fingerprint import fingerprint
from omni_rl.engine.upgrade import FORMAT_VERSION, refuse_newer_format, upgraded_checkpoint

log = logging.getLogger(__name__)

STATE_FILE = "checkpoint.json"
LEARNER_FOLDER = "learner"
_CHECKED_BYTES = 64 << 20  # from each end of a file; reading all of a large model takes minutes


@dataclass(frozen=True)
class CheckpointState:
    """All of a checkpoint but the learner's tensors. A stored format: see engine/upgrade.py."""

    step: int = 0
    position: int = 0  # training rows consumed
    skipped_rows: int = 0
    bad_steps: int = 0  # steps in a row, up to this one, that skipped an update
    train_rows: int = 0  # to notice a data set that has changed
    inputs: Mapping[str, str] = field(default_factory=dict)  # fingerprints, by what they are of
    score: float | None = None  # this step's validation; higher is better
    algo: Mapping[str, Any] = field(default_factory=dict)
    log_sizes: Mapping[str, int] = field(default_factory=dict)  # bytes, by file of the run
    # The metrics of a step that was saved before its validation, which a resume then runs first.
    unlogged: Mapping[str, float] = field(default_factory=dict)
    ranked_by: str = ""  # the metric of `score`
    data_digest: str = ""  # of the rows
    dtype: str = ""  # what the learner computed in
    probe: Sequence[float] = ()  # the learner's log-probabilities, which an export must repeat
    languages: Sequence[str] = ()  # that the prompts of all steps so far have named

    @property
    def source(self) -> dict[str, Any]:
        """The fields that are the `BatchSource`'s state."""
        names = ("position", "skipped_rows", "train_rows", "data_digest")
        return {name: getattr(self, name) for name in names}


class DamagedCheckpointError(UserError):
    pass


def is_checkpoint(path: str | Path) -> bool:
    return (Path(path).expanduser() / STATE_FILE).is_file()


def saved_options(folder: str | Path) -> dict[str, Any]:
    """The options of the run that wrote a checkpoint, as JSON values."""
    folder = Path(folder).expanduser()
    if not is_checkpoint(folder):
        raise UserError(
            f"{folder} is not a checkpoint. Give a folder like RUN/checkpoints/step_50."
        )
    return dict(_read_state(folder)["options"])


def tensors_fingerprint(folder: Path) -> str:
    return fingerprint(_read_state(folder)["files"])


def verified(folder: Path) -> CheckpointState:
    """The checkpoint's progress, if every one of its files is as it was written."""
    state = _read_state(folder)
    for name, expected in state["files"].items():
        if not (folder / name).is_file() or _checksum_of(folder / name) != expected:
            raise DamagedCheckpointError(f"{folder / name} is missing or damaged.")
    return CheckpointState(**state["progress"])


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._root = run / "checkpoints"
        self.best = self._root / "best"  # a link to the best validated step

    def folder(self, step: int) -> Path:
        return self._root / f"step_{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d+)", path.name) for path in self._root.glob("step_*"))
        return sorted(int(name[1]) for name in names if name)

    def save(
        self,
        progress: CheckpointState,
        options: Mapping[str, Any],
        save_learner: Callable[[Path], None],
        save_source: Callable[[Path], None] = lambda folder: None,
    ) -> None:
        with atomic_folder(self.folder(progress.step)) as folder:
            (folder / LEARNER_FOLDER).mkdir()
            save_learner(folder / LEARNER_FOLDER)
            save_source(folder)
            files = sorted(path for path in folder.rglob("*") if path.is_file())
            checksums = {path.relative_to(folder).as_posix(): _checksum_of(path) for path in files}
            state = {"progress": asdict(progress), "options": options, "files": checksums}
            _write_state(folder, {"format_version": FORMAT_VERSION, **state})

    def amend(self, progress: CheckpointState) -> None:
        """Replace the progress of a step whose weights are saved already."""
        folder = self.folder(progress.step)
        _write_state(folder, {**_read_state(folder), "progress": asdict(progress)})

    def newest_intact(self) -> CheckpointState | None:
        """Of a run that may be live, so that nothing is tidied."""
        for step in reversed(self.steps()):
            with suppress(DamagedCheckpointError):
                return verified(self.folder(step))
        return None

    def latest(self) -> CheckpointState | None:
        """The newest intact checkpoint. Damaged newer ones are set aside, never deleted."""
        for leftover in self._root.glob(".step_*"):  # of a save or a removal that was killed
            remove_folder(leftover)
        damaged: dict[int, DamagedCheckpointError] = {}
        for step in reversed(self.steps()):
            try:
                progress = verified(self.folder(step))
            except DamagedCheckpointError as error:
                damaged[step] = error
                continue
            for newer, cause in damaged.items():
                log.warning("%s Falling back to step %d.", cause, step)
                copies = len(list(self._root.glob(f"damaged_step_{newer}_*")))
                self.folder(newer).rename(self._root / f"damaged_step_{newer}_{copies}")
            return progress
        if damaged:
            raise UserError(
                f"{damaged[max(damaged)]} No intact checkpoint is left. Use another run.dir, or "
                f"move {self._root} away to start again."
            )
        return None

    def best_score(self, ranked_by: str) -> float | None:
        return max(self._rankings()[ranked_by], default=(None,))[0]

    def prune(self, keep_last: int, keep_best: int) -> None:
        """Scores of different metrics do not compare, so each metric keeps its own best."""
        rankings = self._rankings()
        best = (sorted(ranking, reverse=True)[:keep_best] for ranking in rankings.values())
        kept = {*self.steps()[-keep_last:], *(step for each in best for _, step in each)}
        # The metric of the newest validation is the run's own.
        ranking = max(rankings.values(), key=lambda each: each[-1][1], default=[])
        if keep_best and ranking:
            replace_link(self.best, self.folder(max(ranking)[1]))
        elif self.best.is_symlink():
            self.best.unlink()
        for step in set(self.steps()) - kept:
            remove_folder(self.folder(step))

    def _rankings(self) -> dict[str, list[tuple[float, int]]]:
        """By metric, the score and the step of each validated checkpoint, in the steps' order."""
        rankings = defaultdict(list)
        for step in self.steps():
            with suppress(DamagedCheckpointError):
                progress = CheckpointState(**_read_state(self.folder(step))["progress"])
                if progress.score is not None and math.isfinite(progress.score):
                    rankings[progress.ranked_by].append((progress.score, step))
        return rankings


def _read_state(folder: Path) -> dict[str, Any]:
    path = folder / STATE_FILE
    try:
        state = read_json(path)
    except UserError as error:
        raise DamagedCheckpointError(f"{error}.") from None
    if isinstance(state, dict):
        refuse_newer_format(state, folder)
        is_whole = {"progress", "options", "files"} <= state.keys()
        # Format 1 allows a file without a checksum.
        if is_whole and state.get("checksum") in (None, _checksum(state)):
            return upgraded_checkpoint(state, folder)
    raise DamagedCheckpointError(f"{path} is damaged.")


def _write_state(folder: Path, state: Mapping[str, Any]) -> None:
    text = json.dumps({**state, "checksum": _checksum(state)}, indent=1)
    write_atomically(folder / STATE_FILE, text)


def _checksum(state: Mapping[str, Any]) -> int:
    """Catches a changed digit, which leaves valid JSON but would resume at the wrong place."""
    return zlib.crc32(json.dumps([state["progress"], state["files"]]).encode())


def _checksum_of(path: Path) -> list[int]:
    """[size, CRC-32 of both ends]."""
    size = path.stat().st_size
    with path.open("rb") as file:
        checksum = zlib.crc32(file.read(_CHECKED_BYTES))
        file.seek(max(file.tell(), size - _CHECKED_BYTES))
        return [size, zlib.crc32(file.read(), checksum)]
