"""Finding the processes that a test has started, wherever they have been re-parented."""

import os
import time
from contextlib import suppress

import psutil

MARK = "OMNI_RL_TEST_MARK"


def marked(mark):
    """Ray's workers overwrite their environment with their title, so descendants count too."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(MARK) == mark:
                found |= {process, *process.children(recursive=True)}
    return [process for process in found if is_alive(process)]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"After {seconds} s, still waiting for {what()}"
        time.sleep(0.05)


def assert_none_left(mark, seen=()):
    """`seen` are processes found earlier, whose marked ancestors may have gone since."""

    def left():
        return [process for process in {*marked(mark), *seen} if is_alive(process)]

    wait_until(lambda: not left(), 20, lambda: f"the end of {left()}")
