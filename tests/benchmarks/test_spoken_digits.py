import json

import numpy as np
import pytest
import soundfile

from benchmarks import spoken_digits as digits
from omni_rl.data.sets.asr.options import AsrOptions
from omni_rl.data.sets.audiomcq import AudioMcqOptions
from omni_rl.engine.dataset.splits import open_splits
from tests.support.tables import tone

SIZES = {"train": 8, "dev": 6, "test": 6}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Each digit is a tone of its own pitch and loudness. All speakers and takes share it."""
    folder = tmp_path_factory.mktemp("fsdd")
    (folder / "recordings").mkdir()
    for digit in range(10):
        clip = folder / f"{digit}.wav"
        soundfile.write(clip, tone(300 + 200 * digit, 0.3, 8000) / (1 + digit), 8000)
        for speaker in (*digits.TRAIN_SPEAKERS, *digits.HELD_OUT_SPEAKERS):
            for take in range(50):
                (folder / f"recordings/{digit}_{speaker}_{take}.wav").hardlink_to(clip)
    return folder


@pytest.fixture(scope="module")
def recordings(source):
    return digits.find_recordings(source)


def rows_of(folder, name):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("snr", [0, 10])
def test_the_noise_is_the_given_decibels_below_the_digits(recordings, tmp_path, snr):
    digits.build_strings(recordings, tmp_path / "clean", {"dev": 2}, snr=200)
    digits.build_strings(recordings, tmp_path / "noisy", {"dev": 2}, snr=snr)
    for row in rows_of(tmp_path / "noisy", "dev"):
        clean, rate = soundfile.read(tmp_path / "clean" / row["audio_filepath"])
        noise = soundfile.read(tmp_path / "noisy" / row["audio_filepath"])[0] - clean
        assert (rate, len(clean) / rate) == (16_000, row["duration"])
        spoken_samples = 0.3 * rate * len(row["text"].split())
        ratio = np.sum(clean**2) / spoken_samples / np.mean(noise**2)
        assert 10 * np.log10(ratio) == pytest.approx(snr, abs=0.3)
        first_digit = clean[1600 : 1600 + 4800]
        hertz = np.abs(np.fft.rfft(first_digit)).argmax() / 0.3
        assert hertz == pytest.approx(300 + 200 * int(row["text"][0]))


def test_no_speaker_or_recording_is_on_two_sides(recordings, tmp_path):
    digits.build_strings(recordings, tmp_path, {"train": 8, "dev": 30, "test": 30})
    train, dev, test = (rows_of(tmp_path, name) for name in SIZES)
    assert {row["speaker"] for row in train} == {"jackson", "lucas", "nicolas", "yweweler"}
    assert {row["speaker"] for row in dev + test} == {"george", "theo"}
    used = [{name for row in rows for name in row["recordings"]} for rows in (dev, test)]
    assert not used[0] & used[1]
    assert {len(row["text"].split()) for row in dev} == {3, 4, 5}
    splits = open_splits(AsrOptions(path=str(tmp_path)))
    assert [task.answer for task in splits.validation["dev"]] == [row["text"] for row in dev]


def test_the_seed_decides_every_byte(recordings, tmp_path):
    def built(name, seed):
        digits.build_strings(recordings, tmp_path / name, SIZES, seed=seed)
        return [file.read_bytes() for file in sorted((tmp_path / name).rglob("*.*"))]

    assert built("one", 0) == built("same", 0) != built("other", 1)


def test_the_questions_leave_out_the_first_five_takes(recordings, tmp_path):
    some = {key: path for key, path in recordings.items() if key[:2] == (7, "theo")}
    digits.build_questions(some, tmp_path)
    tasks = open_splits(AudioMcqOptions(path=str(tmp_path), validation_size=0)).train
    assert {task.id for task in tasks} == {f"7_theo_{take}" for take in range(5, 50)}
    assert {(task.answer, len(set(task.options))) for task in tasks} == {("seven", 4)}
    assert {task.options.index("seven") for task in tasks} == {0, 1, 2, 3}
