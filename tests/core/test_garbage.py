import gc

import pytest

from omni_rl.core.garbage import paused_collection


def test_the_collector_is_left_as_it_was_found():
    with pytest.raises(ImportError), paused_collection():
        assert not gc.isenabled()
        with paused_collection():
            pass
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled()


def test_what_was_made_in_the_pause_is_old_but_can_be_collected():
    with paused_collection():
        made = [[] for _ in range(150_000)]
    assert gc.get_count()[0] < len(made) and not gc.get_freeze_count()
