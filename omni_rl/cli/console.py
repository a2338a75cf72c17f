"""What a process says on stderr: its log, and a short message for a foreseen failure."""

from __future__ import annotations

import errno
import logging
import re
import sys

from omni_rl.core.errors import OmniError, UserError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MAKE_ROOM = "Free some space or write elsewhere, then run the same command again."
# Libraries in Rust, such as safetensors, give the number in their message alone.
_NO_ROOM_LINE = re.compile(rf"^.*\(os error ({'|'.join(map(str, _NO_ROOM))})\)", re.MULTILINE)
_FIXES = {
    **dict.fromkeys(_NO_ROOM, _MAKE_ROOM),
    errno.EACCES: "Change its permissions, or use another path.",
    errno.EPERM: "Change its permissions, or use another path.",
    errno.EROFS: "Use a path that can be written.",
}


def foreseen(error: BaseException) -> OmniError | None:
    """None for an error that needs its traceback."""
    if isinstance(error, OSError) and error.errno in _FIXES:
        where = f": {error.filename}" if error.filename else ""
        return UserError(f"{error.strerror}{where}. {_FIXES[error.errno]}")
    if line := _NO_ROOM_LINE.search(str(error)):
        return UserError(f"{line[0]}. {_MAKE_ROOM}")
    return error if isinstance(error, OmniError) else None


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, because the progress display replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            prefix = "" if record.levelno <= logging.INFO else f"{record.levelname.title()}: "
            print(prefix + self.format(record), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def set_up_logging() -> None:
    logger = logging.getLogger("omni_rl")
    if not any(isinstance(handler, _StderrHandler) for handler in logger.handlers):
        logger.addHandler(_StderrHandler())
        logger.setLevel(logging.INFO)
