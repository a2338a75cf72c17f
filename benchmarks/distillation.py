"""Distils a tiny teacher that reads a digit's word into a tiny student that hears it.

python benchmarks/distillation.py SPOKEN_DIGITS_FOLDER OUT_FOLDER [--seed N] [--score-on dev]
"""

import argparse
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import omni_rl
from omni_rl import Splits, Task
from omni_rl.algos.distill import DistillOptions
from omni_rl.data.sets.audiomcq import AudioMcqOptions
from omni_rl.engine.report.page import report
from omni_rl.models.families.tiny import build_tiny

HELD_OUT = 300  # rows, for dev and again for test
WARM_ACCURACY = 0.45  # on dev, at which the student's SFT ends
SHORT = "sampler.max_new_tokens=16"
SHARED = [SHORT, "algo.prompts_per_step=16", "optim.betas=[0.9,0.98]", "run.eval_at_start=false"]
SHARED += ["run.eval_every=0", "run.save_every=0", f"data.validation_size={HELD_OUT}"]


def split_rows(folder: Path) -> dict[str, list[Task]]:
    """In these rows, what is said is the answer itself."""
    rows = AudioMcqOptions(path=str(folder)).build().train
    tasks = [replace(task, metadata={"transcript": task.answer}) for task in rows]
    random.Random(0).shuffle(tasks)
    ends = {"dev": (0, HELD_OUT), "test": (HELD_OUT, 2 * HELD_OUT), "train": (2 * HELD_OUT, None)}
    return {name: tasks[start:end] for name, (start, end) in ends.items()}


def sft(base: Path, folder: Path, data: Splits, seed: int, accuracy: float, every: int) -> Path:
    """Trains until validation reaches `accuracy`."""
    words = ["algo=sft", f"model.path={base}", f"run.dir={folder}", f"run.seed={seed}", *SHARED]
    words += ["run.text_only=true"]  # the teacher only reads
    for steps in range(every, 2000, every):
        run = omni_rl.train(*words, "optim.lr=1e-3", f"run.steps={steps}", data=data)
        if run.metrics[-1]["val/accuracy"] >= accuracy:
            return folder / "model"
    raise SystemExit(f"{folder} did not reach {accuracy:.0%}.")


def distil(
    digits: Path, out: Path, seed: int, score_on: str = "test"
) -> dict[str, omni_rl.EvalResult]:
    heard = split_rows(digits)
    as_read = DistillOptions(teacher={"path": "unused"}).as_read

    def read(tasks: Sequence[Task]) -> list[Task]:
        return [replace(task, messages=tuple(as_read(task))) for task in tasks]

    texts = [
        t
        for task in read(heard["train"][:200])
        for t in (task.messages[0].text, task.demonstration)
    ]
    build_tiny("qwen2_5_omni", base := out / "base", seed, texts)
    speech = Splits(heard["train"], {"dev": heard["dev"]})
    text = Splits(read(heard["train"]), {"dev": read(heard["dev"])})
    teacher = sft(base, out / "teacher", text, seed, accuracy=0.99, every=100)
    student = sft(base, out / "student", speech, seed, WARM_ACCURACY, every=25)
    words = ["algo=distill", f"algo.teacher.path={teacher}", f"model.path={student}", *SHARED]
    words += ["optim.lr=2e-4", "optim.schedule=linear", "run.steps=150", f"run.seed={seed}"]
    distilled = omni_rl.train(*words, f"run.dir={out / 'distill'}", data=speech).model
    cases = {"teacher": teacher, "before": student, "after": distilled}
    return {
        name: omni_rl.evaluate(
            f"model.path={model}",
            SHORT,
            "eval.trained_rows=true",  # the clips are new, but a transcript may be a trained one
            f"run.dir={out / score_on / name}",
            data=read(heard[score_on]) if name == "teacher" else heard[score_on],
        )
        for name, model in cases.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("digits", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--score-on", choices=["dev", "test"], default="test")
    given = parser.parse_args()
    results = distil(given.digits, given.out, given.seed, given.score_on)
    folders = [str(results[name].dir) for name in ("before", "after", "teacher")]
    report([*folders, f"to={given.out / 'report.html'}"])


if __name__ == "__main__":
    main()
