"""Seconds until step 1 has trained on a large table, and until a resume has trained step 2.

python benchmarks/start_up.py [--rows N] [PYTHON ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from check_scaling import write_data

WORDS = ["model=tiny_omni", "data=mcq", "data.validation_size=4", "run.eval_at_start=false"]
WORDS += ["algo.prompts_per_step=1", "sampler.max_new_tokens=2", "run.export=false"]


def measure(python: Path, table: Path, folder: Path, step: int) -> tuple[float, float]:
    """Also the peak of all its processes, in megabytes, with shared pages counted once."""
    words = [*WORDS, f"data.path={table}", f"run.dir={folder}/run", f"run.steps={step}"]
    metrics, start, peak = folder / "run/metrics.jsonl", time.monotonic(), 0
    process = psutil.Popen(
        [python.absolute(), "-m", "omni_rl", *words],
        cwd=folder,
        env={**os.environ, "XDG_CACHE_HOME": str(folder)},
        stderr=subprocess.DEVNULL,
    )
    while not (metrics.exists() and len(metrics.read_text().splitlines()) == step):
        if process.poll() is not None:
            sys.exit(f"The run with {python} failed.")
        with suppress(psutil.Error):
            family = (process, *process.children())
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
        time.sleep(0.25)
    seconds = time.monotonic() - start
    process.wait()
    return seconds, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    here = [Path(sys.executable)]
    parser.add_argument("pythons", nargs="*", type=Path, default=here, help="of each version")
    given = parser.parse_args()
    print("| Python | First start | Resume | Peak memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as data:
        table = write_data(Path(data), given.rows)
        for python in given.pythons:
            with tempfile.TemporaryDirectory() as folder:
                runs = [measure(python, table, Path(folder), step) for step in (1, 2)]
            (first, again), peaks = zip(*runs, strict=True)
            print(f"| {python} | {first:.0f} s | {again:.0f} s | {max(peaks):.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
