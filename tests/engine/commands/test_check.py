import shutil

import pytest
import soundfile

from omni_rl.cli.main import main
from omni_rl.core.errors import UserError
from omni_rl.data.sets.mcq import McqOptions
from omni_rl.engine.dataset.inspection import inspect_data, render_report
from omni_rl.models.base import Model
from omni_rl.models.options import TinyOmniOptions
from tests.support.tables import question, write_clip, write_jsonl, write_questions


@pytest.fixture(scope="module")
def model():
    return TinyOmniOptions().build()


def test_the_report_counts_what_is_in_the_files(tmp_path, model):
    rows = [question(n, answer="dog" if n else "owl") for n in range(4)]
    train = write_questions(tmp_path, rows)
    write_clip(tmp_path / "3.wav", seconds=2)
    soundfile.write(tmp_path / "copy.flac", *soundfile.read(tmp_path / "2.wav", dtype="int16"))
    write_clip(tmp_path / "new.wav", 999)
    held_out = [question(8, audio="copy.flac"), question(9, audio="new.wav")]
    options = McqOptions(path=train, validation_path=write_jsonl(tmp_path / "v.jsonl", held_out))
    report = inspect_data(options, model)
    assert (report.train.rows, report.train.seconds) == (4, pytest.approx(2.3))
    assert max(report.train.prompt_tokens) - min(report.train.prompt_tokens) == 50 - 2
    text = render_report(report)
    assert "first option: 75.0% of rows (chance 33.3%)" in text
    assert "training row: 1\n    v.jsonl, row 1 (id q8) = questions.jsonl, row 3 (id q2)" in text
    report.require_usable()


def test_every_bad_row_is_named(tmp_path, model):
    rows = [*map(question, range(5)), question(5, answer="fox"), question(6, id="q0")]
    path = write_questions(tmp_path, rows)
    (tmp_path / "1.wav").unlink()
    shutil.copy(path, tmp_path / "2.wav")
    write_clip(tmp_path / "3.wav", seconds=20)
    write_clip(tmp_path / "4.wav", seconds=31)
    options = McqOptions(path=path, validation_size=0, max_prompt_tokens=200, max_clip_seconds=30)
    report = inspect_data(options, model)
    causes = ["no audio file", "corrupt", "max_prompt_tokens=200", "max_clip_seconds=30"]
    causes += ["not among the options", "duplicate id"]
    for number, (fault, cause) in enumerate(zip(report.train.faults, causes, strict=True), 2):
        assert fault.startswith(f"questions.jsonl, row {number}")
        assert cause in fault
    with pytest.raises(UserError, match="Bad rows: 6"):
        report.require_usable()


def test_check_prints_the_report_before_it_fails_and_loads_no_weights(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.delattr(Model, "load_module")
    path = write_questions(tmp_path, [question(0), question(1), question(2, answer="fox")])
    words = ["check", "model=tiny_omni", "data=mcq", f"data.path={path}"]
    assert main(words) == 2
    assert "train: 2 rows, 1 bad" in capsys.readouterr().out
    assert main([*words, "data.on_bad_row=skip"]) == 0


def checked(tmp_path, capsys, reader, rows, *words):
    write_clip(tmp_path / "0.wav")
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    data = [f"data={reader}", f"data.path={path}", "data.validation_size=0"]
    assert main(["check", "model=tiny_omni", *data, *words]) == 0
    return capsys.readouterr().out


def test_check_lists_unread_columns_and_shows_a_row(tmp_path, capsys):
    row = question(system="Be brief.", offset=0.05, speaker="Ann", notes=None)
    out = checked(tmp_path, capsys, "mcq", [row], "algo=sft")
    assert "columns left unread (only rewards see them): speaker, notes\n" in out
    assert "system\\nBe brief.<|im_end|>" in out and "<|audio_end|>Question 0? Choose" in out
    assert "0.wav from 0.05 s (0.05 s)" in out and 'reply: "<answer>cat</answer><|im_end|>"' in out
    assert "are in order" in out


@pytest.mark.parametrize(
    ("reader", "row", "warning"),
    [
        ("chat", {"prompt": "2+2?", "answer": "4"}, "No row has any sound"),
        ("chat", {"prompt": "Who?", "audio": "0.wav"}, "no gold answer"),
    ],
)
def test_a_doubtful_read_is_not_called_in_order(tmp_path, capsys, reader, row, warning):
    words = ("reward=[format]", "run.text_only=true")  # this reward needs no gold answer
    out = checked(tmp_path, capsys, reader, [row], *words)
    assert warning in out.partition("Warning: ")[2] and "in order" not in out


def test_an_empty_transcript_is_a_gold_answer(tmp_path, capsys):
    out = checked(tmp_path, capsys, "asr", [{"audio": "0.wav", "text": ""}])
    assert "no gold answer" not in out and "are in order" in out


def test_each_reply_that_sft_trains_on_is_shown(tmp_path, capsys):
    pairs = [{"human": "<audio>Who?", "assistant": "Bo"}, {"human": "And?", "assistant": "Ann"}]
    out = checked(tmp_path, capsys, "chat", [{"conversation": pairs, "audio": "0.wav"}], "algo=sft")
    assert 'reply: "Bo<|im_end|>"\n  reply: "Ann<|im_end|>"' in out and "are in order" in out
