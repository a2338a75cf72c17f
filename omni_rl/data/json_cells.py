"""JSON from a user's file, within limits."""

from __future__ import annotations

import json
from typing import Any

from omni_rl.core.errors import BadRowError

MAX_NESTING = 32


def parse_json(text: str) -> Any:
    """JSON within the limit on nesting and with no key given twice."""
    too_deep = BadRowError(f"it nests deeper than the limit of {MAX_NESTING} levels.")
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadRowError(f"it is not valid JSON: {error}.") from None
    if text.count("[") + text.count("{") > MAX_NESTING and _nests_past(value, MAX_NESTING):
        raise too_deep
    return value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ValueError(f"the key {key!r} has two values")
        values[key] = value
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _nests_past(value: Any, levels: int) -> bool:
    if not isinstance(value, list | dict):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_past(child, levels - 1) for child in children)
