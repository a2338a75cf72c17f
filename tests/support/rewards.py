"""Rewards for untrained models."""

import asyncio
import os
import signal
import subprocess
import time
import zlib
from pathlib import Path

from omni_rl.engine.rollout.event_loop import EventLoop
from omni_rl.engine.rollout.rewards import RewardScorer

FAULT = "OMNI_RL_TEST_FAULT"


def varied(task, trajectory):
    """A number from 0 to 1 that follows from the reply."""
    return zlib.crc32(trajectory.response.encode()) % 100 / 100


def faulty(task, trajectory, *, fault="raise", share=1.0):
    """`varied`, but failing for `share` of the replies."""
    value = varied(task, trajectory)
    if value >= share:
        return value
    if fault == "hang":
        time.sleep(60)
    if fault == "raise":
        raise KeyError("no such judge")
    return float(fault)


def paced(task, trajectory, *, gate=""):
    """`varied`, but slow for as long as the file `gate` exists, so that a signal finds a run."""
    if Path(gate).is_file():
        time.sleep(0.25)
    return varied(task, trajectory)


async def uneven(task, trajectory):
    """`varied`, but late for every third task, which later ones then overtake."""
    await asyncio.sleep(0.02 * (_number(task) % 3 == 0))
    return varied(task, trajectory)


def troubled(task, trajectory):
    """`varied`, but for the tasks from FIRST to LAST if $OMNI_RL_TEST_FAULT is "KIND FIRST LAST".

    The fault is no option, so the same command resumes without it.
    """
    value = varied(task, trajectory)
    kind, first, last = os.environ.get(FAULT, "none 1 0").split()
    if not (task.id.startswith("train") and int(first) <= _number(task) <= int(last)):
        return value
    if kind == "hang":
        subprocess.run(["sleep", "600"])
    if kind == "ctrl-c":  # a terminal sends it to the whole group, which this process must lead
        del os.environ[FAULT]
        os.killpg(os.getpid(), signal.SIGINT)
        return value
    if kind == "overflow":  # finite, but not in fp32
        return value * 1e45
    return faulty(task, trajectory, fault=kind)


def _number(task):
    return int(task.id.rpartition("-")[2])


def scored(options, groups):
    """The episodes of `groups`, with the rewards that `options` has by name."""
    with EventLoop() as loop, RewardScorer(loop) as rewards:
        rewards.choose(options)
        return [each for group in loop.run(rewards.score(groups)) for each in group.trajectories]
