"""Tools and calls to them, as the OpenAI API, TRL, ms-swift and LlamaFactory write them."""

from __future__ import annotations

import json
from typing import Any

from omni_rl.core.errors import BadRowError
from omni_rl.data.tables.json_cells import parse_cell
from omni_rl.data.tables.rows import Row, brief, cell_text


def read_tools(cell: Any, row: Row) -> list[dict[str, Any]]:
    """The schemas in the form that chat templates take: {"type": "function", "function": ...}."""
    tools = [{"type": "function", "function": each} for each in _functions(cell, "`tools`", row)]
    _as_json(tools, "`tools`")
    return tools


def calls_text(cell: Any, row: Row) -> str:
    """One call or a list of calls, as Qwen's chat templates write them."""
    blocks = []
    for function in _functions(cell, "a tool call", row):
        arguments = function.get("arguments") or function.get("parameters") or {}
        call = {"name": function["name"], "arguments": parse_cell(arguments, "`arguments`")}
        blocks.append(f"<tool_call>\n{_as_json(call, 'a tool call')}\n</tool_call>")
    return "\n".join(blocks)


def without_padding(value: Any, row: Row) -> Any:
    """Without the null keys that Arrow adds to a mapping because another row has them."""
    if row.pads_mappings and isinstance(value, dict):
        return {key: without_padding(item, row) for key, item in value.items() if item is not None}
    if row.pads_mappings and isinstance(value, list):
        return [without_padding(item, row) for item in value]
    return value


def _functions(cell: Any, what: str, row: Row) -> list[dict[str, Any]]:
    items = without_padding(parse_cell(cell, what), row) or []
    functions = []
    for item in items if isinstance(items, list) else [items]:
        match parse_cell(item, what):
            case {"function": {"name": str()} as function} | ({"name": str()} as function):
                functions.append(function)
            case _:
                raise BadRowError(f"{what} needs a function's `name`; it is {brief(repr(item))}.")
    return functions


def _as_json(value: Any, what: str) -> str:
    try:
        return cell_text(json.dumps(value, ensure_ascii=False), what)
    except TypeError as error:
        raise BadRowError(f"{what} must be JSON: {error}.") from None
