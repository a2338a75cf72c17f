"""Trains recipe=asr_whisper, and prints the speech recognition table of docs/results.md.

python benchmarks/speech_recognition.py DATA_FOLDER RUN_FOLDER [KEY=VALUE ...]

DATA_FOLDER has train.jsonl, dev.jsonl and test.jsonl, whose rows have `id`, `audio_filepath`,
`text` and `speaker`. Stock transformers transcribes, and jiwer counts the errors.
"""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jiwer
import soundfile
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from omni_rl.config import compose
from omni_rl.engine.dataset.splits import open_splits
from omni_rl.scoring.statistics import difference_interval, ratio
from omni_rl.scoring.transcripts import fold

BASE = "openai/whisper-tiny"
RATE = 16000  # Hz
BATCH = 4

Row = dict[str, Any]


def read_rows(manifest: Path) -> list[Row]:
    """Each with its `samples`."""
    rows = map(json.loads, manifest.read_text().splitlines())
    return [r | {"samples": soundfile.read(manifest.parent / r["audio_filepath"])[0]} for r in rows]


def errors(path: str | Path, rows: Sequence[Row], **settings: Any) -> list[tuple[int, int]]:
    """The edits and the reference's words of each row, by the model at `path`."""
    processor = WhisperProcessor.from_pretrained(path)
    model = WhisperForConditionalGeneration.from_pretrained(path)
    texts = []
    for start in range(0, len(rows), BATCH):
        clips = [row["samples"] for row in rows[start : start + BATCH]]
        features = processor(clips, sampling_rate=RATE, return_tensors="pt").input_features
        texts += processor.batch_decode(model.generate(features, **settings), True)
    found = (
        jiwer.process_words(fold(r["text"]), fold(t)) for r, t in zip(rows, texts, strict=True)
    )
    return [(f.substitutions + f.deletions + f.insertions, len(f.references[0])) for f in found]


def main(data: Path, run: Path, words: Sequence[str]) -> None:
    words = ["recipe=asr_whisper", f"data.path={data}", f"run.dir={run}", *words]
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "omni_rl", *words], stdout=sys.stderr, check=True)
    print(f"The run took {time.monotonic() - started:.0f} s.", flush=True)

    [tasks] = open_splits(compose("train", words).data).validation.values()
    ids = {task.id for task in tasks}
    held = [row for row in read_rows(data / "dev.jsonl") if row["id"] in ids]
    test = read_rows(data / "test.jsonl")
    first = json.loads((run / "start.json").read_text())
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    print(f"| Model | Validation, {len(held)} clips | By stock transformers | Test |")
    print("|---|---|---|---|")
    tested = []
    for path, logged, settings in ((BASE, first, {"language": "en"}), (run / "model", last, {})):
        tested.append(errors(path, test, **settings))
        rates = logged["val/wer"], ratio(errors(path, held, **settings)), ratio(tested[-1])
        print(f"| {path} | {' | '.join(f'{100 * rate:.1f}' for rate in rates)} |", flush=True)
    low, high = difference_interval(*tested, [row["speaker"] for row in test])
    change = ratio(tested[1]) - ratio(tested[0])
    print(
        f"\nTest: {100 * change:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f})"
    )


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
