import threading

import pytest

from omni_rl import OmniError
from omni_rl.loggers.wandb import BackgroundLogger


class Tracker:
    def __init__(self):
        self.steps = []

    def log(self, step, metrics, samples):
        if step == 2:
            raise ConnectionError("outage")
        self.steps.append(step)

    def close(self):
        self.steps.append("closed")


def test_a_hung_start_holds_up_neither_steps_nor_the_end():
    released = threading.Event()
    logger = BackgroundLogger(lambda: released.wait(20) and Tracker(), timeout=0.05, backlog=2)
    logger.log(1, {}, ())
    logger.log(2, {}, ())
    with pytest.raises(OmniError, match="step 3 was not sent"):
        logger.log(3, {}, ())
    with pytest.raises(OmniError, match="did not finish"):
        logger.close()
    released.set()


def test_a_failed_step_is_reported_and_later_ones_arrive():
    released, tracker = threading.Event(), Tracker()
    logger = BackgroundLogger(lambda: released.wait(20) and tracker, timeout=20)
    for step in (1, 2, 3):
        logger.log(step, {}, ())
    released.set()
    with pytest.raises(ConnectionError):
        logger.close()
    assert tracker.steps == [1, 3, "closed"]
