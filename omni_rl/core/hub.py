"""Finding a model or data set: a local folder, or a snapshot from the Hugging Face Hub."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partialmethod
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ValidationInfo

from omni_rl.core.errors import UserError
from omni_rl.core.files import read_json, write_json

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_COMMIT = re.compile("[0-9a-f]{40}")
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


def is_on_hub(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).expanduser().exists()


def _of_hub_path(revision: str | None, info: ValidationInfo) -> str | None:
    if revision and (path := info.data.get("path")) and not is_on_hub(path):
        raise ValueError(f"it is for a Hub id, and {path} is none. Set it to null")
    return revision


Revision = Annotated[str | None, AfterValidator(_of_hub_path)]  # of the `path` in the same options


def locate(
    name: str,
    kind: Literal["model", "dataset"],
    patterns: Sequence[str] | None = None,
    revision: str | None = None,
    option: str | None = None,
    but: Sequence[str] = (),
) -> Path:
    """The path of `name`. For a Hub id, files that match `patterns` and not `but` are fetched."""
    option = option or ("model.path" if kind == "model" else "data.path")
    local = Path(name).expanduser()
    if local.exists():
        return local.resolve()
    if not _HUB_ID.fullmatch(name):
        raise UserError(f"{option}={name} does not exist, and is not a Hub id (owner/name).")

    from huggingface_hub import get_session, snapshot_download
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        __init__ = partialmethod(tqdm.__init__, delay=1)  # seconds, so cached files show no bar

    if _limit_waiting not in (hooks := get_session().event_hooks["request"]):
        hooks.append(_limit_waiting)
    # A branch or a tag may move during a run, so its commit is recorded too.
    is_commit = _COMMIT.fullmatch(revision or "")
    commits = {} if is_commit or (fixed := _commits.get()) is None else fixed
    key = f"{kind}/{name}" + f"@{revision}" * bool(revision)
    revision = commits.get(key, revision)
    only = {"allow_patterns": list(patterns or ()) or None, "ignore_patterns": list(but) or None}
    try:  # it uses the cached copy if the Hub does not answer
        found = snapshot_download(  # type: ignore[call-overload]
            name, repo_type=kind, revision=revision, tqdm_class=LateBar, **only
        )
    except Exception as error:  # the Hub's own errors, its HTTP library's and OSError
        causes = (error, error.__cause__)
        if any(isinstance(each, GatedRepoError) for each in causes):
            raise UserError(
                f"{option}={name} is gated. Accept its terms on its page of the Hub, then log in "
                "with `hf auth login`, or set $HF_TOKEN."
            ) from None
        if any(isinstance(each, RevisionNotFoundError) for each in causes):
            raise UserError(
                f"{option}={name} has no revision {revision}. Give a commit, a tag or a branch."
            ) from None
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        at = f" --revision {revision}" if revision else ""
        raise UserError(
            f"{option}={name} is not a local path, and the Hub did not give it: {cause}\n"
            f"Check the name, or fetch it first: hf download {name} --repo-type {kind}{at}"
        ) from None
    commits[key] = Path(found).name  # a snapshot is named after its commit
    return Path(found)


def _limit_waiting(request: Any) -> None:
    """The Hub's client sets no timeout on the requests that resolve and list a repository."""
    from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT

    given = request.extensions.get("timeout", {})
    # A large repository's description comes whole. Its tree comes in pages, each tried six times.
    seconds = HF_HUB_ETAG_TIMEOUT * (1 if "/tree/" in request.url.path else 3)
    phases = ("connect", "read", "write", "pool")
    request.extensions["timeout"] = {phase: given.get(phase) or seconds for phase in phases}
