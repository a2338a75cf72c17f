"""What is kept of an episode so that it can be judged, and the file that caches it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import BinaryIO

from omni_rl.core.errors import UserError
from omni_rl.core.fingerprint import fingerprint
from omni_rl.core.types import Message, Status, Task, Trajectory, Turn
from omni_rl.scoring.answers import is_correct, parse_reply

_FINISHED = {"finished": True}  # a line of replies.jsonl


@dataclass(frozen=True)
class Reply:
    """A line of replies.jsonl. It is a stored format: fields may be added, but never changed."""

    output: str  # the text outside the thought
    reasoning: str | None = None
    truncated: bool = False
    verdict: bool | None = None  # the environment's, unless the text alone gives the same
    reward: float | None = None  # the episode's total
    metrics: Mapping[str, float] = field(default_factory=dict)  # the episode's counts
    response: str | None = None  # as sampled
    rewards: Mapping[str, float] = field(default_factory=dict)  # by name

    @classmethod
    def from_response(cls, response: str) -> Reply:
        parsed = parse_reply(response)
        return cls(parsed.text, parsed.thought, response=response)

    @classmethod
    def from_episode(cls, task: Task, episode: Trajectory) -> Reply:
        is_repeat = task.answer and episode.correct == is_correct(task, episode.response)
        return replace(
            cls.from_response(episode.response),
            truncated=episode.status == "truncated",
            verdict=None if is_repeat else episode.correct,
            reward=episode.reward if episode.rewards else None,
            metrics=dict(episode.metrics),
            rewards=dict(episode.rewards),
        )

    @property
    def text(self) -> str:
        """The whole reply, with its thought."""
        thought = "" if self.reasoning is None else f"<think>{self.reasoning}</think>"
        return thought + self.output if self.response is None else self.response


class _TextOnlyTrajectory(Trajectory):
    @property
    def turns(self) -> tuple[Turn, ...]:
        raise UserError("A metric gets the reply's text, without `trajectory.turns`.")


def as_trajectory(task: Task, reply: Reply | None) -> Trajectory:
    """What a metric sees, wherever the reply came from. A missing reply is an empty one."""
    status: Status = "failed" if reply is None else "truncated" if reply.truncated else "done"
    reply = reply or Reply("")
    messages = (*task.messages, Message("assistant", (reply.text,), truncated=reply.truncated))
    total = reply.reward or 0.0
    return _TextOnlyTrajectory(
        task.id, messages, status, reply.rewards, total, reply.verdict, metrics=reply.metrics
    )


class ReplyCache:
    """Each reply is written as it comes, so that a stopped evaluation does not ask again."""

    def __init__(self, file: BinaryIO, model_stamp: str, reads_gold: bool) -> None:
        """`model_stamp` is as in `EvalTarget`, and `reads_gold` as in `EnvOptions`."""
        self._file, self._model_stamp, self._reads_gold = file, model_stamp, reads_gold
        self._replies: dict[str, Reply] = {}
        self._model = fingerprint(model_stamp)[:8]
        file.seek(0)
        whole = 0
        for line in file:
            try:
                entry = json.loads(line if line.endswith(b"\n") else b"")
                if entry == _FINISHED:
                    self._replies.clear()
                elif entry.get("model") == self._model:
                    self._replies[entry["key"]] = Reply(**entry["reply"])
            except (ValueError, KeyError, TypeError, AttributeError):
                break  # a kill left half a line; what is cut here is asked again
            whole += len(line)
        file.truncate(whole)

    def __len__(self) -> int:
        return len(self._replies)

    def get(self, task: Task, sample: int) -> Reply | None:
        return self._replies.get(self._key(task, sample)) if self._replies else None

    def add(self, task: Task, sample: int, reply: Reply) -> None:
        key = self._key(task, sample)
        self._write({"id": task.id, "model": self._model, "key": key, "reply": asdict(reply)})

    def finish(self) -> None:
        """Nothing tells whether a served model has changed, so its replies serve no later start."""
        if not self._model_stamp:
            self._write(_FINISHED)

    def _write(self, entry: Mapping[str, object]) -> None:
        self._file.write(f"{json.dumps(entry)}\n".encode())
        self._file.flush()

    def _key(self, task: Task, sample: int) -> str:
        """All that the episode depends on."""
        messages = [(message.role, message.parts) for message in task.messages]
        gold = (task.answer, task.options, task.metadata) if self._reads_gold else ()
        return fingerprint(self._model_stamp, task.id, sample, messages, task.template, gold)
