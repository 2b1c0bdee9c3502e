"""Builds a synthetic request: the structure of a client's request, with no content.

The dialect parses the conversation into parts and writes them back. In between, every
record is rebuilt from the fixed names and values in this module, so nothing that a
client wrote is sent again. Defects of the history are kept, since they may be the cause
of the rejection: blank and null values, the form of call ids, and malformed arguments.
"""

from typing import Any, NamedTuple

from msgspec import DecodeError, json

from ...apis import Dialect, Json
from ...body.records import build_record, decode_blocks, encode_json, get_fields
from ...body.values import (
    ABSENT,
    DECODE_ERRORS,
    Fields,
    Value,
    decode_fields,
    decode_string,
    get_json_type,
    get_string,
    is_blank,
    is_non_empty,
    is_null,
)
from ...conversation.content import IMAGE_TYPES, TEXT_TYPES, is_billing_line
from ...conversation.model import (
    EXEMPT,
    NON_TURN_KINDS,
    OTHER,
    REASONING,
    Message,
    Part,
    ToolCall,
    ToolResult,
)
from ...errors import RequestError
from ...policy import EFFORT_LEVELS, OUTPUT_LIMIT_FIELDS, Policy
from ...repairs.metadata import is_removable
from ...repairs.tools import list_tools
from ...request import ParsedRequest
from ..probes import (
    ARGUMENT_VALUE,
    IMAGE_BASE64,
    IMAGE_URL,
    TOOL_ARGUMENTS,
    TOOL_NAME,
    TOOLS,
    build_marker,
    build_probe,
    build_probe_request,
)
from ..tool_probes import HOSTED_CALL_ITEM, TEXT_FILE, build_declaration
from .synthetic_tools import copy_suspect_tools
from .token_counts import set_output_limit

MAX_OBJECT_COUNT = 5000

_MAX_ID_LENGTH = 100
_MIN_OUTPUT_TOKENS_BY_API = {"responses": 16}
_REASONING_TEXT = "Thinking."

_CODE_BY_ROLE = {"system": "S", "developer": "D", "user": "U", "assistant": "A"}
_REASONING_TYPES = frozenset({"thinking", "reasoning_text", "summary_text"})
_BLOCK_TYPES = TEXT_TYPES | IMAGE_TYPES | _REASONING_TYPES
# The values of `role` and `type` that are copied.
_LABELS = {
    *_CODE_BY_ROLE,
    *_BLOCK_TYPES,
    *("", "tool", "message", "reasoning", "tool_use", "tool_result", "function"),
    *("function_call", "function_call_output"),
    *("custom", "custom_tool_call", "custom_tool_call_output"),
}
_REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking", "summary")
_SIGNATURE_FIELDS = ("signature", "encrypted_content", "extra_content")
_PLACEHOLDER_BY_FIELD: Json = {
    "name": TOOL_NAME,
    "tool_name": TOOL_NAME,
    "input": ARGUMENT_VALUE,
    "custom": {"name": TOOL_NAME, "input": ARGUMENT_VALUE},
    "function_call": {"name": TOOL_NAME, "arguments": TOOL_ARGUMENTS},
    "cache_control": {"type": "ephemeral"},
    "clear_at": "next_user_message",
    "signature": "",
    "status": "completed",
    "source": {"type": "base64", "media_type": "image/png", "data": IMAGE_BASE64},
    "images": [IMAGE_BASE64],
    "tool_calls": [],  # the dialect writes the calls, if there are any
}
_NULLABLE_FIELDS = {
    *_PLACEHOLDER_BY_FIELD,
    *_REASONING_FIELDS,
    *("content", "text", "output", "type", "arguments"),
    *("id", "call_id", "tool_call_id", "tool_use_id"),
    *("refusal", "audio", "annotations"),
}
_TEXT_FILE = {"filename": "a.txt", **TEXT_FILE}
_STAND_IN_BY_BLOCK_TYPE: dict[object, Json] = {
    "file": {"file": _TEXT_FILE},
    "input_file": _TEXT_FILE,
    "document": {"source": {"type": "text", "media_type": "text/plain", "data": "a"}},
    "search_result": {
        "source": "a",
        "title": "a",
        "content": [{"type": "text", "text": "a"}],
    },
    "tool_reference": {"tool_name": TOOL_NAME},
    "server_tool_use": {"id": "", "name": "web_search", "input": {}},
    "web_search_tool_result": {"tool_use_id": "", "content": []},
}
_SHELL_ITEMS: list[Json] = [
    {
        "type": "local_shell_call",
        "status": "completed",
        "action": {"type": "exec", "command": ["ls"], "env": {}},
    },
    {"type": "local_shell_call_output", "output": "a"},
]
_METADATA_PLACEHOLDERS: Json = {
    "client_metadata": {"user_id": "devrole"},
    "metadata": {"user_id": "devrole"},
    "prompt_cache_key": "devrole",
    "prompt_cache_retention": "24h",
    "safety_identifier": "devrole",
    "store": False,
    "user": "devrole",
}


class SyntheticRequest(NamedTuple):
    """The structure of a client's request.

    Attributes:
        body: A body with no `model`, in which a marker replaces each text.
        fields: The top-level fields of `body` that a policy can change.
        tool_fields: Its tools and its tool choice, if a policy can change them.
        limit_fields: The names that a chat request gives its output limit.
        signed_request: If the client's history has signatures, which cannot be copied:
            a well-formed conversation that also lacks them.
    """

    api: str
    body: Json
    fields: Json
    limit_fields: tuple[str, ...] = ()
    signed_request: Json | None = None
    tool_fields: Json | None = None

    def add_output_limit(self, body: Json) -> Json:
        """Return a copy of `body` with the smallest limit, in the client's field."""
        limit = _MIN_OUTPUT_TOKENS_BY_API.get(self.api, 1)
        body = set_output_limit(body, self.api, limit)
        if self.api == "chat" and self.limit_fields:
            body |= dict.fromkeys(self.limit_fields, body.pop("max_tokens"))
        return body


def build_synthetic_request(request: ParsedRequest) -> SyntheticRequest | None:
    """Build the structure of `request`; None if it cannot be reproduced."""
    dialect = request.dialect
    items = dialect.get_items(request.body)
    if not items or type(items[0]) is list or len(items) > MAX_OBJECT_COUNT:
        return None
    if dialect.get_context(request.body, Policy(), False).is_continuation:
        return None
    client_fields = get_fields(request.body)
    tools = TOOLS if is_non_empty(client_fields.get("tools")) else []
    body = dialect.from_chat([], tools, 1)
    copier = _StructureCopier(dialect)
    try:
        system_prompt = dialect.get_system_prompt(request.body)
        if not is_null(system_prompt):
            body[dialect.system_field] = copier.copy_content(system_prompt, "S")
        parts = copier.copy_parts(dialect.parse_items(items, 0, len(items)))
        fields = _copy_request_fields(dialect, client_fields)
        tool_fields = _copy_tool_fields(request, copier.declared_tools)
    except (RequestError, RecursionError, *DECODE_ERRORS):
        return None
    if not parts or copier.object_count > MAX_OBJECT_COUNT:
        return None
    body[dialect.items_field] = dialect.write_parts(parts)

    signed_request = None
    if copier.has_signatures:
        probe = build_probe("UCT" if tools else "UAU")
        if dialect.api != "chat":  # on chat, Gemini signs the call itself
            probe.messages[1]["reasoning_content"] = _REASONING_TEXT
        signed_request = build_probe_request(probe, dialect.api)
    limit_fields = tuple(name for name in OUTPUT_LIMIT_FIELDS if name in client_fields)
    body = json.decode(encode_json(body | fields | tool_fields))
    return SyntheticRequest(
        dialect.api, body, fields, limit_fields, signed_request, tool_fields
    )


def _copy_tool_fields(request: ParsedRequest, declared_tools: list[Value]) -> Json:
    """Return the tools and the tool choice; nothing if no backend would reject them."""
    dialect = request.dialect
    tools = copy_suspect_tools(dialect, [*list_tools(request.body), *declared_tools])
    fields = {}
    if dialect.get_chosen_name(request.body):
        fields = dialect.build_tool_choice(TOOL_NAME)
    if tools or fields:
        fields["tools"] = dialect.from_chat([], [*TOOLS, *tools], 1)["tools"]
    return fields


def _copy_request_fields(dialect: Dialect, client_fields: Fields) -> Json:
    """Return the effort level and the metadata fields that the client has set."""
    fields = {}
    for name, placeholder in _METADATA_PLACEHOLDERS.items():
        if name in client_fields and is_removable(name, client_fields[name]):
            fields[name] = placeholder
    for name, *path in dialect.effort_paths:
        value = client_fields.get(name, ABSENT)
        level = decode_string(decode_fields(value).get(path[0]) if path else value)
        if level in EFFORT_LEVELS:
            fields[name] = {path[0]: level} if path else level
    return fields


class _StructureCopier:
    """Replaces the values in the parts of one request.

    A `role_code` of None marks reasoning, which templates may drop by design and which
    therefore gets no marker.
    """

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self.declared_tools: list[Value] = []
        self.object_count = 0
        self.has_signatures = False
        self._marker_count = 0
        self._id_indexes: dict[str, int] = {}
        self._speaker_indexes: dict[str, int] = {}

    def copy_parts(self, parts: list[Part]) -> list[Part]:
        """Return the `parts` of a known kind, edited in place or replaced."""
        # A holder that has only results is not a part itself.
        holders = {part.holder for part in parts if isinstance(part, ToolResult)}
        for holder in holders.difference(parts):
            if holder:
                self._edit_message(holder)
        new_parts = []
        for part in parts:
            if isinstance(part, Message):
                stand_ins = self._build_stand_ins(part)
                new_parts += stand_ins
                if stand_ins and not is_non_empty(part.content):
                    continue
            if not _is_reproducible(part):
                continue
            if isinstance(part, ToolCall):
                self._edit_call(part)
            elif isinstance(part, ToolResult):
                self._edit_result(part)
            else:
                self._edit_message(part)
            new_parts.append(part)
        return new_parts

    def _build_stand_ins(self, message: Message) -> list[Part]:
        """Build fixed parts if `message` declares tools, or calls a hosted one."""
        dialect = self._dialect
        item_type = decode_string(get_fields(message.record).get("type"))
        items: list[Json] = []
        if item_type.endswith("_call"):
            item_id = f"hosted{self.object_count}"
            items = [HOSTED_CALL_ITEM | {"id": f"ws_{item_id}"}]
            if message.opaque_call_ids:
                ids = {"id": f"lsh_{item_id}", "call_id": item_id}
                items = [item | ids for item in _SHELL_ITEMS]
        elif message.kind in NON_TURN_KINDS:
            changes = dialect.extract_tool_changes(message)
            if changes is not None:
                self.declared_tools += [
                    change.definition
                    for change in changes
                    if change.definition is not ABSENT
                ]
                function = TOOLS[0]["function"] | {"name": f"added{self.object_count}"}
                tool = TOOLS[0] | {"function": function}
                items = [build_declaration(dialect.api, tool)]
        if not items:
            return []
        self.object_count += len(items)
        body = dialect.scanner.read_fields({dialect.items_field: items})
        return dialect.parse_items(dialect.get_items(body) or [], 0, len(items))

    def copy_content(self, content: Value, role_code: str | None) -> Value:
        """Copy a text, or a list of blocks less those of unknown types."""
        string = get_string(content)
        if string is not None:
            if not string or is_blank(string):
                return " " if string else ""
            if role_code is None:
                return _REASONING_TEXT
            self._marker_count += 1
            return build_marker(self._marker_count, role_code)
        if get_json_type(content) is not list:
            return ABSENT if content is ABSENT else None
        blocks = []
        for block in decode_blocks(content):
            if self.object_count > MAX_OBJECT_COUNT:
                break
            text = get_string(block.text)
            is_known = block.type in _BLOCK_TYPES if block.type else text is not None
            # Servers delete a block that has the billing line.
            if is_known and not (text and is_billing_line(text)):
                code = None if block.type in _REASONING_TYPES else role_code
                copy = self._copy_record(block)
                if text is not None:
                    copy = copy.__replace__(text=self.copy_content(text, code))
                blocks.append(copy)
            else:
                blocks += self._build_stand_in_blocks(block)
        return blocks

    def _build_stand_in_blocks(self, block: Any) -> list[Any]:
        """Build a fixed block for an attachment, or a hosted tool's call or result."""
        block_type = block.type or ""
        if block_type.endswith("_tool_use"):
            block_type = "server_tool_use"
        elif block_type.endswith("_tool_result"):
            block_type = "web_search_tool_result"
        attachment = self._dialect.parse_attachment(block)
        # Only a lossy repair, which is never learned, removes a binary file.
        is_binary = attachment and attachment.content is None
        if is_binary or block_type not in _STAND_IN_BY_BLOCK_TYPE:
            return []
        self.object_count += 1
        fields = {"type": block_type, **_STAND_IN_BY_BLOCK_TYPE[block_type]}
        for name in fields.keys() & {"id", "tool_use_id"}:
            fields[name] = "srvtoolu_" + (self._replace_id(getattr(block, name)) or "")
        return [build_record(block, fields)]

    def _edit_message(self, message: Message) -> None:
        name = decode_string(message.record.name)
        message.record = self._copy_record(message.record)
        message.role = message.record.role
        if name:  # different speakers stay different
            index = self._speaker_indexes.setdefault(name, len(self._speaker_indexes))
            message.update_fields(name=f"speaker{index}")
        role_code = _CODE_BY_ROLE.get(decode_string(message.role))
        message.set_content(self.copy_content(message.content, role_code))
        message.calls = [call for call in message.calls if _is_reproducible(call)]
        for call in message.calls:
            self._edit_call(call)

    def _edit_call(self, call: ToolCall) -> None:
        call.record = self._copy_record(call.record)
        call.id = self._replace_id(call.id)
        call.name = TOOL_NAME
        call.arguments = _replace_arguments(call.arguments)
        call.is_changed = True

    def _edit_result(self, result: ToolResult) -> None:
        result.record = self._copy_record(result.record)
        result.call_id = self._replace_id(result.call_id)
        result.name = TOOL_NAME
        result.set_content(self.copy_content(result.content, "T"))

    def _copy_record(self, record: Any) -> Any:
        """Return a record with placeholders for the known fields of `record`."""
        self.object_count += 1
        fields: Fields = {}
        for name, value in get_fields(record).items():
            if name in _SIGNATURE_FIELDS and is_non_empty(value):
                self.has_signatures = True
            if is_null(value):
                if name in _NULLABLE_FIELDS:
                    fields[name] = None
            elif name in ("role", "type"):
                if decode_string(value) in _LABELS:
                    fields[name] = decode_string(value)
            elif name == "id":
                fields[name] = self._replace_id(value)
            elif name == "function":  # the dialect writes arguments that are not null
                fields[name] = {"name": TOOL_NAME, "arguments": None}
            elif name == "image_url":
                is_string = get_json_type(value) is str
                fields[name] = IMAGE_URL if is_string else {"url": IMAGE_URL}
            elif name in _REASONING_FIELDS:
                fields[name] = self.copy_content(value, None)
            elif name == "images" and not is_non_empty(value):
                fields[name] = []
            elif name in _PLACEHOLDER_BY_FIELD:
                fields[name] = _PLACEHOLDER_BY_FIELD[name]
        return build_record(record, fields)

    def _replace_id(self, value: Value) -> Value:
        """Return an id of the same length and form. Equal ids stay equal."""
        if is_null(value):
            return ABSENT
        text = decode_string(value)
        if not text:
            return ""
        index = self._id_indexes.setdefault(text, len(self._id_indexes))
        prefix = "c" if text.isascii() and text.isalnum() else "c_"
        return prefix + str(index).zfill(min(len(text), _MAX_ID_LENGTH) - len(prefix))


def _is_reproducible(part: Part) -> bool:
    if isinstance(part, Message):
        is_turn = part.role in _CODE_BY_ROLE and part.kind not in (EXEMPT, OTHER)
        return (is_turn or part.kind is REASONING) and not part.opaque_call_ids
    return part.tool_type != "built-in"


def _replace_arguments(arguments: Value, *, is_decoded: bool = False) -> Value:
    """Return placeholder arguments that have the same defect as `arguments`, if any."""
    json_type = get_json_type(arguments)
    if json_type is dict:
        return json.decode(TOOL_ARGUMENTS) if is_non_empty(arguments) else {}
    if json_type is not str:
        return None if is_null(arguments) else []
    if is_decoded:
        return TOOL_ARGUMENTS
    text = decode_string(arguments)
    if not text.strip():
        return ""
    try:
        value = json.decode(text)
    except DecodeError, RecursionError:
        return TOOL_ARGUMENTS[:-2]
    return json.encode(_replace_arguments(value, is_decoded=True)).decode()
