"""Makes the manifests of docs/adapting.md from speechocean762: English read by Mandarin speakers.

git clone https://github.com/jimbozhang/speechocean762 CORPUS && git -C CORPUS checkout 613968e
python benchmarks/accented_sentences.py CORPUS DATA_FOLDER

The corpus is by Junbo Zhang and others (arXiv 2104.01378). No speaker is in two manifests, and no
sentence of train.jsonl is in another.
"""

import json
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

import soundfile

MAX_SECONDS = 6
DIGITS = {
    "OH",
    "ZERO",
    "ONE",
    "TWO",
    "THREE",
    "FOUR",
    "FIVE",
    "SIX",
    "SEVEN",
    "EIGHT",
    "NINE",
    "TEN",
}

Row = dict[str, str]


def by_speaker(corpus: Path, split: str) -> dict[str, list[Row]]:
    """In the order of their ids, without long clips and strings of digits."""
    texts, paths, speakers = (
        dict(line.split(maxsplit=1) for line in (corpus / split / name).read_text().splitlines())
        for name in ("text", "wav.scp", "utt2spk")
    )
    found: dict[str, list[Row]] = {speaker: [] for speaker in sorted(speakers.values())}
    for key, text in sorted(texts.items()):
        clip = (corpus / paths[key]).resolve()
        if soundfile.info(clip).duration <= MAX_SECONDS and not set(text.split()) <= DIGITS:
            row = {"id": key, "audio_filepath": str(clip), "text": text, "speaker": speakers[key]}
            found[speakers[key]].append(row)
    return found


def first(speakers: Mapping[str, list[Row]], count: int, used: Collection[str] = ()) -> list[Row]:
    """Each speaker's first clips whose sentence is not among `used`."""
    fresh = ([row for row in rows if row["text"] not in used] for rows in speakers.values())
    return [row for rows in fresh for row in rows[:count]]


def build(corpus: Path, folder: Path) -> None:
    speakers = by_speaker(corpus, "train")
    held = {name: speakers.pop(name) for name in list(speakers)[2::5]}
    train = first(speakers, 10)
    used = {row["text"] for row in train}
    splits = {"train": train, "dev": first(held, 6, used)}
    splits["test"] = first(by_speaker(corpus, "test"), 3, used)
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    build(Path(sys.argv[1]), Path(sys.argv[2]))
