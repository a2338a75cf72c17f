"""Qwen3-ASR's prompt: the chat template, then the start of the reply, which names the language."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from omni_rl.core.errors import BadRowError, did_you_mean
from omni_rl.core.types import Message
from omni_rl.models.chat import ChatFormat

log = logging.getLogger(__name__)

_ONE_REPLY = "it has an earlier assistant turn, and Qwen3-ASR gives one reply to one clip."


class Qwen3AsrFormat(ChatFormat):
    """With the language in the prompt, a reply is the transcript alone, as rewards expect.

    The template keeps a system message, as context, and leaves out the user's text.
    """

    is_chat = False

    def prompt_ids(
        self, messages: Sequence[Message], settings: Mapping[str, Any] | None = None
    ) -> list[int]:
        if any(message.role == "assistant" for message in messages):
            raise BadRowError(_ONE_REPLY)
        if not any(message.media for message in messages):
            raise BadRowError("it has no clip, and Qwen3-ASR takes exactly one.")
        given = (settings or {}).get("language")
        language = _language_name(str(given)) if given else self._default_language
        return super().prompt_ids(messages) + self._encode(f"language {language}<asr_text>")

    def ids_after(
        self, messages: Sequence[Message], reply: int, settings: Mapping[str, Any] | None = None
    ) -> list[int]:
        raise BadRowError(_ONE_REPLY)

    def _find_end_of_turn(self) -> int:
        return self._special_ids["<|im_end|>"]

    @cached_property
    def _default_language(self) -> str:
        log.info("Rows that name no language are taken as English. data.language changes that.")
        return "English"


def _language_name(given: str) -> str:
    """The model's name for a language that is spelled like de, DE, de-AT, de_AT or german."""
    from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME

    names = {name.lower(): name for name in LANGUAGE_CODE_TO_NAME.values()} | LANGUAGE_CODE_TO_NAME
    stem = re.split("[-_]", given.strip().lower())[0]
    if stem not in names:
        hint = did_you_mean(stem, names)
        raise BadRowError(f"its language {given} is not one of this model's languages. {hint}")
    return str(names[stem])
