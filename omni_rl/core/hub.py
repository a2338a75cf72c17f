"""Finding a model or data set: a local folder, or a snapshot from the Hugging Face Hub."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal

from omni_rl.core.errors import UserError
from omni_rl.core.files import read_json, write_json

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
COMMITS_FILE = "hub_commits.json"  # in a run's folder
_commits: ContextVar[dict[str, str] | None] = ContextVar("commits", default=None)


@contextmanager
def fixed_commits(commits: dict[str, str]) -> Iterator[dict[str, str]]:
    """In the block, `locate` keeps to `commits`, {KIND/OWNER/NAME: commit}, and adds new ones."""
    token = _commits.set(commits)
    try:
        yield commits
    finally:
        _commits.reset(token)


def read_commits(run: Path) -> dict[str, str]:
    return dict(read_json(run / COMMITS_FILE)) if (run / COMMITS_FILE).is_file() else {}


def record_commits(run: Path, commits: Mapping[str, str]) -> None:
    if commits != read_commits(run):
        run.mkdir(parents=True, exist_ok=True)
        write_json(run / COMMITS_FILE, commits)


def locate(
    name: str,
    kind: Literal["model", "dataset"],
    patterns: Sequence[str] | None = None,
    revision: str | None = None,
    option: str | None = None,
) -> Path:
    """The path of `name`. For a Hub id, files matching `patterns` are fetched unless cached."""
    option = option or ("model.path" if kind == "model" else "data.path")
    local = Path(name).expanduser()
    if local.exists():
        return local.resolve()
    if not _HUB_ID.fullmatch(name):
        raise UserError(f"{option}={name} does not exist, and is not a Hub id (owner/name).")

    from huggingface_hub import get_session, snapshot_download

    if _limit_waiting not in (hooks := get_session().event_hooks["request"]):
        hooks.append(_limit_waiting)
    commits = {} if revision or (fixed := _commits.get()) is None else fixed
    revision = revision or commits.get(f"{kind}/{name}")
    allowed = list(patterns) if patterns else None
    try:  # it uses the cached copy if the Hub does not answer
        found = snapshot_download(name, repo_type=kind, revision=revision, allow_patterns=allowed)
    except Exception as error:  # the Hub's own errors, its HTTP library's and OSError
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        at = f" --revision {revision}" if revision else ""
        raise UserError(
            f"{option}={name} is not a local path, and the Hub did not give it: {cause}\n"
            f"Check the name, or fetch it first: hf download {name} --repo-type {kind}{at}"
        ) from None
    commits[f"{kind}/{name}"] = Path(found).name  # a snapshot is named after its commit
    return Path(found)


def _limit_waiting(request: Any) -> None:
    """The Hub's client sets no timeout on the requests that resolve and list a repository."""
    from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT

    given = request.extensions.get("timeout", {})
    seconds = 3 * HF_HUB_ETAG_TIMEOUT  # a long listing takes more than one file's header
    phases = ("connect", "read", "write", "pool")
    request.extensions["timeout"] = {phase: given.get(phase) or seconds for phase in phases}
