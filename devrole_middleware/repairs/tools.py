"""The repairs of a request's tool definitions and of its tool choice."""

from collections.abc import Callable, Iterator, Sequence, Set
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from msgspec import Raw, json

from ..body.records import encode_json
from ..body.values import (
    ABSENT,
    DECODE_ERRORS,
    Value,
    decode_boolean,
    decode_fields,
    decode_list,
    format_json,
    get_json_type,
    is_non_empty,
    parse_json_like,
    view_json,
)
from ..conversation.exchanges import Conversation
from ..conversation.model import (
    NON_TURN_KINDS,
    Message,
    ToolChange,
)
from .schemas import repair_function

if TYPE_CHECKING:
    from ..apis import Dialect

type _Inspector[T] = Callable[[Sequence[Raw], Dialect, Set[str]], Iterator[T]]

_MAX_CACHED_LIST_COUNT = 32
_MAX_CACHED_LIST_BYTES = 1 << 20


class _CacheKey(bytes):
    """Bytes that hash by their length, because a full hash is slower than a scan."""

    def __hash__(self) -> int:
        return len(self)


def repair_schemas(conversation: Conversation) -> bool:
    """Repair each function whose schema has a feature that the backend lacks."""
    edits = _inspect_tools(conversation, _find_schema_edits)
    if edits:
        tools = list_tools(conversation.body)
        for index, text in edits:
            tools[index] = parse_json_like(text, tools[index])
        conversation.body.tools = tools
    return bool(edits)


def _find_schema_edits(
    tools: Sequence[Raw], dialect: Dialect, features: Set[str]
) -> Iterator[tuple[int, str]]:
    """Yield the index and the new JSON of each of `tools` that changes."""
    for index, raw_tool in enumerate(tools):
        try:
            tool = json.decode(raw_tool)
            old_json = encode_json(tool)
            for function in dialect.list_functions(tool):
                repair_function(function, dialect.schema_field, features)
            new_json = encode_json(tool)
        except (*DECODE_ERRORS, RecursionError):
            continue  # the backend may still be able to read it
        if new_json != old_json:
            yield index, new_json.decode()


def _inspect_tools[T](conversation: Conversation, inspect: _Inspector[T]) -> list[T]:
    """List what `inspect` finds in the request's tools. The list must not be changed.

    The result is cached, because an agent sends the same tools in each request.
    """
    tools = conversation.body.tools
    if get_json_type(tools) is not list:
        return []
    try:
        data = _CacheKey(view_json(tools))
    except TypeError, ValueError:  # transformers also takes Python functions as tools
        return []
    run = _run_cached if len(data) <= _MAX_CACHED_LIST_BYTES else _run_inspector
    features = conversation.policy.unsupported_features
    return run(inspect, data, conversation.dialect, features)


def _run_inspector(
    inspect: _Inspector[Any], data: bytes, dialect: Dialect, features: Set[str]
) -> list[Any]:
    return list(inspect(decode_list(Raw(data)), dialect, features))


_run_cached = lru_cache(_MAX_CACHED_LIST_COUNT)(_run_inspector)


def repair_tool_choice(conversation: Conversation) -> bool:
    """Replace the choice of a named tool with a required call, and only that tool."""
    dialect = conversation.dialect
    body = conversation.body
    name = dialect.get_chosen_name(body)
    if not name:
        return False
    tools = [tool for tool in list_tools(body) if dialect.get_tool_name(tool) == name]
    if not tools:
        return False
    body.tools = [_remove_deferral(tool) for tool in tools]
    dialect.require_tool_call(body)
    return True


def remove_hosted_tools(conversation: Conversation) -> bool:
    """Remove the definitions of the tools that a provider runs or defines itself."""
    if "hosted-tools" not in conversation.policy.unsupported_features:
        return False
    indexes = set(_inspect_tools(conversation, _find_hosted_indexes))
    if indexes:
        tools = enumerate(list_tools(conversation.body))
        kept_tools = [tool for index, tool in tools if index not in indexes]
        _set_tools(conversation, kept_tools)
    return bool(indexes)


def _find_hosted_indexes(
    tools: Sequence[Raw], dialect: Dialect, features: Set[str]
) -> Iterator[int]:
    return (index for index, tool in enumerate(tools) if dialect.is_hosted_tool(tool))


def convert_hosted_calls(conversation: Conversation) -> bool:
    """Replace hosted tools' calls and results with ordinary ones, or with text."""
    if "hosted-history" not in conversation.policy.unsupported_features:
        return False
    parts = conversation.parts
    is_continuation = conversation.context.is_continuation
    is_changed = conversation.dialect.convert_hosted_calls(parts, is_continuation)
    if is_changed:
        conversation.set_parts(parts)
    return is_changed


def move_tool_declarations(conversation: Conversation) -> bool:
    """Apply to the request's tools the changes that its conversation declares."""
    dialect = conversation.dialect
    body = conversation.body
    entries = [
        part
        for part in conversation.parts
        if part.kind in NON_TURN_KINDS and type(part) is Message
    ]
    if not entries or dialect.is_batch(body):  # a batch shares its tools
        return False
    changes: list[ToolChange] = []
    empty_entries = set()
    is_changed = False
    for entry in entries:
        entry_changes = dialect.extract_tool_changes(entry)
        if entry_changes is None:
            continue
        is_changed = True
        changes += entry_changes
        if not is_non_empty(entry.content):
            empty_entries.add(entry)
    if is_changed:
        parts = conversation.parts
        conversation.set_parts([part for part in parts if part not in empty_entries])
        _set_tools(conversation, _apply_changes(dialect, list_tools(body), changes))
    return is_changed


def _apply_changes(
    dialect: Dialect, tools: list[Value], changes: list[ToolChange]
) -> list[Value]:
    """Return `tools` with `changes`. A new tool comes last, after the cached prefix."""
    tools = tools.copy()
    index_by_name = {
        dialect.get_tool_name(tool): index for index, tool in enumerate(tools)
    }
    removed_names = set()
    loaded_names = set()
    for name, definition, is_removal in changes:
        name = name or format_json(definition)  # a tool with no name
        if is_removal:
            removed_names.add(name)
            continue
        removed_names.discard(name)
        index = index_by_name.get(name)
        if definition is ABSENT:
            loaded_names.add(name)
        elif index is None:
            index_by_name[name] = len(tools)
            tools.append(definition)
        else:
            tools[index] = definition
    for name in loaded_names & index_by_name.keys():
        tools[index_by_name[name]] = _remove_deferral(tools[index_by_name[name]])
    removed_indexes = {index_by_name.get(name) for name in removed_names}
    return [tool for index, tool in enumerate(tools) if index not in removed_indexes]


def _remove_deferral(tool: Value) -> Value:
    """Return `tool` without `defer_loading`, under which some templates omit it."""
    fields = decode_fields(tool)
    return fields if decode_boolean(fields.pop("defer_loading", None)) else tool


def list_tools(body: Any) -> list[Value]:
    return list(decode_list(body.tools)) if get_json_type(body.tools) is list else []


def _set_tools(conversation: Conversation, tools: list[Value]) -> None:
    body = conversation.body
    body.tools = tools or ABSENT
    if not tools:  # servers reject a choice among no tools
        body.tool_choice = ABSENT
