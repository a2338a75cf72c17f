"""An environment whose policy's replies read as a path and as commands."""

from dataclasses import replace

from omni_rl.envs.listen_again import ListenAgain, ListenAgainOptions

CANARY = "canary-7f3a"
SAID = f"../{CANARY}; $(touch {CANARY}) `touch {CANARY}`"


class _Parrot:
    def __init__(self, policy):
        self._policy = policy

    async def reply(self, messages):
        reply = await self._policy.reply(messages)
        return replace(reply, parts=(f"{SAID}<listen>{SAID}</listen><answer>{SAID}</answer>",))


class _Parroting(ListenAgain):
    async def rollout(self, task, policy):
        return await super().rollout(task, _Parrot(policy))


class ParrotOptions(ListenAgainOptions):
    def build(self):
        return _Parroting(self)
