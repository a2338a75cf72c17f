"""One question, one reply."""

from __future__ import annotations

from omni_rl.core.options import EnvOptions
from omni_rl.core.protocols import Env, Policy
from omni_rl.core.types import Task, Trajectory
from omni_rl.scoring.answers import is_correct


class SingleTurnOptions(EnvOptions):
    """The policy replies once to the task's messages."""

    reads_gold = False

    def build(self) -> Env:
        return SingleTurn()


class SingleTurn:
    async def rollout(self, task: Task, policy: Policy) -> Trajectory:
        reply = await policy.reply(task.messages)
        return Trajectory(
            task.id,
            (*task.messages, reply),
            status="truncated" if reply.truncated else "done",
            correct=is_correct(task, reply.text) if task.answer else None,
        )

    async def close(self) -> None:
        pass
