"""`--flatten-tools`: presents the tools of each Responses `namespace` as plain tools.

Codex runs such a call only if `name` and `namespace` are separate fields, so the calls
in the response are restored. No other code changes the body of a response.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple
from zlib import crc32

from ..body.records import encode_json
from ..body.values import (
    DECODE_ERRORS,
    Fields,
    Value,
    decode_fields,
    decode_list,
    decode_object,
    decode_string,
    get_json_type,
)
from ..errors import RequestError

# Codex gives this namespace to every tool that has none.
_DEFAULT_NAMESPACE = "functions"
_MAX_NAME_LENGTH = 64
_MAX_NAME_SUFFIX_LENGTH = 40
# Each tool's flat name is derived from its namespace's, so the cost must be bounded.
_MAX_NAMESPACE_LENGTH = 1024
_INVALID_NAME_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")
_CALL_TYPES = ("function_call", "custom_tool_call")

_EVENT_END = re.compile(rb"\n\r?\n|\r\r")
_MAX_EVENT_END_LENGTH = 3
_MAX_BUFFER_BYTES = 64 << 20


class ToolName(NamedTuple):
    namespace: str
    name: str


def flatten_tools(body: Fields) -> dict[str, ToolName]:
    """Replace the namespaces in the Responses request `body`, in place.

    Returns:
        The original of each flat name. If it is empty, `body` is unchanged.
    """
    items = _list_elements(body.get("input"))
    item_fields = [decode_fields(item) for item in items]
    names = _NameTable()
    for owner in [body, *item_fields]:
        names.reserve_plain_names(owner)

    # Declarations come first, so that a growing history cannot change their names.
    _flatten_declarations(body, names)
    for index, fields in enumerate(item_fields):
        if _flatten_declarations(fields, names):
            items[index] = fields
    for index, fields in enumerate(item_fields):
        if _flatten_reference(fields, names):
            items[index] = fields
    if not names.originals:
        return {}
    if items:
        body["input"] = items

    tool_choice = decode_fields(body.get("tool_choice"))
    has_allowed_tools = _flatten_declarations(tool_choice, names)
    if has_allowed_tools or _flatten_reference(tool_choice, names):
        body["tool_choice"] = tool_choice
    return names.originals


class _NameTable:
    """Assigns the flat names of one request. Equal tool lists get equal names."""

    def __init__(self) -> None:
        self.originals: dict[str, ToolName] = {}
        self._flat_names: dict[ToolName, str] = {}
        self._plain_names: set[str] = set()

    def reserve_plain_names(self, owner: Fields) -> None:
        """Exclude the names in `owner["tools"]` that flattening must not change."""
        for element in _list_elements(owner.get("tools")):
            tool = decode_fields(element)
            name = decode_string(tool.get("name"))
            if decode_string(tool.get("type")) != "namespace":
                self._plain_names.add(name)
            elif name == _DEFAULT_NAMESPACE:
                self.reserve_plain_names({"tools": _list_members(tool)})

    def assign_name(self, original: ToolName) -> str:
        """Return the flat name of `original`."""
        flat_name = self._flat_names.get(original)
        if flat_name is None:
            flat_name = self._create_name(original)
            self._flat_names[original] = flat_name
            self.originals[flat_name] = original
        return flat_name

    def _create_name(self, original: ToolName) -> str:
        if original.namespace == _DEFAULT_NAMESPACE:
            return original.name
        full_name = f"{original.namespace}__{original.name}"
        is_valid = not _INVALID_NAME_CHARACTER.search(full_name)
        if is_valid and len(full_name) <= _MAX_NAME_LENGTH and self._is_free(full_name):
            return full_name
        # The model chooses a tool by its own name, so the namespace is truncated first.
        suffix = f"__{original.name[:_MAX_NAME_SUFFIX_LENGTH]}"
        checksum = crc32(encode_json(original))
        while True:
            ending = f"_{checksum:08x}{suffix}"
            flat_name = original.namespace[: _MAX_NAME_LENGTH - len(ending)] + ending
            flat_name = _INVALID_NAME_CHARACTER.sub("_", flat_name)
            if self._is_free(flat_name):
                return flat_name
            checksum = crc32(b"%d" % len(self.originals), checksum)

    def _is_free(self, flat_name: str) -> bool:
        return flat_name not in self._plain_names and flat_name not in self.originals


def _flatten_declarations(owner: Fields, names: _NameTable) -> bool:
    """Flatten the list `owner["tools"]`, and return whether it changed."""
    tools: list[Value] = []
    is_changed = False
    for element in _list_elements(owner.get("tools")):
        tool = decode_fields(element)
        flat_tools = _flatten_namespace(tool, names)
        if not flat_tools and _flatten_reference(tool, names):
            flat_tools = [tool]
        tools += flat_tools or [element]
        is_changed = is_changed or bool(flat_tools)
    if is_changed:
        owner["tools"] = tools
    return is_changed


def _flatten_namespace(tool: Fields, names: _NameTable) -> list[Fields]:
    """Return the members of `tool` under flat names; [] if it is not a namespace."""
    namespace = decode_string(tool.get("name"))
    is_namespace = decode_string(tool.get("type")) == "namespace"
    if not is_namespace or not 0 < len(namespace) <= _MAX_NAMESPACE_LENGTH:
        return []
    members = _list_members(tool)
    for member in members:
        original = ToolName(namespace, decode_string(member["name"]))
        member["name"] = names.assign_name(original)
    # An MCP server's instructions are here. One copy keeps the prompt's size linear.
    description = decode_string(tool.get("description"))
    if description and members:
        own_description = decode_string(members[0].get("description"))
        members[0]["description"] = f"{description}\n\n{own_description}".rstrip()
    return members


def _flatten_reference(reference: Fields, names: _NameTable) -> bool:
    """Rename a call, result or tool choice, and return whether it had a namespace."""
    namespace = decode_string(reference.get("namespace"))
    name = decode_string(reference.get("name"))
    if not (namespace and name):
        return False
    reference["name"] = names.assign_name(ToolName(namespace, name))
    del reference["namespace"]
    return True


def _list_members(namespace: Fields) -> list[Fields]:
    """Return the tools of `namespace` that have a name and are not namespaces."""
    tools = [decode_fields(tool) for tool in _list_elements(namespace.get("tools"))]
    return [
        tool
        for tool in tools
        if decode_string(tool.get("name"))
        and decode_string(tool.get("type")) != "namespace"
    ]


def _list_elements(value: Value) -> list[Value]:
    return list(decode_list(value)) if get_json_type(value) is list else []


class CallRestorer:
    """Restores the calls in one uncompressed response body, chunk by chunk.

    Only an incomplete event is buffered, which a client could not dispatch yet.

    Args:
        originals: The result of `flatten_tools` for the request.
        is_stream: The body has server-sent events. Otherwise it is one JSON object.
    """

    def __init__(self, originals: Mapping[str, ToolName], *, is_stream: bool) -> None:
        self._originals = originals
        self._is_stream = is_stream
        self._buffer = bytearray()

    def convert_chunk(self, chunk: bytes) -> bytes:
        """Return the bytes to send for the next `chunk`, which may be none."""
        buffer = self._buffer
        search_offset = max(0, len(buffer) - _MAX_EVENT_END_LENGTH + 1)
        buffer += chunk
        events = []
        offset = 0
        if self._is_stream:
            for match in _EVENT_END.finditer(buffer, search_offset):
                events.append(self._restore_event(bytes(buffer[offset : match.end()])))
                offset = match.end()
        if len(buffer) - offset > _MAX_BUFFER_BYTES:
            events.append(bytes(buffer[offset:]))
            offset = len(buffer)
        del buffer[:offset]
        return b"".join(events)

    def flush_buffer(self) -> bytes:
        """Return the last bytes to send, after the end of the body."""
        data = bytes(self._buffer)
        if self._is_stream:
            return self._restore_event(data)
        return self._restore_json(data) or data

    def _restore_event(self, event: bytes) -> bytes:
        if b'"name"' not in event:
            return event
        lines = event.splitlines(keepends=True)
        indexes = [
            index for index, line in enumerate(lines) if line.startswith(b"data:")
        ]
        data = b" ".join(lines[index][len(b"data:") :].rstrip() for index in indexes)
        new_data = self._restore_json(data)
        if new_data is None:
            return event
        last_line = lines[indexes[-1]]
        line_end = last_line[len(last_line.rstrip(b"\r\n")) :]
        for index in indexes:
            lines[index] = b""
        lines[indexes[-1]] = b"data: " + new_data + line_end
        return b"".join(lines)

    def _restore_json(self, data: bytes) -> bytes | None:
        """Return the event or response `data` with its calls restored, if any."""
        try:
            fields = decode_object(data)
            item = decode_fields(fields.get("item"))
            response = decode_fields(fields.get("response"))
            if self._restore_call(item):
                fields["item"] = item
            elif self._restore_output(response):
                fields["response"] = response
            elif not (self._restore_output(fields) or self._restore_arguments(fields)):
                return None
        except (*DECODE_ERRORS, RecursionError, RequestError):
            return None
        return encode_json(fields)

    def _restore_output(self, response: Fields) -> bool:
        items = _list_elements(response.get("output"))
        is_changed = False
        for index, element in enumerate(items):
            item = decode_fields(element)
            if self._restore_call(item):
                items[index] = item
                is_changed = True
        if is_changed:
            response["output"] = items
        return is_changed

    def _restore_call(self, item: Fields) -> bool:
        original = self._originals.get(decode_string(item.get("name")))
        if original is None or decode_string(item.get("type")) not in _CALL_TYPES:
            return False
        item.update(name=original.name, namespace=original.namespace)
        return True

    def _restore_arguments(self, event: Fields) -> bool:
        """Restore the one event that has a call's name, but no namespace field."""
        original = self._originals.get(decode_string(event.get("name")))
        event_type = decode_string(event.get("type"))
        if original is None or event_type != "response.function_call_arguments.done":
            return False
        event["name"] = original.name
        return True
