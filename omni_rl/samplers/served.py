"""`sampler=openai`: a model behind an OpenAI-compatible server."""

from __future__ import annotations

from typing import Literal
from urllib.parse import urlsplit

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from omni_rl.core.options import ServedSamplerOptions
from omni_rl.core.protocols import ChatSampler


class OpenAiSamplerOptions(ServedSamplerOptions):
    """A model behind an OpenAI-compatible server, such as `vllm serve`. For `eval` only."""

    base_url: str
    """The address before /chat/completions, such as http://localhost:8000/v1."""
    api_key_env: str = "OPENAI_API_KEY"
    """The environment variable that holds the key. If it is unset, no key is sent."""
    audio_part: Literal["input_audio", "audio_url"] = "input_audio"
    """The type of content part that carries a clip."""
    concurrency: PositiveInt = 8
    """Requests under way at once."""
    timeout: PositiveFloat = 300.0
    """Seconds that the server may stay silent in one request."""
    retries: NonNegativeInt = 5
    """Further tries after a lost connection, a timeout, or status 408, 429 or 5xx."""
    backoff: NonNegativeFloat = 0.5
    """Seconds before the first retry. Each later wait is about twice as long."""

    free_on_resume = frozenset({"api_key_env", "concurrency", "timeout", "retries", "backoff"})

    @field_validator("base_url")
    @classmethod
    def _plain_address(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it must look like http://localhost:8000/v1")
        if parts.username or parts.password or parts.query:
            raise ValueError("options are saved, so give the key through sampler.api_key_env")
        return url.rstrip("/").removesuffix("/chat/completions")

    def build(self) -> ChatSampler:
        from omni_rl.samplers.served_client import ServedClient

        return ServedClient(self)
