"""A point is one run of a sweep: its options, and the job records in its .launch folder."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from omni_rl.backend import ServedSamplerOptions
from omni_rl.config.commands import COMMANDS
from omni_rl.config.validation import validate
from omni_rl.core.errors import StoppedError, UserError, as_user_error
from omni_rl.core.files import read_json, read_optional, write_atomically
from omni_rl.core.hub import fixed_commits, read_commits
from omni_rl.engine.storage.checkpoints import Checkpoints
from omni_rl.engine.storage.run_folder import has_begun
from omni_rl.engine.upgrade import upgraded_options, without_removed_keys

log = logging.getLogger(__name__)

LAUNCH_FOLDER = ".launch"


@dataclass(frozen=True)
class Outcome:
    state: Literal["finished", "stopped", "failed"]
    cause: str = ""
    exit_status: int = 0

    @classmethod
    def of(cls, error: BaseException) -> Outcome:
        """The outcome for `error`, which is also logged, with a traceback if it is unexpected."""
        if (known := as_user_error(error)) is None:
            log.error("An unexpected error.", exc_info=error)
            return cls("failed", f"{type(error).__name__}: {error}", 1)
        stopped = isinstance(known, StoppedError)
        log.log(logging.INFO if stopped else logging.ERROR, "%s", known)
        return cls("stopped" if stopped else "failed", str(known), known.exit_status)


@dataclass(frozen=True)
class Job:
    id: str
    on_slurm: bool
    log: str  # the path of rank 0's log
    options: Mapping[str, Any]  # as submitted


@dataclass(frozen=True)
class Point:
    """Jobs get this by pickle, so it holds plain values and later edits to presets miss it."""

    number: int
    swept: Sequence[str]
    command: str
    values: Mapping[str, Any]  # the options, as JSON

    @property
    def folder(self) -> Path:
        return Path(self.values["run"]["dir"])

    @property
    def launch_folder(self) -> Path:
        return self.folder / LAUNCH_FOLDER

    @property
    def title(self) -> str:
        return f"Point {self.number}" + (f" ({' '.join(self.swept)})" if self.swept else "")

    @property
    def nodes(self) -> int:
        """Nodes to request: 1, for the driver alone, when joining a running Ray cluster."""
        cluster = self.options().cluster
        return 1 if cluster.is_remote else cluster.nodes

    @property
    def gpus_per_node(self) -> int:
        options = self.options()
        elsewhere = options.cluster.is_remote or isinstance(options.sampler, ServedSamplerOptions)
        return 0 if elsewhere or options.model.device == "cpu" else options.cluster.workers_per_node

    def options(self) -> Any:
        upgraded = upgraded_options if has_begun(self.folder) else without_removed_keys
        return validate(COMMANDS[self.command].options_class, upgraded(self.values))

    def has_options(self, saved: Mapping[str, Any]) -> bool:
        """Whether `saved` equals this point's options. Options added since count as defaults."""
        try:
            return saved == self.values or replace(self, values=saved).options() == self.options()
        except UserError:  # such as a plugin that is no longer installed
            return False

    def run(self, options: Any) -> None:
        with fixed_commits(read_commits(self.folder)):
            COMMANDS[self.command].run(options)

    def progress(self) -> tuple[int, int]:
        """What a new start would keep: the last saved step, and the bytes of `eval`'s replies."""
        replies = self.folder / "replies.jsonl"
        step = max(Checkpoints(self.folder).steps(), default=0)
        return step, replies.stat().st_size if replies.is_file() else 0

    def job(self) -> Job | None:
        path = self.launch_folder / "job.json"
        return Job(**read_json(path)) if path.is_file() else None

    def record_job(self, job_id: str, on_slurm: bool, log_file: Path) -> None:
        self._write("job.json", asdict(Job(job_id, on_slurm, str(log_file), self.values)))

    def record_outcome(self, outcome: Outcome | None, rank: int = 0) -> None:
        """Each rank writes its own file, so that failures do not overwrite each other."""
        if outcome is None:
            (self.launch_folder / f"outcome.{rank}.json").unlink(missing_ok=True)
        else:
            self._write(f"outcome.{rank}.json", {"options": self.values, **asdict(outcome)})

    def outcome(self) -> Outcome | None:
        """How the point ended. None if it has not, or had other options, such as fewer steps."""
        saved = [read_json(path) for path in sorted(self.launch_folder.glob("outcome.*.json"))]
        found = [Outcome(**each) for each in saved if self.has_options(each.pop("options"))]
        if failed := [each for each in found if each.state == "failed"]:
            causes = "\n".join(each.cause for each in failed)
            return Outcome("failed", causes, min(each.exit_status for each in failed))
        return found[0] if found else None

    @property
    def is_finished(self) -> bool:
        return self.outcome() == Outcome("finished")

    def forget_last_launch(self) -> None:
        for pattern in ("job.json", "outcome.*.json", "timeouts.json"):
            for path in self.launch_folder.glob(pattern):
                path.unlink()

    def count_timeout(self, job_id: str, progressed: bool) -> tuple[int, int]:
        """Record a time limit. Returns how many the job has had, and how many in a row in vain."""
        path = self.launch_folder / "timeouts.json"
        counts = read_optional(path)
        total = 1 + counts.get(job_id, 0)
        in_vain = 0 if progressed else 1 + counts.get(f"{job_id} in vain", 0)
        self._write(path.name, {job_id: total, f"{job_id} in vain": in_vain})
        return total, in_vain

    def _write(self, name: str, content: Mapping[str, Any]) -> None:
        self.launch_folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.launch_folder / name, json.dumps(content, indent=1))
