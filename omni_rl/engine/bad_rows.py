"""What `data.on_bad_row` does, for every command that reads rows."""

from __future__ import annotations

import logging

from omni_rl.core.errors import BadRowError
from omni_rl.core.options import DataOptions

log = logging.getLogger(__name__)


def skip_or_raise(error: BadRowError, data: DataOptions) -> None:
    """Returns only if the row is to be skipped. The caller counts it."""
    if data.on_bad_row == "error":
        fix = "Fix the row, or leave it out with data.on_bad_row=skip."
        raise BadRowError(f"{error}\n{fix}") from None
    log.warning("Skipping %s", error)
