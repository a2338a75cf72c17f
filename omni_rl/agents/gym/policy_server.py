"""The chat-completions endpoint through which Gym's agents reach the policy."""

from __future__ import annotations

import asyncio
import base64
import json
import re
import secrets
import socket
import time
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, get_args

from aiohttp import web

from omni_rl.core.errors import BadRowError, EpisodeError, PromptTooLongError
from omni_rl.core.protocols import Policy
from omni_rl.core.seeds import derive_seed
from omni_rl.core.types import Media, Message, Role, Task

_MAX_REQUEST_BYTES = 256 << 20
_ROLES: dict[str, Role] = {role: role for role in get_args(Role)} | {"developer": "system"}
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class Conversation:
    """The policy's own record of an episode. Training uses this, never Gym's copy of the text."""

    def __init__(self, task: Task, policy: Policy) -> None:
        self.task, self.policy = task, policy
        self.messages: list[Message] = []
        self.out_of_context = False
        self.fault: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.answering: set[asyncio.Task[Any]] = set()
        self._asked: list[Any] = []  # the latest request's messages
        self._start = 0  # where that request's conversation starts in `messages`

    async def reply(self, asked: list[Any], **settings: Any) -> Message:
        known = len(self._asked)
        if known and asked[:known] == self._asked and _role(asked, known) == "assistant":
            # The request extends the last one. Keep our copy of the earlier reply, which has the
            # sampled ids; Gym's has been parsed and its whitespace changed.
            start, new = self._start, read_messages(asked[known + 1 :], iter(()))
        else:  # the first request, or an agent has rewritten the history
            start, new = len(self.messages), read_messages(asked, iter(self.task.media))
        reply = await self.policy.reply([*self.messages[start:], *new], **settings)
        self.messages += [*new, reply]
        self._asked, self._start = asked, start
        return reply


class PolicyServer:
    def __init__(self, listener: socket.socket, key: str, reasoning_parser: bool) -> None:
        self._listener, self._key, self._reasoning_parser = listener, key, reasoning_parser
        self._conversations: dict[str, Conversation] = {}
        self._judging: set[asyncio.Task[Any]] = set()
        app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        app.router.add_post("/v1/chat/completions", self._complete)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)

    async def start(self) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener).start()

    @asynccontextmanager
    async def expecting(self, conversation: Conversation) -> AsyncIterator[str]:
        """Register a conversation, and yield the `user` value that identifies its requests."""
        name = f"omni_rl-{secrets.token_hex(8)}"
        self._conversations[name] = conversation
        try:
            yield name
        finally:
            del self._conversations[name]
            # Cancel leftover requests: the sampler cannot sleep or load weights while generating.
            unwanted = conversation.answering
            if not self._conversations:
                unwanted, self._judging = unwanted | self._judging, set()
            for task in unwanted:
                task.cancel()
            await asyncio.gather(*unwanted, return_exceptions=True)

    async def close(self) -> None:
        await self._runner.cleanup()
        self._listener.close()

    async def _complete(self, request: web.Request) -> web.Response:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not secrets.compare_digest(given, f"Bearer {self._key}".encode()):
            return _error(401, "The key is wrong.")
        try:
            body = await request.json()
            conversation = self._conversation_of(body.get("user"))
        except (ValueError, AttributeError, TypeError):
            return _error(400, "The body must be a JSON object.")
        if conversation is None:
            return _error(400, "The episode is over.")
        answer = asyncio.create_task(self._answer(conversation, body))
        conversation.answering.add(answer)
        await asyncio.wait([answer])
        if answer.cancelled():
            return _error(400, "The episode is over.")
        try:
            return web.json_response(answer.result())
        except PromptTooLongError as error:
            conversation.out_of_context = True
            return _error(400, f"The maximum context length is exceeded. {error}")
        except (BadRowError, ValueError, KeyError) as error:
            fault: Exception = EpisodeError(f"The policy cannot take Gym's request: {error!r}")
        except Exception as error:
            fault = error
        # Fail the episode directly, because Gym would reduce the error to a bare 500.
        if not conversation.fault.done():
            conversation.fault.set_exception(fault)
        return _error(400, "The policy failed.")

    def _conversation_of(self, user: str | None) -> Conversation | None:
        if user or not self._conversations:
            return self._conversations.get(user or "")
        # No `user`: a verifier is calling the policy as a judge. Answer, but do not train on it.
        host = next(reversed(self._conversations.values()))
        judging = Conversation(Task(host.task.id, ()), host.policy)
        judging.fault, judging.answering = host.fault, self._judging
        return judging

    async def _answer(self, conversation: Conversation, body: Mapping[str, Any]) -> dict[str, Any]:
        tools = body.get("tools") or []
        template = {} if self._reasoning_parser else {"enable_thinking": False}
        template |= body.get("chat_template_kwargs") or {}
        reply = await conversation.reply(
            body["messages"],
            template={**template, "tools": tools} if tools else template,
            max_new_tokens=body.get("max_completion_tokens") or body.get("max_tokens"),
            # Seed a judge's call from its messages, so the episode's own seeds stay unchanged.
            seed=None if body.get("user") else derive_seed(json.dumps(body["messages"])),
        )
        names = {tool["function"]["name"] for tool in tools}
        return completion(reply, names, self._reasoning_parser)


def _role(messages: list[Any], index: int) -> str | None:
    return messages[index].get("role") if index < len(messages) else None


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)


def read_messages(items: Sequence[Mapping[str, Any]], clips: Iterator[Media]) -> list[Message]:
    """Each audio part becomes the next of `clips`, or is decoded from its URL once they run out."""
    messages = []
    for item in items:
        content = item.get("content") or ""
        listed = [{"type": "text", "text": content}] if isinstance(content, str) else content
        parts = [_part(part, clips) for part in listed]
        for call in item.get("tool_calls") or ():
            name, arguments = json.dumps(call["function"]["name"]), call["function"]["arguments"]
            parts.append(f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>')
        messages.append(Message(_ROLES[item["role"]], tuple(parts)))
    return messages


def _part(part: Mapping[str, Any], clips: Iterator[Media]) -> str | Media:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "audio_url", "audio_url": {"url": str(url)}} if url.startswith("data:"):
            return next(clips, None) or Media(base64.b64decode(url.partition(",")[2]))
    raise ValueError(f"a part of type {part.get('type')} is not text or audio in a data URL")


def completion(reply: Message, tools: Collection[str], reasoning_parser: bool) -> dict[str, Any]:
    """`reply` as a chat completion, plus the token ids and log-probs that Gym's training needs."""
    turn = reply.turn
    assert turn is not None
    text, message = reply.text, dict[str, Any](role="assistant")
    thought, closed, rest = text.partition("</think>")
    if reasoning_parser and closed:
        message["reasoning_content"], text = thought.replace("<think>", "", 1).strip(), rest
    calls: list[dict[str, Any]] = []

    def take_call(found: re.Match[str]) -> str:
        if (function := _function(found[1], tools)) is None:
            return found[0]
        number = f"call_{len(turn.prompt)}_{len(calls)}"
        calls.append({"id": number, "type": "function", "function": function})
        return ""

    text = _CALL.sub(take_call, text)
    message["content"] = (text.strip() or None) if calls else text
    message |= {"tool_calls": calls} if calls else {}
    message |= {
        "prompt_token_ids": turn.prompt.ids,
        "generation_token_ids": turn.ids,
        "generation_log_probs": turn.logprobs,
    }
    reason = "length" if reply.truncated else "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": len(turn.prompt), "completion_tokens": len(turn.ids)}
    return {
        "id": f"chatcmpl-{time.monotonic_ns()}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": "policy",
        "choices": [{"index": 0, "finish_reason": reason, "message": message}],
        "usage": {**usage, "total_tokens": sum(usage.values())},
    }


def _function(text: str, tools: Collection[str]) -> dict[str, str] | None:
    """Parse a tool call. None if it is malformed, in which case it stays in the reply's text."""
    try:
        call = json.loads(text)
        arguments = json.dumps(call.get("arguments", {}), allow_nan=False)
    except (ValueError, AttributeError, RecursionError):
        return None
    if not isinstance(name := call.get("name"), str):
        return None
    # Gym builds a URL from the name, so an unlisted one such as `verify` could call the grader.
    return {"name": name if name in tools else "unknown_tool", "arguments": arguments}
