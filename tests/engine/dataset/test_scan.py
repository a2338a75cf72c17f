"""The scan of a large table: on several cores, and kept."""

import os

import numpy as np
import pytest

from omni_rl.core.errors import BadRowError, OmniError
from omni_rl.data.sets.asr.options import AsrOptions
from omni_rl.data.sets.mcq import McqOptions
from omni_rl.engine.dataset import chunks, scan
from omni_rl.engine.dataset.inspection import inspect_data, render_report
from omni_rl.engine.dataset.loader import TokenizedSplit
from omni_rl.engine.dataset.splits import open_splits
from tests.support.tables import faults, question, write_jsonl, write_questions

ROWS = [question(n, audio=f"{n // 2}.wav") for n in range(150)]


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(scan, "LARGE", 100)
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 7)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    return write_questions(tmp_path, ROWS)


@pytest.fixture
def readers(tmp_path, monkeypatch):
    """The process that has scanned each row since the last call."""
    row_key, record = scan.row_key, tmp_path / "readers"

    def noted(task):
        with record.open("a") as file:
            print(os.getpid(), file=file)
        return row_key(task)

    def taken():
        found = record.read_text().split()
        record.unlink()
        return [pid for pid in found if pid != str(os.getpid())]

    monkeypatch.setattr(scan, "row_key", noted)
    return taken


def summary(table, **options):
    splits = open_splits(McqOptions(path=table, validation_size=10, **options))
    held_out = [task.id for task in splits.validation["validation"]]
    return (
        splits.digest,
        [each.tolist() for each in vars(splits.trained).values()],
        held_out,
        faults(splits.train),
    )


def test_workers_and_the_kept_scan_give_what_one_process_does(
    table, readers, monkeypatch, tmp_path
):
    write_jsonl(tmp_path / "questions.jsonl", [*ROWS[:9], question(answer="?"), *ROWS[9:], ROWS[3]])
    first = summary(table, on_bad_row="skip")
    assert len(readers()) == 151 and len(first[-1]) == 2
    assert summary(table, on_bad_row="skip") == first and not readers()
    (kept,) = (tmp_path / "cache/omni_rl/scans").iterdir()
    kept.write_bytes(kept.read_bytes()[:-1])
    assert summary(table, on_bad_row="skip") == first and readers()
    monkeypatch.setattr(scan, "LARGE", np.inf)
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 1000)
    assert summary(table, on_bad_row="skip") == first and not readers()


def test_another_seed_or_one_edited_row_is_scanned_again(table, tmp_path):
    digest, _, held_out, _ = summary(table)
    assert summary(table, seed=1)[2] != held_out
    before = (file := tmp_path / "questions.jsonl").stat()
    write_jsonl(file, [ROWS[0], ROWS[1] | {"answer": "dog"}, *ROWS[2:]])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size and summary(table)[0] != digest


def test_clips_that_have_gone_are_reported_with_the_first_bad_row(table, tmp_path):
    summary(table)
    for number in range(5, 75):
        (tmp_path / f"{number}.wav").unlink()
    with pytest.raises(BadRowError, match=r"(?s)row 11 .*5\.wav.*140 of 150 rows are bad"):
        summary(table)


def test_check_on_several_cores_reports_what_one_does(table, tiny, tmp_path, monkeypatch):
    rows = [row | {"room": "hall", "system": "Listen." * (n == 99)} for n, row in enumerate(ROWS)]
    write_jsonl(tmp_path / "questions.jsonl", rows)
    for number in range(30):
        (tmp_path / f"{number}.wav").write_bytes(b"not a clip")
    options = McqOptions(path=table, validation_size=4, on_bad_row="skip")
    read, record = TokenizedSplit.read, tmp_path / "pids"

    def noted(self, index):
        with record.open("a") as file:
            print(os.getpid(), file=file)
        return read(self, index)

    monkeypatch.setattr(TokenizedSplit, "read", noted)
    inspect_data(options, tiny("qwen2_5_omni"))  # so that the next scan is the kept one
    report = inspect_data(options, tiny("qwen2_5_omni"))
    assert str(os.getpid()) not in record.read_text().split()
    assert report.bad_rows == 60 and report.unread_columns == ("room",)
    monkeypatch.setattr(scan, "LARGE", np.inf)
    assert render_report(report) == render_report(inspect_data(options, tiny("qwen2_5_omni")))


def test_a_path_with_a_null_byte_is_a_missing_file(table, tmp_path):
    write_jsonl(tmp_path / "questions.jsonl", [*ROWS, question(150, audio="a\0.wav")])
    with pytest.raises(BadRowError, match=r"row 151 .*there is no audio file"):
        summary(table)


def test_a_worker_that_is_killed_gives_an_error(table):
    with pytest.raises(OmniError, match="a worker process was killed"):
        list(chunks.map_chunks(lambda rows: os._exit(9), 10, "Scanning", may_fork=True))


def test_a_transcript_in_a_file_of_its_own_is_read_at_every_start(table, tmp_path):
    rows = [{"id": n, "audio": "0.wav", "text_filepath": f"{n == 7}.txt"} for n in range(150)]
    data = AsrOptions(path=write_jsonl(tmp_path / "speech.jsonl", rows), validation_size=0)
    (tmp_path / "False.txt").write_text("one")
    digests = set()
    for text in ("two", "ten"):
        (tmp_path / "True.txt").write_text(text)
        digests.add(open_splits(data).digest)
    assert len(digests) == 2
