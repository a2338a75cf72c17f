"""A verifier that uses the policy as its judge."""

import asyncio
import socket

import aiohttp

from omni_rl import Message, Prompt, SamplingParams, Task, Turn
from omni_rl.agents.gym.policy_server import Conversation, PolicyServer
from omni_rl.engine.rollout.episodes import EpisodePolicy, TokenChat


class SaysItsSeed(TokenChat):
    def __init__(self):
        pass

    async def chat(self, messages, params):
        return Message("assistant", (str(params.seed),), Turn(Prompt((0,)), (1,), (0.0,), 1.0, 0))


async def seeds(episode_seed, *askers):
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/chat/completions"
    server = PolicyServer(listener, "key", reasoning_parser=False)
    await server.start()
    policy, found = EpisodePolicy(SaysItsSeed(), SamplingParams(4, 1.0, episode_seed)), []
    async with (
        server.expecting(Conversation(Task("task", ()), policy)) as user,
        aiohttp.ClientSession(headers={"Authorization": "Bearer key"}) as session,
    ):
        for asker in askers:
            body = {"messages": [{"role": "user", "content": asker}]}
            body["user"] = user if asker == "agent" else None
            async with session.post(url, json=body) as response:
                found.append((await response.json())["choices"][0]["message"]["content"])
    await server.close()
    return found


def test_a_judge_neither_moves_an_episode_s_seeds_nor_depends_on_them():
    first, verdict, second = asyncio.run(seeds(1, "agent", "judge", "agent"))
    assert asyncio.run(seeds(1, "agent", "agent")) == [first, second] and first != second
    same, other = asyncio.run(seeds(2, "judge", "another judge"))
    assert same == verdict != other
