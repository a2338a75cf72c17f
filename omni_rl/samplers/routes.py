"""Reading the experts that an engine reports for a reply."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni_rl.core.types import NO_ROUTE, Routes, Turn


def turn_routes(turn: Turn, experts: NDArray[np.integer[Any]]) -> Routes:
    """From an engine's [tokens, layers, experts per token], which starts with the prompt.

    Tokens that it does not reach are left to the learner's routers.
    """
    inputs = len(turn.prompt) + len(turn.ids) - 1
    whole = np.full((inputs, *experts.shape[1:]), NO_ROUTE, np.int16)
    whole[: len(experts)] = experts[:inputs]
    return Routes(whole[: len(turn.prompt)], whole[len(turn.prompt) :])
