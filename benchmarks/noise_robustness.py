"""Trains whisper-tiny with and without noise, and scores both on other speakers, clean and at 0 dB.

The folder has train.jsonl, dev.jsonl and test.jsonl, as accented_sentences.py writes them. It
prints each `omni-rl` command that it runs, and then the WER at 0 dB as adaptation.py counts it.
The same command continues where it stopped.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.adaptation import as_sentence, count_errors, read_rows
from omni_rl.scoring.statistics import difference_interval, ratio

STEPS = {"grpo": 100, "sft": 120}
NOISE = ("data.augment=[noise]", "data.augment.noise.snr=[-5,10]")


def omni_rl(*words: object) -> None:
    print("omni-rl", shlex.join(map(str, words)), flush=True)
    subprocess.run([sys.executable, "-m", "omni_rl", *map(str, words)], check=True)


def print_capped(*evaluations: Path) -> None:
    """No clip counts over 100%, so that a few replies that loop do not decide it."""
    counts = []
    for folder in evaluations:
        rows = sorted(json.loads((folder / "predictions.json").read_text()), key=lambda r: r["id"])
        texts = [row["snr_0_output"] for row in rows]
        counts.append(count_errors([{"text": r["answer"]} for r in rows], texts)[:, :2].tolist())
    plain, noise = counts
    low, high = difference_interval(plain, noise, [row["speaker"] for row in rows])
    print(f"Capped at 0 dB: {ratio(plain):.1%} to {ratio(noise):.1%} ({low:+.1%} to {high:+.1%})")


def in_sentence_case(manifest: Path, to: Path) -> Path:
    rows = (row | {"text": as_sentence(row["text"])} for row in read_rows(manifest))
    to.parent.mkdir(parents=True, exist_ok=True)
    to.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return to


def measure(data: Path, out: Path, algo: str, split: str) -> None:
    rows = data / "train.jsonl"
    if algo == "sft":
        rows = in_sentence_case(rows, out / "cased.jsonl")
    training = ["recipe=asr_whisper", f"algo={algo}", f"data.path={rows}"]
    training += ["data.validation_size=0", f"run.steps={STEPS[algo]}"]
    scoring = ["eval", "recipe=asr_whisper", f"data.path={data / f'{split}.jsonl'}", "eval.snr=[0]"]
    scoring += ["eval.silent=false"]  # which turns off both controls
    evaluations = []
    for name, words in {"plain": (), "noise": NOISE}.items():
        omni_rl(*training, *words, f"run.dir={(run := out / f'{algo}-{name}')}")
        evaluations.append(out / f"{run.name}-{split}")
        omni_rl(*scoring, f"model.path={run}", f"run.dir={evaluations[-1]}")
    omni_rl("report", *evaluations, f"to={out / f'{algo}-{split}.html'}")
    print_capped(*evaluations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--algos", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--score-on", choices=["dev", "test"], default="test")
    given = parser.parse_args()
    for each in given.algos:
        measure(given.data, given.out, each, given.score_on)
