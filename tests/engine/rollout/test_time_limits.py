import asyncio
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from omni_rl import Group, OmniError, Task, Trajectory
from omni_rl.config.function_reward import options_for_function
from tests.support.rewards import scored


async def judge(task, trajectory):
    await asyncio.sleep(0.001)
    if task.id == "blocks":
        time.sleep(5)
    if task.id == "waits":
        await asyncio.sleep(5)
    if task.id == "in a thread":
        await asyncio.to_thread(time.sleep, 5)
    return await asyncio.to_thread(float, "0.5")


def judged(function, ids="a", **options):
    options = options_for_function(function)(**{"timeout": 0.2, "on_error": "skip"} | options)
    return scored({"r": options}, [Group(Task(id, ()), (Trajectory(id, ()),)) for id in ids])


@pytest.mark.parametrize("hang", ["blocks", "waits", "in a thread"])
def test_an_async_reward_that_hangs_fails_its_own_episode(hang):
    started, threads = time.monotonic(), set(threading.enumerate())
    hung, answered = judged(judge, [hang, "answers"])
    assert all(thread.daemon for thread in set(threading.enumerate()) - threads)
    assert hung.status == "failed" and "no result in 0.2 s" in hung.error
    assert answered.reward == 0.5 and time.monotonic() - started < 4


def test_a_reward_that_stops_the_run_is_waited_for_once():
    started = time.monotonic()
    with pytest.raises(OmniError, match=r"no result in 0\.2 s"):
        judged(judge, ["blocks"] * 30, on_error="error")
    assert time.monotonic() - started < 4


def test_hung_threads_give_up_their_places():
    # A busy machine needs time to start 41 threads, and the hung ones still outlast the limit.
    assert judged(judge, [*["in a thread"] * 40, "answers"], timeout=2)[-1].reward == 0.5


def waits_for_its_pool(task, trajectory):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(time.sleep, 3).result()


def retries_for_ever(task, trajectory):
    while True:
        try:
            time.sleep(60)
        except BaseException:
            time.sleep(1)


def gives_zero_instead(task, trajectory):
    try:
        time.sleep(60)
    except BaseException:
        return 0.0


async def is_cancelled(task, trajectory):
    (request := asyncio.ensure_future(asyncio.sleep(9))).cancel()
    await request


def hangs_in_its_own_loop(task, trajectory):
    return asyncio.run(asyncio.sleep(60))


def exits(task, trajectory):
    sys.exit(0)


async def exits_later(task, trajectory):
    await asyncio.sleep(0)
    sys.exit(0)


def has_its_own_timeout(task, trajectory):
    raise TimeoutError("the judge did not connect")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (waits_for_its_pool, "no result in 0.2 s"),
        (retries_for_ever, "no result in 0.2 s"),
        (gives_zero_instead, "no result in 0.2 s"),
        (hangs_in_its_own_loop, "no result in 0.2 s"),
        (is_cancelled, "CancelledError"),
        (exits, "sys.exit(0)"),
        (exits_later, "sys.exit(0)"),
        (has_its_own_timeout, "the judge did not connect"),
    ],
)
def test_a_failure_is_reported_as_what_it_is(function, cause):
    started, handler = time.monotonic(), signal.getsignal(signal.SIGALRM)
    (episode,) = judged(function)
    assert episode.status == "failed" and cause in episode.error
    assert time.monotonic() - started < 2.9 and signal.getsignal(signal.SIGALRM) is handler


@pytest.mark.parametrize("queue", ["its own slots", "threads"])
def test_waiting_for_a_slot_is_no_timeout(queue):
    slots = asyncio.Semaphore(2)

    async def queued(task, trajectory):
        if queue == "threads":
            return await asyncio.to_thread(time.sleep, 0.1) or 1
        async with slots:
            return await asyncio.sleep(0.03, 1)

    assert {episode.reward for episode in judged(queued, "a" * 64, timeout=0.5)} == {1}


def test_time_that_other_calls_take_does_not_count():
    async def computes(task, trajectory):
        time.sleep(0.1)
        return await asyncio.sleep(0.01, 1)

    assert {episode.reward for episode in judged(computes, "a" * 8, timeout=0.5)} == {1}


def test_a_verifier_may_set_its_own_alarm_and_the_next_call_is_still_limited():
    def verifies(task, trajectory):
        if task.id == "hangs":
            time.sleep(5)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.alarm(5)
        signal.alarm(0)
        return 1

    verified, hung = judged(verifies, ["a", "hangs"])
    assert verified.reward == 1 and "no result in 0.2 s" in hung.error
