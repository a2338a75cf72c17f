"""Small data sets on disk."""

import json
import os

import numpy as np
import soundfile

from omni_rl.core.errors import BadRowError


def tone(hertz=440, seconds=0.1, rate=16_000):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype("f")


def write_clip(path, hertz=440, seconds=0.1):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, tone(hertz, seconds), 16_000)
    return path


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def question(number=0, **changes):
    row = {"id": f"q{number}", "audio": f"{number}.wav", "question": f"Question {number}?"}
    return {**row, "choices": ["dog", "cat", "owl"], "answer": "cat", **changes}


def write_questions(folder, rows):
    """A table, and a different tone for each file that it names."""
    for number, name in enumerate(dict.fromkeys(row["audio"] for row in rows)):
        write_clip(folder / name, 200 + 10 * number)
    return write_jsonl(folder / "questions.jsonl", rows)


def faults(tasks):
    """The message of each bad row."""
    found = []
    for index in range(len(tasks)):
        try:
            tasks[index]
        except BadRowError as error:
            found.append(str(error))
    return found


def rewrite(path, content):
    """Replace a file's bytes, and put its modification time back, as `rsync -t` or `cp -p` may."""
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
