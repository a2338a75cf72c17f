"""One episode of the video agent, for training and evaluation alike."""

from __future__ import annotations

import base64
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_rl.agents.video.options import VideoAgentOptions
from omni_rl.clients.service import Service
from omni_rl.core.errors import BadRowError, EpisodeError, PromptTooLongError, UserError
from omni_rl.core.files import read_json
from omni_rl.core.fingerprint import fingerprint
from omni_rl.core.protocols import Policy
from omni_rl.core.seeds import derive_seed
from omni_rl.core.types import Message, Task, Trajectory

_CORRECTION = "That reply has no action. Search, request grounding, or answer."
_COUNTS = [
    f"{service}/{count}"
    for service in ("grounding", "vision")
    for count in ("calls", "requests", "prompt_tokens", "completion_tokens")
]


class VideoAgent:
    def __init__(self, options: VideoAgentOptions) -> None:
        self._options = options
        self._show = ShowFiles(options)
        self._grounding = Service("grounding", options.grounding, options.cache)
        self._vision = Service("vision", options.vision, options.cache)

    async def rollout(self, task: Task, policy: Policy) -> Trajectory:
        counts = Counter(dict.fromkeys([*_COUNTS, "out_of_context"], 0))
        clip = await self._starting_clip(task, counts)
        messages = list(self._prompt(task, clip))
        messages.append(await policy.reply(messages))
        actions = [read_action(messages[-1].text)]
        for _ in range(self._options.max_turns):
            action = actions[-1]
            if action.tag == "search":
                observation = await self._look(clip, action.content, counts)
            elif action.tag == "request_grounding":
                clip = await self._ground(task, clip, counts)
                observation = f"<New_clip>{clip} + {self._show.subtitles[clip]}</New_clip>"
            elif action.tag is None and self._options.on_no_action == "retry":
                observation = _CORRECTION
            else:
                break
            seen = Message("user", (observation,))
            try:
                messages += [seen, await policy.reply([*messages, seen])]
            except PromptTooLongError:
                counts["out_of_context"] = 1
                break
            actions.append(read_action(messages[-1].text))
        rewards = score(actions, task.answer)
        return Trajectory(
            task.id,
            tuple(messages),
            status="truncated" if counts["out_of_context"] or messages[-1].truncated else "done",
            rewards=rewards,
            correct=bool(rewards["correct"]),
            metrics={**counts, "turns": len(actions)},
        )

    async def close(self) -> None:
        pass

    async def _starting_clip(self, task: Task, counts: Counter[str]) -> str:
        if not task.family or "question" not in task.metadata:
            raise BadRowError(f"{task.label}: env=video_agent needs the rows of data=long_tvqa.")
        if given := task.metadata.get("start_clip"):
            if given not in self._show.subtitles:
                raise EpisodeError(f"{task.label}: env.subtitles lacks its first clip, {given}.")
            return str(given)
        if self._options.start == "grounding":
            return await self._ground(task, None, counts)
        clips = self._show.clips(task.family)
        return clips[derive_seed(task.id) % len(clips)]

    def _prompt(self, task: Task, clip: str) -> tuple[Message, ...]:
        if task.metadata.get("has_prompt"):
            return task.messages
        subtitles = f"<information>subtitles: {self._show.subtitles[clip]}</information>"
        return (
            Message("user", (f"{self._options.rules}\n{task.messages[-1].text}\n{subtitles}",)),
        )

    async def _ground(self, task: Task, current: str | None, counts: Counter[str]) -> str:
        clips, settings = self._show.clips(task.family), self._options.grounding
        lines = [
            f"question: {task.metadata['question']}",
            *(f"a{index}: {option}" for index, option in enumerate(task.options) if option),
            *(f"<{clip}>{self._show.subtitles[clip]}</{clip}>" for clip in clips),
            f"Which clip{f', other than {current},' if current else ''} best helps to answer the "
            "question? Give its id as <clip>id</clip>.",
        ]
        body = {
            "messages": [{"role": "user", "content": "\n".join(lines)}],
            "temperature": settings.temperature,
            "max_tokens": settings.max_tokens,
        }

        def named_clip(reply: str) -> str:
            named = re.search(r"<clip>(.*?)</clip>", reply, re.DOTALL)
            if named and (clip := named[1].strip()) in clips:
                return clip
            raise EpisodeError(
                f"The grounding model named no clip of {task.family}: {reply[:200]!r}"
            )

        return await self._grounding.ask(body, lambda: body, counts, named_clip)

    async def _look(self, clip: str, query: str, counts: Counter[str]) -> str:
        frames = self._show.frames(clip)
        text = f"These are frames of one video clip, in order. From what they show, answer: {query}"

        def body() -> Mapping[str, Any]:
            parts = [*map(_picture_part, frames), {"type": "text", "text": text}]
            return {"messages": [{"role": "user", "content": parts}]}

        seen = await self._vision.ask([text, fingerprint(frames)], body, counts)
        boxes = self._show.boxes(clip)
        return f"<information>Bounding BOX:\n{boxes}\nVisual Description:\n{seen}</information>"


def _picture_part(file: Path) -> dict[str, Any]:
    data = base64.b64encode(file.read_bytes()).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}"}}


class ShowFiles:
    """A show's subtitles, frames and boxes, by clip."""

    def __init__(self, options: VideoAgentOptions) -> None:
        self._vision = options.vision
        if not options.frames.is_dir():
            raise UserError(f"env.frames={options.frames} is not a folder.")
        # Look clip ids up in this listing, so that an id from a model never becomes a path.
        self._folders = {path.name: path for path in options.frames.iterdir()}
        self.subtitles: dict[str, str] = _by_clip(options.subtitles, "subtitles", str, "text")
        self._boxes = _by_clip(options.boxes, "boxes", dict, "{...}") if options.boxes else {}

    def clips(self, episode: str) -> list[str]:
        if clips := sorted(clip for clip in self.subtitles if f"{clip}_".startswith(f"{episode}_")):
            return clips
        raise EpisodeError(f"env.subtitles has no clip whose id starts with {episode}_.")

    def boxes(self, clip: str) -> str:
        return json.dumps(self._boxes.get(clip, {}), ensure_ascii=False)

    def frames(self, clip: str) -> list[Path]:
        """Every `frame_step`-th frame, up to `last_frame` or the clip's end. A gap is an error."""
        files = self._folders[clip].glob("*.jpg") if clip in self._folders else ()
        numbered = {int(file.stem): file for file in files if file.stem.isdecimal()}
        if not numbered:
            raise EpisodeError(f"env.frames has no frames of {clip}.")
        last = min(max(numbered), self._vision.last_frame)
        wanted = range(1, max(last, 1) + 1, self._vision.frame_step)
        if missing := [number for number in wanted if number not in numbered]:
            raise EpisodeError(f"{self._folders[clip]} lacks {missing[0]:05d}.jpg.")
        return [numbered[number] for number in wanted]


def _by_clip(file: Path, option: str, kind: type, shown: str) -> dict[str, Any]:
    content = read_json(file)
    if not isinstance(content, dict) or not all(isinstance(v, kind) for v in content.values()):
        raise UserError(f"env.{option}={file} must hold one JSON object of {{clip id: {shown}}}.")
    return content


@dataclass(frozen=True)
class Action:
    tag: str | None  # None if the reply holds no action
    content: str
    said: str  # the reply up to the action's end; what follows has no effect


def read_action(reply: str) -> Action:
    """With several tags, search beats request_grounding beats answer, wherever they appear."""
    for tag in ("search", "request_grounding", "answer"):
        if pair := _pair(tag, reply):
            return Action(tag, pair[1].strip(), reply[: pair.end()])
    # LongVideoAgent's prompts show this tag unclosed.
    said, tag, _ = reply.partition("<request_grounding>")
    return Action("request_grounding" if tag else None, "", said + tag)


def score(actions: Sequence[Action], label: str) -> dict[str, float]:
    """Reward terms, from the policy's text only. Correct: the first answer has `label`'s number."""
    answer = next(filter(None, (_pair("answer", action.said) for action in actions)), None)
    given, gold = (re.findall(r"\d+", text)[:1] for text in (answer[1] if answer else "", label))
    return {
        "reasoning": 0.2 * any(_pair("reasoning", action.said) for action in actions),
        "answered": 0.2 * (answer is not None),
        "correct": float(bool(gold) and given == gold),
    }


def _pair(tag: str, text: str) -> re.Match[str] | None:
    return re.search(f"<{tag}>(.*?)</{tag}>", text, re.DOTALL)
