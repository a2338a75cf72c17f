"""The entry point: runs a command, and turns a foreseen failure into a short message."""

from __future__ import annotations

import errno
import logging
import os
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from omni_rl import __version__
from omni_rl.cli import help as help_pages
from omni_rl.cli.tools import TOOLS
from omni_rl.config import compose
from omni_rl.config.commands import COMMANDS
from omni_rl.core.errors import OmniError, UserError, did_you_mean

_HELP_FLAGS = ("-h", "--help")
_FIXES = {
    errno.ENOSPC: "Free some space or write elsewhere, then run the same command again.",
    errno.EDQUOT: "Free some space or write elsewhere, then run the same command again.",
    errno.EACCES: "Change its permissions, or use another path.",
    errno.EPERM: "Change its permissions, or use another path.",
    errno.EROFS: "Use a path that can be written.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run `omni-rl` and return its exit status."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    _set_up_logging()
    try:
        _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except OmniError as error:
        return _fail(f"Error: {error}", error.exit_status)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    except BrokenPipeError:
        # As after `| head`. Python flushes once more on exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if error.errno not in _FIXES:
            raise
        where = f": {error.filename}" if error.filename else ""
        return _fail(f"Error: {error.strerror}{where}. {_FIXES[error.errno]}", 2)
    return 0


def _run(words: list[str]) -> None:
    if words == ["--version"]:
        print(f"omni-rl {__version__}")
        return
    wants_help = not words or words[0] == "help" or any(word in _HELP_FLAGS for word in words)
    words = [word for word in words[words[:1] == ["help"] :] if word not in _HELP_FLAGS]
    if not words:
        help_pages.print_overview()
        return
    name = "train" if "=" in words[0] or words[0].startswith("-") else words.pop(0)
    if name not in (known := [*COMMANDS, *TOOLS]):
        raise UserError(f"{name} is not a command. {did_you_mean(name, known)}")
    if wants_help:
        help_pages.print_command(name, words)
    elif name in TOOLS:
        TOOLS[name].function(words)
    else:
        options = compose(name, words)
        resolve_name(COMMANDS[name].function)(options)


def _fail(message: str, status: int) -> int:
    print(message, file=sys.stderr)
    return status


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, because the progress display replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            prefix = "" if record.levelno <= logging.INFO else f"{record.levelname.title()}: "
            print(prefix + self.format(record), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def _set_up_logging() -> None:
    logger = logging.getLogger("omni_rl")
    if not any(isinstance(handler, _StderrHandler) for handler in logger.handlers):
        logger.addHandler(_StderrHandler())
        logger.setLevel(logging.INFO)
