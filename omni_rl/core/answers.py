"""Reading an answer out of a reply, and the two rules that judge it."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from omni_rl.core.types import Task


def tagged_span(text: str, tag: str) -> str | None:
    """The text from the first `<tag>` to the last `</tag>`, or None.

    The widest span, so that a reply cannot score by giving several answers.
    """
    _, _, rest = text.partition(f"<{tag}>")
    inside, closed, _ = rest.rpartition(f"</{tag}>")
    return inside if closed else None


def without_thinking(response: str) -> str:
    """The reply with its think block taken out."""
    if (thought := tagged_span(response, "think")) is None:
        return response
    return response.replace(f"<think>{thought}</think>", "", 1).strip()


def tagged_reply(answer: str, reasoning: str = "") -> str:
    """The reply that gives `answer` in the form that the rewards ask for."""
    thought = f"<think>{reasoning}</think>" if reasoning else ""
    return f"{thought}<answer>{answer}</answer>"


def alnum(text: str) -> str:
    """The letters and digits of any script, in lower case."""
    return "".join(filter(str.isalnum, _composed(text))).lower()


def is_correct(task: Task, response: str) -> bool:
    """The strict `exact_alnum` rule: the answer span equals the gold in letters and digits.

    Multiple choice needs the tags. An open question without them is judged on all but its thinking.
    """
    given = tagged_span(response, "answer")
    if given is None:
        if task.options:
            return False
        given = without_thinking(response)
    if gold := alnum(task.answer):
        return alnum(given) == gold
    # A gold answer made of symbols would otherwise equal an empty reply.
    return bool(task.answer.strip()) and given.strip() == task.answer.strip()


def is_correct_official(task: Task, response: str) -> bool:
    """MMAU's and MMAR's rule: every word of the gold, and no word that only other options have."""
    said, gold = _words([response]), _words([task.answer])
    return bool(said) and gold <= said and said.isdisjoint(_words(task.options) - gold)


def _words(texts: Sequence[str]) -> set[str]:
    return {word for text in texts for word in re.findall(r"\w+", _composed(text).lower())}


def _composed(text: str) -> str:
    """An accent may be stored apart from its letter, and is then not a letter itself."""
    return unicodedata.normalize("NFC", text)
