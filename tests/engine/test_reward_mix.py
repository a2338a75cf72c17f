import asyncio
import threading
import time

import pytest

from omni_rl import Task, Trajectory
from omni_rl.config.function_reward import options_for_function
from omni_rl.engine.event_loop import open_event_loop
from omni_rl.engine.reward_mix import RewardMix


async def judge(task, trajectory):
    await asyncio.sleep(0.001)
    if task.id == "blocks":
        time.sleep(5)
    if task.id == "waits":
        await asyncio.sleep(5)
    if task.id == "in a thread":
        await asyncio.to_thread(time.sleep, 5)
    return await asyncio.to_thread(float, "0.5")


@pytest.mark.parametrize("hang", ["blocks", "waits", "in a thread"])
def test_an_async_reward_that_hangs_fails_its_own_episode(hang):
    mix = RewardMix({"judge": options_for_function(judge)(timeout=0.2, on_error="skip")})

    async def score_in_turn():
        return [await mix.score(Task(id, ()), Trajectory(id, ())) for id in (hang, "answers")]

    started, threads = time.monotonic(), set(threading.enumerate())
    with open_event_loop() as loop:
        hung, answered = loop.run(score_in_turn())
    assert all(thread.daemon for thread in set(threading.enumerate()) - threads)
    assert hung.status == "failed" and "no result in 0.2 s" in hung.error
    assert answered.reward == 0.5 and time.monotonic() - started < 4
