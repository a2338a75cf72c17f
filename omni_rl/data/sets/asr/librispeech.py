"""LibriSpeech: `split/speaker/chapter/` holds clips and a `.trans.txt` of `id TEXT` lines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from omni_rl.core.errors import BadRowError
from omni_rl.data.sets.asr.corpus import Corpus, by_folder, several_files, split_key
from omni_rl.data.tables.rows import Record, Table


def transcripts(files: Iterable[Path]) -> Iterator[Path]:
    return (file for file in files if file.name.lower().endswith(".trans.txt"))


def find(files: Sequence[Path], root: Path) -> list[Path]:
    """The splits' folders, or `root` if it is one split or a part of one."""
    folders = {file.parent.parent.parent for file in transcripts(files)}
    return sorted(folders) if all(root in folder.parents for folder in folders) else [root]


def read(folder: Path, corpus: Corpus) -> Table:
    return corpus.table(folder, _utterances(folder, corpus), corpus.root)


def _utterances(split: Path, corpus: Corpus) -> Iterator[Record]:
    for folder, clips, others in by_folder(split):
        listed = set()
        for origin, line in (each for file in transcripts(others) for each in corpus.lines(file)):
            key, text = split_key(line)
            listed.add(key)
            # An absent clip is reported only when it is needed: `score` does without.
            found = clips.get(key, [folder / f"{key}.flac"])
            cells = {"id": key, "audio": corpus.name(found[0]), "text": text}
            cells |= zip(("speaker", "chapter"), key.split("-"), strict=False)
            yield origin, several_files(found) if len(found) > 1 else cells
        for key, found in clips.items():
            if key not in listed:
                yield corpus.name(found[0]), BadRowError("no .trans.txt beside it has its id.")
