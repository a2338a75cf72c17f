"""Reading a question's options, and which of them its answer means."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import permutations
from string import ascii_uppercase
from typing import Any, Literal, TypeAlias

from omni_rl.core.errors import BadRowError, UserError
from omni_rl.data.tables.json_cells import parse_cell
from omni_rl.data.tables.rows import Row, Table, brief, cell_text, column_key
from omni_rl.scoring.answers import parse_reply

AnswerFormat: TypeAlias = Literal["text", "letter", "index0", "index1"]
OptionLetters: TypeAlias = Literal["auto", "strip", "keep", "guess"]

_LETTERED = re.compile(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", re.DOTALL)
_NUMBER = re.compile(r"(\d{1,3})(?:[.,]0+)?")
_INITIAL = re.compile(r"[A-Z]\.\s*(\w)")
_ENOUGH_LETTERED = 5  # so many questions do not all have the initials A, B, ... by chance
_ENOUGH_ROWS = 1000  # to settle the answer format, unless it is still ambiguous


def option_columns(columns: Sequence[str]) -> tuple[str, ...]:
    """The longest run such as A, B, C or option_1, option_2."""
    by_key = {column_key(column): column for column in columns}
    runs: list[list[str]] = [[]]
    for prefix in ("option", "choice", "opt", "answer", ""):
        for marks in (ascii_uppercase.lower(), range(26), range(1, 27)):
            runs.append([])
            for mark in marks:
                if f"{prefix}{mark}" not in by_key:
                    break
                runs[-1].append(by_key[f"{prefix}{mark}"])
    longest = max(runs, key=len)
    return tuple(longest) if len(longest) > 1 else ()


def split_options(cell: Any, separator: str) -> list[Any]:
    """The items of a list, of a mapping from letters, or of a list written as text."""
    if isinstance(cell, str):
        text = cell.strip()
        if text[0] + text[-1] in ("[]", "{}") or (text[:2] in ("('", '("') and text[-1] == ")"):
            cell = parse_cell(text, "the cell of options")
        else:
            return list(text.split(separator if separator in text else "\n"))
    if isinstance(cell, dict):
        if isinstance(cell.get("text"), list):
            return cell["text"]
        return [cell[key] for key in sorted(cell, key=lambda key: (len(str(key)), str(key)))]
    return cell if isinstance(cell, list) else [cell]


def clean_options(items: Sequence[Any]) -> tuple[str, ...]:
    """The options as text, without blanks at the end or a letter in front of each."""
    options = _as_texts(items)
    return _without_letters(options) or options


def option_cleaner(
    table: Table,
    cells_of: Callable[[Row], Sequence[Any]],
    letters: OptionLetters,
    headed: bool = False,
) -> Callable[[Sequence[Any]], tuple[str, ...]]:
    """Like `clean_options`, but the table's other rows say whether "B. King" has an initial.

    `headed` is for options with a column each, whose headings label them already.
    """
    are_labels = cache(lambda: _letters_are_labels(table, cells_of, headed, letters == "guess"))

    def clean(items: Sequence[Any]) -> tuple[str, ...]:
        options = _as_texts(items)
        if letters == "keep" or not (bare := _without_letters(options)):
            return options
        return (
            bare if letters == "strip" or not _could_be_names(options) or are_labels() else options
        )

    return clean


def _letters_are_labels(
    table: Table, cells_of: Callable[[Row], Sequence[Any]], headed: bool, may_guess: bool
) -> bool:
    lettered: dict[tuple[str, ...], str] = {}
    has_plain_rows = False
    rows = table.good_rows(lambda row: (row.origin, _as_texts(cells_of(row))))
    for count, (origin, options) in enumerate(rows):
        if _without_letters(options):
            lettered.setdefault(options, origin)
        else:
            has_plain_rows = True
        if count >= _ENOUGH_ROWS and len(lettered) >= _ENOUGH_LETTERED:
            break
    names = [options for options in lettered if _could_be_names(options)]
    is_habit = len(lettered) >= _ENOUGH_LETTERED
    is_sure = not has_plain_rows and (is_habit or len(names) < len(lettered))
    if names and not is_sure and not may_guess:
        raise UserError(
            f"{lettered[names[0]]}: the letters in {brief(str(list(names[0])))} could be labels or "
            "initials, and the other rows do not settle it. Say which with "
            "data.option_letters=strip or data.option_letters=keep."
        )
    return is_sure or is_habit or not (has_plain_rows or headed)


def _could_be_names(options: Sequence[str]) -> bool:
    return all((found := _INITIAL.match(option)) and found[1].isupper() for option in options)


def _as_texts(items: Sequence[Any]) -> tuple[str, ...]:
    options = [cell_text(item, "an option") for item in items]
    while options and not options[-1]:
        options.pop()
    if len(options) < 2:
        raise BadRowError(
            f"a question needs two options or more, not {brief(str(options))}. "
            "If one cell holds them all, set data.option_separator."
        )
    if "" in options:
        raise BadRowError(f"option {options.index('') + 1} is blank.")
    return tuple(options)


def _without_letters(options: Sequence[str]) -> tuple[str, ...]:
    """Empty unless the options start with A, B, C in order."""
    texts = []
    for place, option in enumerate(options):
        mark = _LETTERED.fullmatch(option)
        if not (mark and mark[2] and _rank(mark[1]) == place):
            return ()
        texts.append(mark[2])
    return tuple(texts)


def readings(answer: str, options: Sequence[str]) -> dict[AnswerFormat, str]:
    """The option that `answer` means, under each format that it fits."""
    found: dict[AnswerFormat, str] = {}
    if "<answer>" in answer and answer not in options:
        answer = parse_reply(answer).answer.strip()
    if answer in options:
        found["text"] = answer
    elif len(alike := {option for option in options if _loose(option) == _loose(answer)}) == 1:
        found["text"] = alike.pop()
    if (mark := _LETTERED.fullmatch(answer)) and (rank := _rank(mark[1])) < len(options):
        if not mark[2]:
            found["letter"] = options[rank]
        elif _loose(mark[2]) == _loose(options[rank]):  # "B. Dog"
            found["letter"] = found["text"] = options[rank]
    if number := _NUMBER.fullmatch(answer):
        if (index := int(number[1])) < len(options):
            found["index0"] = options[index]
        if 1 <= index <= len(options):
            found["index1"] = options[index - 1]
    return found


def detect_format(rows: Iterable[tuple[str, str, Sequence[str]]]) -> AnswerFormat:
    """The one format that a table's (origin, answer, options) rows are in."""
    fits: Counter[AnswerFormat] = Counter()
    both: Counter[tuple[AnswerFormat, AnswerFormat]] = Counter()
    disputes: dict[tuple[AnswerFormat, AnswerFormat], str] = {}

    def doubt() -> str | None:
        best = max(fits, key=fits.__getitem__)
        for (ours, rival), dispute in disputes.items():
            shared = both[ours, rival]
            # A few bad rows may fit another format by chance. More than that makes it ambiguous.
            if ours == best and fits[best] - shared <= 10 * (fits[rival] - shared):
                return dispute
        return None

    for count, (origin, answer, options) in enumerate(rows, 1):
        found = readings(answer, options)
        fits.update(found.keys())
        for one, other in permutations(found, 2):
            both[one, other] += 1
            if found[one] != found[other] and (one, other) not in disputes:
                disputes[one, other] = (
                    f"{origin}: the answer {answer!r} is ambiguous, and the other rows do not "
                    f"settle it. Set data.answer_format={one} if it means {found[one]!r}, "
                    f"or data.answer_format={other} if it means {found[other]!r}."
                )
        if count % _ENOUGH_ROWS == 0 and fits and not doubt():
            break
    if fits and (dispute := doubt()):
        raise UserError(dispute)
    return max(fits, key=fits.__getitem__, default="text")


def _rank(letter: str) -> int:
    return ascii_uppercase.index(letter.upper())


def _loose(text: str) -> str:
    return " ".join(text.casefold().split())
