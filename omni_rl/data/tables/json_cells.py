"""JSON from a user's file, and lists that pandas wrote into a cell, within limits."""

from __future__ import annotations

import ast
import json
import re
from typing import Any

from omni_rl.core.errors import BadRowError

MAX_NESTING = 32
# A parsed value takes about 50 bytes, and a list or an object more, however short its text is.
MAX_VALUES = 20_000_000
MAX_CONTAINERS = 5_000_000
_MAX_PYTHON_CHARS = 1_000_000
_TOO_DEEP = f"it nests deeper than the limit of {MAX_NESTING} levels."
_TOKEN = re.compile(r"""b?'(?:[^'\\]|\\.)*+'|b?"(?:[^"\\]|\\.)*+"|[\w.+-]+|['"].*|\S""", re.DOTALL)


def parse_json(text: str) -> Any:
    """JSON within the limit on nesting and with no key given twice."""
    containers = text.count("[") + text.count("{")
    if containers > MAX_CONTAINERS or (len(text) > MAX_VALUES and text.count(",") > MAX_VALUES):
        raise BadRowError(
            f"it is over the limit of {MAX_CONTAINERS:,} lists and objects, or {MAX_VALUES:,} "
            "values, for one piece of JSON."
        )
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRowError(_TOO_DEEP) from None
    except ValueError as error:
        raise BadRowError(f"it is not valid JSON: {error}.") from None
    if containers > MAX_NESTING and _nests_past(value, MAX_NESTING):
        raise BadRowError(_TOO_DEEP)
    return value


def parse_cell(cell: Any, what: str) -> Any:
    """The list or mapping that a text cell spells, as JSON or as Python or numpy prints it.

    A cell that is not text is returned as it is.
    """
    if not isinstance(cell, str):
        return cell
    try:
        return parse_json(cell)
    except BadRowError as error:
        cause = str(error)
    try:
        if len(cell) <= _MAX_PYTHON_CHARS:
            return _evaluate(ast.parse(_with_commas(cell), mode="eval").body, MAX_NESTING)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    raise BadRowError(f"{what} is not a valid list or mapping: {cell[:120]!r}; {cause}")


def _with_commas(text: str) -> str:
    """numpy prints `['a' 'b']`, which Python would take for `['ab']`."""
    tokens = ["("]
    for token in _TOKEN.findall(text):
        if len(tokens) > 1 and tokens[-1] not in "[{(,:=" and token not in "]}(),:=":
            tokens.append(",")
        tokens.append(token)
    return "".join(tokens[1:])


def _evaluate(node: ast.expr | None, levels: int) -> Any:
    match node:
        case _ if levels < 0:
            raise RecursionError
        case ast.List(items) | ast.Tuple(items):
            return [_evaluate(item, levels - 1) for item in items]
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            return {str(_evaluate(k, 0)): _evaluate(v, levels - 1) for k, v in pairs}
        # array([...], dtype=object) and np.str_('a') stand for their argument. Nothing is called.
        case ast.Call(ast.Name("array") | ast.Attribute(ast.Name("np")), [argument]):
            return _evaluate(argument, levels - 1)
        case ast.Name("nan"):
            return None
        case ast.Constant(str() | bytes() | int() | float() | None) | ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError("it is not a literal")  # such as the ... with which numpy shortens an array


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) == len(pairs):
        return values
    values = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ValueError(f"the key {key!r} has two values")
        values[key] = value
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _nests_past(value: Any, levels: int) -> bool:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(levels):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for each in children for child in each if type(child) in (list, dict)]
    return bool(level)
