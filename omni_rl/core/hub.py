"""Finding a model or data set: a local folder, or a snapshot from the Hugging Face Hub."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from omni_rl.core.errors import UserError

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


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

    from huggingface_hub import snapshot_download

    def snapshot(cached_only: bool) -> Path:
        allowed = list(patterns) if patterns else None
        return Path(
            snapshot_download(
                name,
                repo_type=kind,
                revision=revision,
                allow_patterns=allowed,
                local_files_only=cached_only,
            )
        )

    # The Hub's client raises its own errors, its HTTP library's and OSError.
    try:
        return snapshot(cached_only=False)
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    try:
        cached = snapshot(cached_only=True)
    except Exception:
        at = f" --revision {revision}" if revision else ""
        raise UserError(
            f"{option}={name} is not a local path, and the Hub did not give it: {cause}\n"
            f"Check the name, or fetch it first: hf download {name} --repo-type {kind}{at}"
        ) from None
    log.warning("The Hub did not give %s (%s); using the cached copy.", name, cause)
    return cached
