"""Starting up without the garbage collector's passes."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 100_000


@contextmanager
def paused_collection() -> Iterator[None]:
    """For importing torch and transformers, whose many objects it would go through repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS:
            # This moves them straight to the oldest generation, which spares two more passes.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
