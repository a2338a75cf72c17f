import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from omni_rl.core.errors import UserError
from omni_rl.data.sets.audio_folder import AudioFolderOptions
from omni_rl.data.sets.audiomcq import AudioMcqOptions
from omni_rl.data.sets.avqa import AvqaOptions
from omni_rl.data.sets.benchmarks import MmauOptions
from omni_rl.data.sets.sounds import LABELS, SoundsOptions
from omni_rl.engine.dataset.splits import open_splits
from omni_rl.media.audio import load_audio, wav_bytes
from tests.support.tables import faults, question, tone, write_clip, write_jsonl


def write_shard(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


def test_audiomcq_reads_real_recordings(test_data):
    splits = open_splits(
        AudioMcqOptions(path=str(test_data / "spoken-digits"), validation_size=300)
    )
    held_out = splits.validation["validation"]
    assert (len(splits.train), len(held_out)) == (2400, 300)
    assert len({task.answer for task in held_out}) == 10
    assert 1600 < len(load_audio(held_out[0].media[0])) < 48_000


def test_a_partial_snapshot_is_reported_when_it_is_opened(tmp_path):
    options = AudioMcqOptions(path=str(tmp_path))
    with pytest.raises(UserError, match=r"no data\.jsonl"):
        open_splits(options)
    write_jsonl(tmp_path / "data.jsonl", [question(n) for n in range(3)])
    write_clip(tmp_path / "0.wav")
    with pytest.raises(UserError, match=r"(?s)data.jsonl, row 2 .*1\.wav.*2 of 3 rows"):
        open_splits(options)


def test_audiomcq_keeps_strong_rows_and_tells_its_sources_apart(tmp_path):
    marks = [("a", "strong"), ("b", "Strong"), ("c", "weak")]
    rows = [question(source_dataset=s, gemini_cot=s, **{"audio-contribution": m}) for s, m in marks]
    write_jsonl(tmp_path / "data.jsonl", rows)
    tasks = AudioMcqOptions(path=str(tmp_path), reasoning=True).build().train
    assert [task.id for task in tasks] == ["a/q0", "b/q0"]
    assert tasks[1].demonstration == "<think>b</think><answer>cat</answer>"


def test_an_open_split_holds_a_few_bytes_a_row(tmp_path):
    def held(count):
        write_jsonl(tmp_path / "data.jsonl", map(question, range(count)))
        tracemalloc.start()
        splits = open_splits(AudioMcqOptions(path=str(tmp_path), on_bad_row="skip"))
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert len(splits.train) == 0.95 * count
        return size

    held(20)  # imports and caches
    # pathlib interns names, and now and then Python rebuilds its whole table of interned strings.
    # That can spoil one measurement, while memory that is held by rows shows in both.
    assert (min(held(1100), held(1100)) - held(100)) / 1000 < 60


def test_avqa_takes_its_options_out_of_the_question(tmp_path):
    row = {"audio": {"bytes": wav_bytes(tone()), "path": None}, "file_name": "x.wav"}
    row["question"] = "What is in the video?\nChoices:\nA. a video game\nB. a bus"
    row["answer"] = "B. a bus"
    write_shard(tmp_path / "train/data-00000-of-00002.arrow", [row] * 3)
    write_shard(tmp_path / "validation/data-00000-of-00001.arrow", [row] * 2)
    with pytest.raises(UserError, match="1 of 2 shards"):
        AvqaOptions(path=str(tmp_path)).build()
    write_shard(tmp_path / "train/data-00001-of-00002.arrow", [row] * 3)
    splits = open_splits(AvqaOptions(path=str(tmp_path)))
    assert (len(splits.train), len(splits.validation["validation"])) == (6, 2)
    task = splits.train[5]
    assert task.messages[0].text.startswith("What is in the audio? Choose from ['a video game', ")
    assert (task.answer, task.origin) == ("a bus", "train/data-00001-of-00002.arrow, row 3")
    assert len(load_audio(task.media[0])) == 1600


def test_mmau_in_the_hub_layout_has_nothing_to_train_on(tmp_path):
    row = question(audio={"bytes": wav_bytes(tone())}, sub_category="Pitch")
    write_shard(tmp_path / "data/v05.15.25-00000-of-00001.arrow", [row])
    write_shard(tmp_path / "data/test-00000-of-00001.arrow", [row] * 2)
    [task] = MmauOptions(path=str(tmp_path)).build().validation["test"]
    assert task.metadata["sub-category"] == "Pitch"
    with pytest.raises(UserError, match="benchmark"):
        open_splits(MmauOptions(path=str(tmp_path)))


def test_mmau_takes_the_series_that_its_card_names(tmp_path, monkeypatch, caplog):
    def rows(**options):
        return len(MmauOptions(**options).build().validation["test"])

    monkeypatch.setattr("omni_rl.data.table_data.locate", lambda *_, **__: tmp_path)
    row = question(audio={"bytes": wav_bytes(tone())})
    write_shard(tmp_path / "data/test-00000-of-00001.arrow", [row] * 9)
    for number in range(2):
        write_shard(tmp_path / f"data/test_mini-0000{number}-of-00002.arrow", [row])
    assert rows() == 2 and "gave 2 rows, not test-mini's 1000" in caplog.text
    for number in range(3):
        write_shard(tmp_path / f"data/test_mini-0000{number}-of-00003.arrow", [row])
    with pytest.raises(UserError, match="mixes shards of 2 and of 3"):
        rows()
    files = "[{split: v05.15.25, path: data/test_mini-*-of-00003.*}]"
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n- data_files: {files}\n---\n# MMAU")
    assert (rows(), rows(validation_split="test")) == (3, 9)


def test_sounds_are_seeded_balanced_and_told_apart_by_ear():
    splits = open_splits(SoundsOptions(rows=240, validation_size=80))
    train, held_out = list(splits.train), list(splits.validation["validation"])
    assert train[5] == splits.train[5] != SoundsOptions(seed=1).build().train[5]
    assert not {task.media for task in train} & {task.media for task in held_out}
    assert {task.answer for task in train} == set(LABELS)
    assert min(Counter(task.options.index(task.answer) for task in train).values()) > 40

    def spectrogram(task):
        frames = load_audio(task.media[0])[:6400].reshape(25, 256)
        magnitudes = np.abs(np.fft.rfft(frames * np.hanning(256))).ravel()
        return magnitudes / np.linalg.norm(magnitudes)

    known = np.stack([spectrogram(task) for task in train])
    nearest = [train[np.argmax(known @ spectrogram(task))].answer for task in held_out]
    assert np.mean([a == task.answer for a, task in zip(nearest, held_out, strict=True)]) > 0.5


def test_a_folder_per_label_and_a_metadata_file_give_the_same_questions(tmp_path):
    names = [f"{label}/{n}.wav" for label in ("bee", "cat", "dog", "elk", "fox") for n in range(4)]
    for name in names:
        write_clip(tmp_path / name)
    (tmp_path / "cat/._0.wav").write_bytes(b"macOS")
    tasks = list(AudioFolderOptions(path=str(tmp_path)).build().train)
    assert [task.id for task in tasks] == names
    assert all(task.answer == task.id[:3] and len(set(task.options)) == 4 for task in tasks)
    assert {task.options.index(task.answer) for task in tasks} == {0, 1, 2, 3}
    lines = ["id,file_name,label", *(f"{name},{name},{name[:3]}" for name in names)]
    (tmp_path / "metadata.csv").write_text("\n".join(lines))
    listed = AudioFolderOptions(path=str(tmp_path)).build().train
    assert [task.messages for task in listed] == [task.messages for task in tasks]
    assert listed[0].origin == "metadata.csv, row 2"


def test_split_folders_are_not_labels_and_a_loose_clip_is_reported(tmp_path):
    for name in ("train/a/0.wav", "train/b/0.wav", "train/loose.wav", "test/a/0.wav"):
        write_clip(tmp_path / name)
    options = AudioFolderOptions(path=str(tmp_path))
    assert sorted(options.build_test()[0].options) == ["a", "b"]
    [fault] = faults(options.build().train)
    assert "train/loose.wav is in no label's folder" in fault
