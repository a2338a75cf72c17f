"""Errors whose message is the whole story: the command prints them without a traceback."""

from __future__ import annotations

import difflib
import importlib.util
from collections.abc import Iterable


class OmniError(Exception):
    """A failure that its message explains."""

    exit_status = 1


class UserError(OmniError):
    """A mistake in the options, data or resources. The message names the cause and the fix."""

    exit_status = 2


class BadRowError(UserError):
    """One row cannot be used. `data.on_bad_row=skip` counts it and goes on."""


class PreflightError(OmniError):
    """The model did not hear the audio, or the sampler and the learner disagree."""


class EpisodeError(OmniError):
    """A tool or service failed. The episode is counted and left out, never scored."""


class PromptTooLongError(EpisodeError):
    """A conversation has outgrown the prompt limit. An environment may end its episode there."""


class StoppedError(OmniError):
    """A signal asked the run to stop, and it has saved."""

    def __init__(self, message: str, signal_number: int = 0) -> None:
        super().__init__(message)
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence with the closest known word, or with all of them when none is close."""
    names = sorted(known)
    # difflib takes two swapped letters for two mistakes.
    swapped = [name for name in names if sorted(name) == sorted(word)]
    if close := difflib.get_close_matches(word, swapped or names, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(names)}."


def require_extra(extra: str, *modules: str) -> None:
    """Say how to install `extra` if one of its top-level modules is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UserError(
                f'{module} is not installed. In the omni_rl checkout, run: pip install ".[{extra}]"'
            )
