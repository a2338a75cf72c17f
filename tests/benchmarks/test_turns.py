import asyncio
import subprocess
import sys
import time

import pytest

from benchmarks.step.turns import Turn, Usage, take_turns

SPIN = "import time\nwhile time.process_time() < 0.3: pass"


def test_processes_never_run_together_and_are_charged_all_their_work():
    async def both():
        turn = Turn(asyncio.Lock(), 0.05)
        processes = [subprocess.Popen([sys.executable, "-c", SPIN]) for _ in range(2)]
        return await asyncio.gather(*(take_turns(process, turn) for process in processes))

    start = time.perf_counter()
    one, other = asyncio.run(both())
    assert min(each.seconds(start, time.perf_counter()) for each in (one, other)) > 0.25
    assert not any(one.seconds(*turn) for turn in other.turns)
    assert other.turns[0] < one.turns[1]


def test_only_a_process_s_own_turns_count():
    assert Usage([(0, 1), (3, 4), (6, 7)], 0).seconds(0.5, 6.2) == pytest.approx(1.7)
