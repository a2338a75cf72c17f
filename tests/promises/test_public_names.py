from tests.promises.public_names import current, pinned


def lacking(wanted, found):
    gaps = {heading: names - found.get(heading, set()) for heading, names in wanted.items()}
    return {heading: names for heading, names in gaps.items() if names or heading not in found}


def test_no_released_name_is_gone():
    assert not lacking(pinned(), current(only_shown=False))


def test_every_new_name_is_pinned():
    assert not lacking(current(), pinned()), "Run: python -m tests.promises.public_names"
