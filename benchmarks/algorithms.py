"""Trains the demo's warm start with each algorithm, and prints the table of docs/results.md.

python benchmarks/algorithms.py DEMO_DIR data=audiomcq data.path=FOLDER
"""

import contextlib
import json
import sys
from pathlib import Path

from omni_rl.cli.main import main
from omni_rl.engine.report import paired_difference

ONLINE = ("grpo", "dapo", "dr_grpo", "gspo", "rloo", "cispo")
OFFLINE = ("mpo", "dpo")
TRAINING = (
    "run.steps=150",
    "algo.prompts_per_step=16",
    "optim.lr=2e-4",
    "optim.betas=[0.9,0.98]",
    "optim.schedule=linear",
    "run.eval_at_start=false",
    "run.eval_every=0",
)


def run(*words: str) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        if status := main(words):
            raise SystemExit(status)


def verdicts(model: Path, questions: list[str]) -> tuple[dict[str, bool], float]:
    """Greedy, on the held-out rows, and the accuracy in silence."""
    folder = model.parent / "eval"
    run("eval", f"model.path={model}", f"run.dir={folder}", *questions)
    rows = json.loads((folder / "predictions.json").read_text())
    silent = json.loads((folder / "eval.json").read_text())["silent_accuracy"]
    return {row["id"]: row["correct"] for row in rows}, silent


def compare(demo: Path, data: list[str]) -> None:
    warm, pairs = demo / "sft" / "model", demo / "algorithms" / "pairs.jsonl"
    questions = [*data, "data.validation_size=300", "sampler.max_new_tokens=16"]
    before, silent = verdicts(warm, questions)
    print("| `algo=` | Held-out accuracy | Silenced | Against the warm start |\n|---|---|---|---|")
    print(f"| (the warm start) | {sum(before.values()) / len(before):.1%} | {silent:.1%} | |")
    if not pairs.exists():
        run("pairs", f"model.path={warm}", f"to={pairs}", *questions)
    sources = {
        # With one update a step no ratio leaves 1, and the clipping rules would not differ.
        **dict.fromkeys(ONLINE, (*questions, "algo.updates_per_step=2")),
        **dict.fromkeys(OFFLINE, ("data=preference", f"data.path={pairs}")),
        "sft": questions,
    }
    for algo, source in sources.items():
        folder = demo / "algorithms" / algo
        run(f"algo={algo}", f"model.path={warm}", f"run.dir={folder}", *source, *TRAINING)
        after, silent = verdicts(folder / "model", questions)
        accuracy = sum(after.values()) / len(after)
        change = paired_difference(before, after)
        print(f"| `{algo}` | {accuracy:.1%} | {silent:.1%} | {change} |", flush=True)


if __name__ == "__main__":
    compare(Path(sys.argv[1]).resolve(), sys.argv[2:])
