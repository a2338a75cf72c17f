"""Two-column text for a terminal or a pipe."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Sequence

_WIDEST_LABEL = 38


def print_rows(title: str, rows: Sequence[tuple[str, str]]) -> None:
    """A label too wide for its column takes a line of its own."""
    if not rows:
        return
    column = 4 + max((len(label) for label, _ in rows if len(label) <= _WIDEST_LABEL), default=0)
    width = max(shutil.get_terminal_size((120, 24)).columns - column - 1, 30)
    print(f"{title}:")
    for label, text in rows:
        lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
        first = lines.pop(0) if lines and len(label) <= _WIDEST_LABEL else ""
        print(f"  {label:<{column - 2}}{first}".rstrip())
        for line in lines:
            print(" " * column + line)
    print()
