"""Summarizes a decoded request as one line for each item, in any API."""

import json
from collections.abc import Iterator
from typing import Any

from ..apis import Dialect, Json
from ..body.records import (
    decode_blocks,
    get_fields,
    get_original,
    is_malformed,
    to_python,
)
from ..body.values import (
    ABSENT,
    Value,
    decode_string,
    format_json,
    get_json_type,
    is_null,
)
from ..conversation.content import is_readable
from ..conversation.model import (
    INSTRUCTION,
    Message,
    Part,
    ToolCall,
    ToolResult,
)
from ..repairs.tools import list_tools
from .diff import DiffLine
from .terminal import format_single_line

_LABEL_WIDTH = 16


def list_conversations(request: Json, dialect: Dialect) -> list[list[Any]]:
    """List the conversations of `request`: one, or several in a chat batch."""
    return [to_python(items) for items in _list_records(request, dialect)]


def _list_records(request: Json, dialect: Dialect) -> list[list[Any]]:
    items = dialect.get_items(dialect.scanner.read_fields(request)) or []
    if items and type(items[0]) is list:
        return [row for row in items if type(row) is list]
    return [items]


def build_outline(request: Json, dialect: Dialect) -> list[DiffLine]:
    """Return a line for the system field of `request`, and one for each item."""
    lines = []
    system_prompt = request.get(dialect.system_field)
    if system_prompt:
        summary = _summarize_content(system_prompt)
        lines.append(
            _build_line("-", f"[{dialect.system_field}]", summary, system_prompt)
        )
    for items in _list_records(request, dialect):
        tool_names: dict[str, str] = {}
        for index, item in enumerate(items):
            parts = dialect.parse_items(items, index, index + 1)
            summaries = [_summarize_part(part, dialect, tool_names) for part in parts]
            label = _get_label(parts[0], item)
            lines.append(
                _build_line(str(index), label, " ".join(summaries), to_python(item))
            )
    return lines


def build_tool_outline(request: Json, dialect: Dialect) -> list[DiffLine]:
    """Return a line for each tool of `request`, and one for its tool choice."""
    lines = []
    for index, tool in enumerate(list_tools(dialect.scanner.read_fields(request))):
        name = dialect.get_tool_name(tool) or "(no name)"
        lines.append(_build_line(str(index), name, format_json(tool), tool))
    choice = request.get("tool_choice")
    if choice:
        lines.append(_build_line("-", "[tool_choice]", format_json(choice), choice))
    return lines


def describe_malformed_items(request: Json, dialect: Dialect) -> Iterator[str]:
    """Yield a line for each item that the rewrite skips because of a wrong type."""
    for items in _list_records(request, dialect):
        for index, item in enumerate(items):
            if not is_malformed(item):
                if dialect.get_kind(item) is INSTRUCTION and not is_readable(
                    item.content
                ):
                    yield f"{index:>6}  its content is neither a string nor a list"
            elif isinstance(get_original(item), dict):
                yield f"{index:>6}  its role is not a string"
            else:
                yield f"{index:>6}  it is not an object"


def _build_line(index: str, label: str, summary: str, value: Any) -> DiffLine:
    label = format_single_line(label, _LABEL_WIDTH)
    return DiffLine(
        json.dumps(value, sort_keys=True),
        " ".join(summary.split()),
        f"{index:>4}  {label:{_LABEL_WIDTH}} ",
    )


def _get_label(part: Part, item: Any) -> str:
    if isinstance(part, ToolCall):
        return "assistant"
    if isinstance(part, ToolResult):
        return item.role or "tool"
    item_type = decode_string(get_fields(item).get("type"))
    if item_type not in ("", "message"):
        return item_type
    return item.role or "?"


def _summarize_part(part: Part, dialect: Dialect, tool_names: dict[str, str]) -> str:
    """Summarize `part`. `tool_names` has each earlier call's name by id, and grows."""
    summaries = [_summarize_content(part.content)]
    calls = list(part.calls)
    if isinstance(part, ToolResult):
        name = tool_names.get(decode_string(part.call_id)) or decode_string(part.name)
        summaries.insert(0, f"result of {name or 'an unknown call'}:")
    elif is_malformed(part.record):
        return _summarize_content(format_json(get_original(part.record)))
    elif isinstance(part, Message):
        legacy_call = dialect.get_legacy_call(part)
        calls += [legacy_call] if legacy_call else []
    for call in calls:
        name = decode_string(call.name)
        if decode_string(call.id):
            tool_names[call.id] = name
        arguments = call.arguments
        if not isinstance(arguments, str):
            arguments = json.dumps(
                None if arguments is ABSENT else arguments, ensure_ascii=False
            )
        summaries.append(f"call {name}({format_single_line(arguments, 30)})")
    return " ".join(summaries)


def _summarize_content(content: Value) -> str:
    if get_json_type(content) is not list:
        return "" if is_null(content) else str(content)
    summaries = []
    for block in decode_blocks(content):
        if is_malformed(block):
            summaries.append(str(get_original(block)))
        elif isinstance(block.text, str):
            summaries.append(block.text)
        else:
            summaries.append(f"({block.type or 'object'})")
    return " ".join(summaries)
