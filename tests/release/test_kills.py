import json
import os
import random
import signal
import time
from statistics import median

from tests.support.commands import PATIENCE, command, finish, read_until, saved
from tests.support.processes import wait_until
from tests.support.runs import assert_same_run, lines, train, words

KILLS = 20
# A kill falls a few steps after the one before, and the run must outlast them all.
RUN = (f"run.steps={3 * KILLS + 10}", "run.save_every=2", "run.eval_every=5", "run.keep_last=999")


def logged_steps(run):
    """Of the whole lines. A kill may tear the last, which a resume cuts off."""
    path = run / "metrics.jsonl"
    whole = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line)["step"] for line in whole]


def freeze_while_writing(process, run, pattern):
    """Stop the process while a scratch folder of `pattern` holds a part of its weights."""

    def is_writing():
        try:
            return any(run.glob(f"{pattern}/**/*.safetensors"))
        except FileNotFoundError:  # renamed meanwhile
            return False

    deadline = time.monotonic() + PATIENCE
    while True:
        assert process.poll() is None and time.monotonic() < deadline
        if is_writing():
            process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED)
            if is_writing():
                return
            process.send_signal(signal.SIGCONT)
        time.sleep(0.0005)


def test_twenty_kills_lose_nothing(tiny, test_rewards, tmp_path):
    """They fall at random in start-up and in steps, in the middle of saves, and in the export."""
    model, run, chance = tiny("qwen3_omni_moe"), tmp_path / "killed", random.Random(0)
    unbroken = train(model, tmp_path / "unbroken", *RUN)
    seconds = median(line["time/step"] for line in lines(unbroken / "metrics.jsonl"))
    expected, before, given = saved(unbroken), {}, words(model, run, *RUN)

    def wait_for(moment, step, process):
        read_until(process, "Run folder" if moment == "start-up" else "Preflight passed")
        if moment == "export":
            return freeze_while_writing(process, run, ".model.partial")
        if moment != "start-up":
            wait_until(lambda: len(logged_steps(run)) >= step, PATIENCE, lambda: f"step {step}")
        if moment == "save":
            return freeze_while_writing(process, run, "checkpoints/.step_*.partial")
        return time.sleep(chance.uniform(0, 2 * seconds))

    moments = [("step", "save", "start-up", "step", "save")[kill % 5] for kill in range(KILLS)]
    for kill, moment in enumerate([*moments, "export"]):
        with command(given, test_rewards) as process:
            wait_for(moment, 3 * kill + chance.randrange(3), process)
            process.kill()
            finish(process, -signal.SIGKILL)
        now, steps = saved(run), logged_steps(run)
        assert before.items() <= now.items() <= expected.items(), (kill, moment)
        assert steps == list(range(1, len(steps) + 1)), (kill, moment)
        assert 0 <= len(steps) - max(now, default=0) <= 2, (kill, moment)
        before = now
    assert not (run / "model").exists()

    with command(given, test_rewards) as process:
        finish(process, 0)
    assert_same_run(run, unbroken)
    assert saved(run) == expected and not [*run.glob(".model*"), *run.glob("checkpoints/.*")]
