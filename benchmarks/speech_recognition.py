"""Trains recipe=asr_whisper, and prints the speech recognition tables of docs/results.md.

python benchmarks/speech_recognition.py DIGIT_STRINGS_FOLDER RUNS_FOLDER

benchmarks/spoken_digits.py builds the first folder. Every model is transcribed by stock
transformers, at its 30 s window. Runs and transcripts that are in RUNS_FOLDER already are reused.
"""

import argparse
import json
import re
import resource
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jiwer
import numpy as np
import soundfile
import torch
from numpy.typing import NDArray
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from omni_rl.scoring.normalizers import fold
from omni_rl.scoring.statistics import difference_interval

BASE = "openai/whisper-tiny"
RATE = 16000  # Hz
SEEDS = (0, 1, 2)
SFT_STEPS = 100  # these take about the CPU time of the recipe's GRPO steps

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
TEENS = ("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen")
TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
HOMOPHONES = {"oh": 0, "o": 0, "won": 1, "to": 2, "too": 2, "for": 4, "fore": 4, "ate": 8}
VALUES = {
    **{word: value for value, word in enumerate((*DIGITS, "ten", "eleven", "twelve", *TEENS))},
    **{word: 20 + 10 * place for place, word in enumerate(TENS)},
    **HOMOPHONES,
}
# How the forced choice writes the digits that it has picked, before it picks the next.
STYLES = {
    "numerals": [f" {digit}," for digit in range(10)],
    "words": [f" {word}," for word in DIGITS],
    "bare words": [f" {word}" for word in DIGITS],
}


class Clip(NamedTuple):
    samples: NDArray[np.float32]
    text: str


def read_clips(manifest: Path) -> list[Clip]:
    rows = map(json.loads, manifest.read_text().splitlines())
    return [
        Clip(
            soundfile.read(manifest.parent / row["audio_filepath"], dtype="float32")[0], row["text"]
        )
        for row in rows
    ]


def blind(text: str) -> str:
    """Numerals, number words and their homophones become single digits. Other words stay."""
    words, result = re.findall(r"\d|[^\W\d]+", text.lower().replace("'", "")), []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word in TENS and following in DIGITS[1:]:
            result.append(str(VALUES[word] // 10))  # "twenty one" is 2 1, not 2 0 1
        else:
            result += list(str(VALUES[word])) if word in VALUES else [word]
    return " ".join(result)


def count_edits(
    clips: Sequence[Clip], texts: Sequence[str], normalize: Callable[[str], str] = blind
) -> list[dict[str, float]]:
    counts = []
    for clip, text in zip(clips, texts, strict=True):
        found = jiwer.process_words(normalize(clip.text), normalize(text))
        edits = found.substitutions + found.deletions + found.insertions
        counts.append({"edits": float(edits), "words": float(len(found.references[0]))})
    return counts


def wer(
    clips: Sequence[Clip], texts: Sequence[str], normalize: Callable[[str], str] = blind
) -> float:
    """The corpus rate, in percent."""
    return 100 * jiwer.wer([normalize(clip.text) for clip in clips], list(map(normalize, texts)))


def gain(clips: Sequence[Clip], before: Sequence[str], after: Sequence[str]) -> str:
    """Points of spelling-blind WER, with the 95% interval for these two speakers' other clips."""
    old, new = (
        [(each["edits"], each["words"]) for each in count_edits(clips, texts)]
        for texts in (before, after)
    )
    low, high = (100 * end for end in difference_interval(new, old, range(len(clips))))
    return f"{wer(clips, before) - wer(clips, after):.1f} ({low:.1f} to {high:.1f})"


class StockWhisper:
    def __init__(self, path: str | Path) -> None:
        self.processor = WhisperProcessor.from_pretrained(path)
        self.model = WhisperForConditionalGeneration.from_pretrained(path)

    def features(self, samples: NDArray[np.float32]) -> torch.Tensor:
        return self.processor(samples, sampling_rate=RATE, return_tensors="pt").input_features

    def transcribe(self, samples: NDArray[np.float32]) -> str:
        ids = self.model.generate(self.features(samples), language="en", task="transcribe")
        return self.processor.batch_decode(ids, skip_special_tokens=True)[0].strip()

    @torch.no_grad()
    def choose_digits(self, heard: Any, count: int) -> dict[str, str]:
        """For each style, the likeliest of the ten digits at each of `count` places."""
        encode = partial(self.processor.tokenizer.encode, add_special_tokens=False)
        prompt = encode("<|startoftranscript|><|en|><|transcribe|><|notimestamps|>")
        spellings = [
            [ids[0] for each in (digit, word, word.title()) if len(ids := encode(f" {each}")) == 1]
            for digit, word in enumerate(DIGITS)
        ]
        chosen = {}
        for style, written in STYLES.items():
            new, cache, digits = prompt, None, []
            for _ in range(count):
                out = self.model(
                    encoder_outputs=heard,
                    decoder_input_ids=torch.tensor([new]),
                    past_key_values=cache,
                )
                scores = [out.logits[0, -1, ids].logsumexp(0) for ids in spellings]
                digits.append(int(torch.stack(scores).argmax()))
                new, cache = encode(written[digits[-1]]), out.past_key_values
            chosen[style] = " ".join(map(str, digits))
        return chosen


def transcribe(path: str | Path, clips: Sequence[Clip]) -> list[str]:
    model = StockWhisper(path)
    return [model.transcribe(clip.samples) for clip in clips]


def transcribe_silence(path: str | Path, clips: Sequence[Clip]) -> list[str]:
    # Whisper pads a clip to 30 s with zeros, so silent clips of every length are one input.
    return [StockWhisper(path).transcribe(np.zeros(RATE, np.float32))] * len(clips)


def base_transcripts(clips: Sequence[Clip]) -> dict[str, list[str]]:
    """The base model's own, and its forced choice in the style that scores best on these clips."""
    base, texts, chosen = StockWhisper(BASE), [], []
    # The encoder is most of the cost, so the forced choice reuses what it gave `generate`.
    heard: list[Any] = []
    base.model.get_encoder().register_forward_hook(lambda _, inputs, output: heard.append(output))
    for clip in clips:
        heard.clear()
        texts.append(base.transcribe(clip.samples))
        chosen.append(base.choose_digits(heard[0], len(clip.text.split())))
    styles = ([each[style] for each in chosen] for style in STYLES)
    return {"base": texts, "forced-choice": min(styles, key=partial(wer, clips))}


def train(manifest: Path, run: Path, *words: str) -> float:
    """Runs the recipe, and returns its CPU seconds, with start-up, validation and export."""
    command = [sys.executable, "-m", "omni_rl", "recipe=asr_whisper", f"data.path={manifest}"]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([*command, f"run.dir={run}", *words], stdout=sys.stderr, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def cached(file: Path, compute: Callable[[], Any]) -> Any:
    if not file.exists():
        result = compute()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(result, indent=1))
    return json.loads(file.read_text())


def print_tables(
    clips: Sequence[Clip], texts: Mapping[str, Sequence[str]], seconds: Mapping[str, float]
) -> None:
    print("| Model | WER, blind to spelling | Strict WER | CPU seconds |\n|---|---|---|---|")
    for name, each in texts.items():
        cost = f"{seconds[name]:.0f}" if name in seconds else ""
        print(f"| {name} | {wer(clips, each):.1f} | {wer(clips, each, fold):.1f} | {cost} |")
    print("\n| Run | GRPO over the base | GRPO over the forced choice | SFT over GRPO |")
    print("|---|---|---|---|")
    for name in (f"grpo-{seed}" for seed in SEEDS):
        pairs = (("base", name), ("forced-choice", name), (name, "sft"))
        cells = (gain(clips, texts[before], texts[after]) for before, after in pairs)
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder with train.jsonl and the others")
    parser.add_argument("runs", type=Path, help="where runs and transcripts are kept")
    parser.add_argument("--split", choices=("dev", "test"), default="test", help="to score (test)")
    parser.add_argument("--sft-steps", type=int, default=SFT_STEPS, help=f"({SFT_STEPS})")
    options = parser.parse_args()
    clips, runs = read_clips(options.data / f"{options.split}.jsonl"), options.runs

    settings = {f"grpo-{seed}": [f"run.seed={seed}"] for seed in SEEDS}
    # SFT validates as many times as GRPO does, so that the two have the same overhead.
    steps = options.sft_steps
    settings["sft"] = ["algo=sft", f"run.steps={steps}", f"run.eval_every={(steps + 1) // 2}"]
    seconds = {
        name: cached(
            runs / "cpu-seconds" / f"{name}.json",
            partial(train, options.data / "train.jsonl", runs / name, *words),
        )
        for name, words in settings.items()
    }
    jobs = {
        **{name: partial(transcribe, runs / name / "model") for name in settings},
        "grpo-0-in-silence": partial(transcribe_silence, runs / "grpo-0" / "model"),
    }
    texts = cached(runs / options.split / "base.json", partial(base_transcripts, clips))
    for name, job in jobs.items():
        texts[name] = cached(runs / options.split / f"{name}.json", partial(job, clips))
    print_tables(clips, texts, seconds)


if __name__ == "__main__":
    main()
