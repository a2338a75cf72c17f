import pytest

from omni_rl.agents.video.data import LongTvqaOptions
from omni_rl.core.errors import UserError
from omni_rl.data.sets.mcq import McqOptions
from omni_rl.engine.dataset.splits import open_splits
from tests.support.tables import faults, question, write_jsonl, write_questions


def test_a_speaker_stays_on_one_side(tmp_path):
    def shared(**options):
        splits = open_splits(McqOptions(path=path, validation_size=8, **options))
        sides = (splits.train, splits.validation["validation"])
        assert tuple(map(len, sides)) == (16, 8)
        return set.intersection(*({task.metadata["Speaker"] for task in side} for side in sides))

    path = write_questions(tmp_path, [question(n, Speaker=n % 6) for n in range(24)])
    assert shared() and not shared(group_by="speaker")


def test_the_column_must_be_there_and_filled(tmp_path):
    path = write_jsonl(tmp_path / "q.jsonl", [question(0, speaker="ann"), question(1)])
    with pytest.raises(UserError, match=r"group_by=speakr, but q\.jsonl .* Did you mean speaker"):
        McqOptions(path=path, group_by="speakr").build()
    assert faults(McqOptions(path=path, group_by="speaker").build().train) == [
        "q.jsonl, row 2: `speaker` is blank, and data.group_by needs it."
    ]
    with pytest.raises(UserError, match="by episode"):
        LongTvqaOptions(path=path, group_by="speaker").build()


def test_given_validation_rows_need_no_groups(tmp_path):
    path = write_jsonl(tmp_path / "q.jsonl", [question(0, speaker="ann")])
    held_out = write_jsonl(tmp_path / "v.jsonl", [question(1), question(2, speaker="bob")])
    splits = McqOptions(path=path, validation_path=held_out, group_by="speaker").build()
    assert [task.family for task in splits.validation["validation"]] == ["", "bob"]
