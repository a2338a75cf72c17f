"""Rewards for untrained models."""

import time
import zlib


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
