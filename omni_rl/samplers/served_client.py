"""The HTTP side of `sampler=openai`."""

from __future__ import annotations

import asyncio
import base64
import http.client
import json
import os
import random
import urllib.error
import urllib.request
from collections.abc import Sequence
from concurrent.futures import Future
from threading import Event, Thread
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from omni_rl.core.errors import BadRowError, EpisodeError, UserError
from omni_rl.core.types import Media, Message, SamplingParams
from omni_rl.media.audio import load_audio, wav_bytes

if TYPE_CHECKING:
    from omni_rl.samplers.served import OpenAiSamplerOptions

_LONGEST_WAIT = 60.0  # seconds


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the key to an address that the user did not give."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


class ServedClient:
    def __init__(self, options: OpenAiSamplerOptions) -> None:
        self._options = options
        self._key = os.environ.get(options.api_key_env, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"${options.api_key_env} holds characters that a key cannot have.")
        is_local = urlsplit(options.base_url).hostname in ("localhost", "127.0.0.1", "::1")
        proxies = urllib.request.ProxyHandler({} if is_local else None)
        self._opener = urllib.request.build_opener(_NoRedirects, proxies)
        self._slots = asyncio.Semaphore(options.concurrency)
        self._closed = Event()
        self._reached = False
        self._model = options.model or self._only_model()

    async def chat(self, messages: Sequence[Message], params: SamplingParams) -> Message:
        reply: Future[Message] = Future()

        def work() -> None:
            if reply.set_running_or_notify_cancel():
                try:
                    reply.set_result(self._chat(messages, params))
                except Exception as error:
                    reply.set_exception(error)

        async with self._slots:
            # Not a pool's thread, which would hold up Ctrl-C until the server answers.
            Thread(target=work, daemon=True).start()
            return await asyncio.wrap_future(reply)

    async def close(self) -> None:
        self._closed.set()

    def _chat(self, messages: Sequence[Message], params: SamplingParams) -> Message:
        body = {
            **({"model": self._model} if self._model else {}),
            "messages": [{"role": m.role, "content": self._content(m)} for m in messages],
            "max_tokens": params.max_new_tokens,
            "temperature": params.temperature,
            "seed": params.seed % 2**31,
        }
        answer = self._request("chat/completions", body)
        match answer:
            case {"choices": [{"message": {"content": str() | None as text}} as choice, *_]}:
                cut_off = choice.get("finish_reason") == "length"
                return Message("assistant", (self._redact(text or ""),), truncated=cut_off)
        raise EpisodeError(f"The server's answer is not a chat completion: {self._quote(answer)}")

    def _content(self, message: Message) -> str | list[dict[str, Any]]:
        return [self._part(part) for part in message.parts] if message.media else message.text

    def _part(self, part: str | Media) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if part.kind != "audio":
            raise BadRowError(f"it has {part.kind}, and sampler=openai sends only audio and text.")
        data = base64.b64encode(wav_bytes(load_audio(part))).decode()
        if self._options.audio_part == "audio_url":
            return {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{data}"}}
        return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}

    def _only_model(self) -> str | None:
        """None for a server that has no list: one that needs a name then says so itself."""
        try:
            listing = self._request("models")
        except EpisodeError:
            return None
        match listing:
            case {"data": [{"id": str(name)}]}:
                return name
            case {"data": [_, _, *_] as models}:
                names = (model.get("id") if isinstance(model, dict) else model for model in models)
                listed = self._quote(", ".join(map(str, names)))
                raise UserError(
                    f"The server has several models. Set sampler.model to one: {listed}"
                )
        return None

    def _request(self, route: str, body: Any = None) -> Any:
        options = self._options
        url = f"{options.base_url}/{route}"
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
        for attempt in range(options.retries + 1):
            wait = options.backoff * 2**attempt * random.uniform(1, 1.5)
            try:
                with self._opener.open(request, timeout=options.timeout) as response:
                    self._reached = True
                    return json.load(response)
            except urllib.error.HTTPError as error:
                self._reached = True
                cause = self._refusal(url, error, is_listing=body is None)
                asked = error.headers.get("Retry-After", "")
                wait = max(wait, float(asked) if asked.isdecimal() else 0)
            except (OSError, http.client.HTTPException, ValueError) as error:
                cause = f"{url} gave no usable answer: {self._quote(error)}"
            if attempt == options.retries or self._closed.wait(min(wait, _LONGEST_WAIT)):
                break
        if not self._reached:
            raise UserError(f"{cause}\nCheck sampler.base_url, and that the server is running.")
        raise EpisodeError(f"{cause} (sampler.retries={options.retries})")

    def _refusal(self, url: str, error: urllib.error.HTTPError, is_listing: bool) -> str:
        """The cause, if another try may do better. Otherwise this raises."""
        with error:
            text = error.read(4096).decode(errors="replace")
        cause = f"{url} answered {error.code}: {self._quote(text)}"
        if error.code in (408, 429) or (error.code >= 500 and error.code != 501):
            return cause
        if error.code in (401, 403):
            raise UserError(f"{cause}\nPut a valid key in ${self._options.api_key_env}.")
        if not is_listing and (error.code < 400 or error.code in (404, 405)):
            raise UserError(f"{cause}\nCheck sampler.model, and the path in sampler.base_url.")
        raise EpisodeError(cause)

    def _quote(self, value: object) -> str:
        return " ".join(self._redact(str(value)).split())[:300]

    def _redact(self, text: str) -> str:
        """Some servers repeat the key. A short one is a placeholder, and may well be a word."""
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text
