"""Rewards for untrained models."""

import time
import zlib
from pathlib import Path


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
