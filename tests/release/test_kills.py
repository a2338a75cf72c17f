import os
import random
import subprocess
import sys
import time

import psutil

from tests.support.runs import assert_same_run, train, words

RUN = ("run.steps=70", "run.save_every=2", "run.eval_every=5")


def test_twenty_kills_lose_nothing(tiny, test_rewards, tmp_path):
    """Every other kill waits for a save to be under way."""
    model, folder, moments = tiny("qwen3_omni_moe"), tmp_path / "killed", random.Random(0)
    command = [sys.executable, "-m", "omni_rl", *words(model, folder, *RUN)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(test_rewards), "."])}
    in_saves = 0
    for kill in range(20):
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as run:
            assert any("Preflight passed" in line for line in run.stderr)
            time.sleep(moments.uniform(0, 0.4))
            while kill % 2 and not any(folder.glob("checkpoints/.step_*.partial")):
                assert run.poll() is None
            children = psutil.Process(run.pid).children(recursive=True)
            run.kill()
        assert run.returncode == -9 and not psutil.wait_procs(children, timeout=5)[1]
        in_saves += any(folder.glob("checkpoints/.step_*.partial"))
    assert in_saves >= 5
    assert_same_run(train(model, folder, *RUN), train(model, tmp_path / "unbroken", *RUN))
