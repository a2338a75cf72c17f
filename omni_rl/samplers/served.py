"""`sampler=openai`: a model behind an OpenAI-compatible server."""

from __future__ import annotations

from omni_rl.backend import DecodingOptions, ServedSamplerOptions
from omni_rl.clients.options import EndpointOptions
from omni_rl.clients.parts import AudioPartOption
from omni_rl.core.protocols import ChatSampler


class OpenAiSamplerOptions(AudioPartOption, DecodingOptions, ServedSamplerOptions, EndpointOptions):
    """A model behind an OpenAI-compatible server, such as `vllm serve`. For `eval` only."""

    api_key_env: str = "SAMPLER_API_KEY"
    """The environment variable that holds the key. If it is unset, no key is sent."""

    free_on_resume = EndpointOptions.free_on_resume

    def build(self) -> ChatSampler:
        from omni_rl.samplers.served_client import ServedClient

        return ServedClient(self)
