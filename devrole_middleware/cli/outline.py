"""Summarizes a decoded request as one line for each item, in any API."""

import json
from collections.abc import Iterator
from typing import Any

from ..conversion import Json
from ..core.dialects import Dialect
from .diff import DiffLine
from .terminal import format_single_line

_LABEL_WIDTH = 16
_CALL_TYPES = ("tool_use", "server_tool_use", "function_call", "custom_tool_call")
_CALL_ID_FIELDS = ("call_id", "tool_call_id", "tool_use_id")


def list_conversations(request: Json, dialect: Dialect) -> list[list[Any]]:
    """List the conversations of `request`: one, or several in a chat batch."""
    items = request[dialect.items_field]
    if isinstance(items, str):
        return [[{"role": "user", "content": items}]]
    return items if items and isinstance(items[0], list) else [items]


def build_outline(request: Json, dialect: Dialect) -> list[DiffLine]:
    lines = []
    if system_prompt := request.get(dialect.system_field):
        summary = _summarize_value(system_prompt, {})
        label = f"[{dialect.system_field}]"
        lines.append(_build_line("-", label, summary, system_prompt))
    for items in list_conversations(request, dialect):
        tool_names: dict[str, str] = {}
        for index, item in enumerate(items):
            summary = _summarize_value(item, tool_names)
            lines.append(_build_line(str(index), _get_label(item), summary, item))
    return lines


def describe_malformed_items(request: Json, dialect: Dialect) -> Iterator[str]:
    """Yield a line for each item that the rewrite skips because of a wrong type."""
    for items in list_conversations(request, dialect):
        for index, item in enumerate(items):
            if not isinstance(item, dict):
                yield f"{index:>6}  it is not an object"
            elif not isinstance(item.get("role"), str | None):
                yield f"{index:>6}  its role is not a string"
            elif item.get("role") in ("system", "developer") and not isinstance(
                item.get("content"), str | list | None
            ):
                yield f"{index:>6}  its content is neither a string nor a list"


def _build_line(index: str, label: str, summary: str, value: Any) -> DiffLine:
    label = format_single_line(label, _LABEL_WIDTH)
    return DiffLine(
        json.dumps(value, sort_keys=True),
        " ".join(summary.split()),
        f"{index:>4}  {label:{_LABEL_WIDTH}} ",
    )


def _get_label(item: Any) -> str:
    if not isinstance(item, dict):
        return "?"
    item_type = str(item.get("type") or "message")
    if item_type == "message":
        return str(item.get("role"))
    if item_type in _CALL_TYPES:
        return "assistant"
    return "tool" if item_type.endswith("_output") else item_type


def _summarize_value(value: Any, tool_names: dict[str, str]) -> str:
    """Summarize an item, a block or their content.

    Args:
        tool_names: The name of each earlier call, by its id. Calls are added to it.
    """
    if isinstance(value, list):
        return " ".join(_summarize_value(each, tool_names) for each in value)
    if not isinstance(value, dict):
        return "" if value is None else str(value)
    if value.get("type") in _CALL_TYPES:
        return _summarize_call(value, tool_names)
    if isinstance(value.get("text"), str):
        return str(value["text"])

    parts = [_summarize_value(value.get("content", value.get("output")), tool_names)]
    call_id = next(filter(None, map(value.get, _CALL_ID_FIELDS)), None)
    if call_id or value.get("role") in ("tool", "function"):
        name = tool_names.get(str(call_id)) or value.get("tool_name", value.get("name"))
        parts.insert(0, f"result of {name or 'an unknown call'}:")
    elif "role" not in value:
        parts.insert(0, f"({value.get('type', 'object')})")
    calls = value.get("tool_calls") or [value.get("function_call")]
    if isinstance(calls, list):
        parts += (
            _summarize_call(call, tool_names) for call in calls if type(call) is dict
        )
    return " ".join(parts)


def _summarize_call(call: Json, tool_names: dict[str, str]) -> str:
    function = call.get("function") or call.get("custom")
    if not isinstance(function, dict):
        function = call
    name = str(function.get("name"))
    tool_names[str(call.get("call_id") or call.get("id"))] = name
    arguments = function.get("arguments", function.get("input"))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return f"call {name}({format_single_line(arguments, 30)})"
