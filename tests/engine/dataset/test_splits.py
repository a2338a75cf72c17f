from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from omni_rl.core.errors import BadRowError, UserError
from omni_rl.core.options import DataOptions
from omni_rl.core.types import Media, Message, Splits, Task
from omni_rl.engine.dataset.hold_out import group_by_clip
from omni_rl.engine.dataset.scan import row_key
from omni_rl.engine.dataset.splits import open_splits
from tests.support.tables import faults


class Given(DataOptions):
    splits: Any

    def build(self):
        return self.splits


def task(name, *clips, start=0.0):
    parts = tuple(Media(str(clip).encode(), start=start) for clip in clips)
    return Task(str(name), (Message("user", (*parts, "?")),), origin=f"row {name}")


def split_dataset(tasks, **options):
    splits = open_splits(Given(splits=Splits(tasks), **options))
    return [t.id for t in splits.train], [t.id for t in splits.validation.get("validation", ())]


@pytest.mark.parametrize(("size", "count"), [(0, 0), (7, 7), (0.25, 1000), (1e-9, 1), (3000, 3000)])
def test_the_hold_out_has_the_size_asked_for_and_loses_no_row(size, count):
    train, held = split_dataset([task(n) for n in range(4000)], validation_size=size)
    assert len(held) == count
    assert sorted(map(int, train + held)) == list(range(4000))


def test_the_hold_out_follows_the_seed_and_not_the_order_of_the_file():
    tasks = [task(n, n) for n in range(100)]
    held = split_dataset(tasks, validation_size=10)[1]
    assert set(split_dataset(tasks[::-1], validation_size=10)[1]) == set(held)
    assert split_dataset(tasks, validation_size=10, seed=1)[1] != held


@settings(derandomize=True, database=None, max_examples=100, deadline=None)
@given(st.lists(st.integers(1, 5), min_size=2, max_size=6), st.integers(1, 12), st.integers(0, 9))
def test_rows_of_a_clip_stay_together_and_the_count_is_exact_if_it_can_be(sizes, wanted, seed):
    assume(wanted < sum(sizes))
    tasks = [
        task(f"{clip}-{n}", clip, start=n) for clip, size in enumerate(sizes) for n in range(size)
    ]
    train, held = split_dataset(tasks, validation_size=wanted, seed=seed)
    assert train and held
    assert not {name[0] for name in train} & {name[0] for name in held}
    sums = {sum(some) for n in range(len(sizes)) for some in combinations(sizes, n)}
    assert (len(held) == wanted) == (wanted in sums)


def test_a_row_with_two_clips_ties_their_rows_together():
    tasks = [task(0, "a"), task(1, "b"), task(2, "c"), task(3, "a", "b"), task(4, "b", "c")]
    for seed in range(5):
        assert split_dataset([*tasks, task(5, "d")], validation_size=3, seed=seed)[1] == ["5"]
    with pytest.raises(UserError, match="share a clip"):
        split_dataset(tasks, validation_size=1)


@settings(derandomize=True, database=None, max_examples=100, deadline=None)
@given(st.lists(st.sets(st.integers(0, 30), max_size=2), min_size=1, max_size=40))
def test_a_family_is_named_by_its_first_row_however_long_its_chain_of_clips(rows):
    first = list(range(len(rows)))
    for one, other in combinations(range(len(rows)), 2):
        if rows[one] & rows[other]:
            joined = first[one], first[other]
            first = [min(joined) if each in joined else each for each in first]
    owners = np.array([row for row, clips in enumerate(rows) for _ in clips], np.int64)
    clips = np.array([clip for clips in rows for clip in clips], np.uint64)
    assert group_by_clip(len(rows), owners, clips).tolist() == first


def test_something_must_be_left_to_train_on():
    with pytest.raises(UserError, match="validation_size=3 leaves none of the 3 rows"):
        split_dataset([task(n) for n in range(3)], validation_size=3)


@pytest.mark.parametrize(("size", "counts"), [(4, [4]), (50, [10]), (0.1, [10]), (0, [])])
def test_a_native_validation_set_is_capped_kept_or_dropped(size, counts):
    native = Splits([task(n) for n in range(5)], {"dev": [task(n) for n in range(10)]})
    splits = open_splits(Given(splits=native, validation_size=size))
    assert len(splits.train) == 5
    assert [len(tasks) for tasks in splits.validation.values()] == counts


def test_a_repeated_id_is_a_bad_row():
    tasks = [task(0), task(1), Task("0", (), origin="row 2"), task(3)]
    with pytest.raises(BadRowError, match=r"row 2 \(id 0\): a duplicate id; row 0 has it"):
        split_dataset(tasks)
    splits = open_splits(Given(splits=Splits(tasks), on_bad_row="skip", validation_size=2))
    assert (len(faults(splits.train)), faults(splits.validation["validation"])) == (1, [])


def test_a_row_from_the_hub_is_the_same_in_another_cache_and_commit():
    def task(cache, commit, file="a.wav"):
        path = Path(cache, "datasets--acme--clips/snapshots", commit * 40, file)
        return Task("t", (Message("user", (Media(path),)),), "yes")

    first, moved, other = task("/home", "a"), task("/scratch", "b"), task("/home", "a", "b.wav")
    assert (first.digest, row_key(first)) == (moved.digest, row_key(moved))
    assert first.digest != other.digest and row_key(first) != row_key(other)
