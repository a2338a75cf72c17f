"""Time and peak memory of `omni-rl check` as the data grows.

python benchmarks/check_scaling.py [ROWS ...]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from omni_rl.media.audio import wav_bytes

CLIPS = 1000  # half a second each


def write_data(folder: Path, rows: int) -> Path:
    """Each row has its own path, so its clip is decoded afresh. Hard links save the disk."""
    rng = np.random.default_rng(0)
    with (folder / "questions.jsonl").open("w") as table:
        for number in range(rows):
            clip = folder / f"{number}.wav"
            if number < CLIPS:
                clip.write_bytes(wav_bytes(rng.uniform(-0.5, 0.5, 8000)))
            else:
                clip.hardlink_to(folder / f"{number % CLIPS}.wav")
            options = ["one", "two", "three", "four"]
            row = {"id": number, "audio": clip.name, "question": f"What is in clip {number}?"}
            print(
                json.dumps({**row, "choices": options, "answer": options[number % 4]}), file=table
            )
    return folder / "questions.jsonl"


def measure(table: Path) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes of the whole command."""
    words = ["check", "model=tiny_omni", "data=mcq", f"data.path={table}"]
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "omni_rl", *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("check failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.monotonic() - start, usage.ru_utime + usage.ru_stime, peak / 1e6


def main() -> None:
    print("| Rows | Wall time | CPU time | Peak memory |\n|---|---|---|---|")
    for rows in [int(word) for word in sys.argv[1:]] or [20_000, 200_000]:
        with tempfile.TemporaryDirectory() as folder:
            wall, cpu, peak = measure(write_data(Path(folder), rows))
        print(f"| {rows:,} | {wall:.0f} s | {cpu:.0f} s | {peak:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
