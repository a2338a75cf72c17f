"""What a family needs to turn messages into token ids, and ids into text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from transformers import AutoTokenizer

from omni_rl.core.errors import UserError
from omni_rl.core.types import Message

GENERATION_CONFIG = "generation_config.json"
# Validation is greedy, so an export has none of these keys of that file.
SAMPLING_KEYS = {"do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "num_beams"}
SAMPLING_KEYS |= {"repetition_penalty", "no_repeat_ngram_size", "min_length", "min_new_tokens"}


class PromptFormat(Protocol):
    """Messages that the model cannot take raise `BadRowError`."""

    tokenizer: Any  # transformers' own
    end_of_turn: int  # the token that ends a reply
    is_chat: bool  # false if a prompt is always one clip, with one reply

    def prompt_ids(
        self, messages: Sequence[Message], settings: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The prompt for the next reply, with one placeholder per clip.

        `settings` are the chat template's variables, from the task and the environment.
        """

    def ids_after(
        self, messages: Sequence[Message], reply: int, settings: Mapping[str, Any] | None = None
    ) -> list[int]:
        """What follows the text of `messages[reply]`, starting with its end-of-turn token."""

    def reply_ids(self, text: str) -> tuple[int, ...]:
        """Tokenize a reference reply and append end-of-turn. Text never becomes a special token."""

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """The text of `ids`, with the special tokens only if `special` is set."""


def load_tokenizer(folder: Path, config: Any) -> Any:
    try:
        # Where mistral-common is installed it would be chosen, and it renders no template.
        return AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, mistral_format=False
        )
    except (OSError, ValueError) as error:
        raise UserError(f"The tokenizer in {folder} does not load: {error}") from None
