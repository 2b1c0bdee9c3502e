"""Builds a synthetic request: the structure of a client's request, with no content.

Only the field names and values listed here are copied, so nothing that a client wrote
is sent again. Defects of the history are kept, since they may be the cause of the
rejection: blank and null values, the form of call ids, and malformed arguments.
"""

from typing import Any, NamedTuple

from msgspec import DecodeError, json

from ...apis import Json
from ...policy import EFFORT_LEVELS
from ...request import ParsedRequest
from ..probes import (
    TOOL_ARGUMENTS,
    TOOL_NAME,
    TOOLS,
    build_marker,
    build_probe,
    build_probe_request,
)
from .token_counts import set_output_limit

MAX_OBJECT_COUNT = 5000

_MAX_DEPTH = 4  # item, tool result, block or call, function
_MAX_ID_LENGTH = 100
_REASONING_TEXT = "Thinking."
_BILLING_LINE_PREFIX = "x-anthropic-billing-header:"
# A black PNG of 32 x 32 pixels. Some vision models reject smaller images.
_IMAGE_BASE64 = (
    "iVBORw0KGgoAAAANSUhEUgAAACAAAAAgCAAAAABWESUoAAAAEklEQVR42mNgGAWjYBSMAuwAAAQg"
    "AAF8we+4AAAAAElFTkSuQmCC"
)
_IMAGE_URL = f"data:image/png;base64,{_IMAGE_BASE64}"

_CODE_BY_ROLE = {
    "system": "S",
    "developer": "D",
    "user": "U",
    "assistant": "A",
    "tool": "T",
    "function": "T",
}
_RESULT_TYPES = ("tool_result", "function_call_output", "custom_tool_call_output")
_REASONING_TYPES = ("reasoning", "thinking", "reasoning_text", "summary_text")
_TYPES = (
    *_RESULT_TYPES,
    *_REASONING_TYPES,
    *("message", "text", "input_text", "output_text"),
    *("function", "function_call", "custom_tool_call", "tool_use"),
    *("image", "image_url", "input_image"),
)
_TEXT_FIELDS = ("content", "text", "output")
_REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking", "summary")
_ID_FIELDS = ("id", "call_id", "tool_call_id", "tool_use_id")
_NULLABLE_FIELDS = (
    *_TEXT_FIELDS,
    *_REASONING_FIELDS,
    *_ID_FIELDS,
    *("type", "name", "arguments", "input", "tool_calls", "function_call"),
    *("refusal", "audio", "annotations", "images", "status"),
)
_PLACEHOLDER_BY_FIELD: Json = {
    "cache_control": {"type": "ephemeral"},
    "clear_at": "next_user_message",
    "signature": "",
    "status": "completed",
    "tool_name": TOOL_NAME,
    "source": {"type": "base64", "media_type": "image/png", "data": _IMAGE_BASE64},
}
# A request that continues a stored conversation cannot be reproduced without it.
_CONTINUATION_FIELDS = ("previous_response_id", "conversation", "thread")
_SIGNATURE_FIELDS = ("signature", "encrypted_content", "extra_content")
_MIN_OUTPUT_TOKENS_BY_API = {"responses": 16}


class SyntheticRequest(NamedTuple):
    """The structure of a client's request.

    Attributes:
        body: A body with no `model`, in which a marker replaces each text.
        fields: The top-level fields of `body` that a policy can change.
        limit_field: The name that a chat request gives its output limit.
        signed_request: If the client's history has signatures, which cannot be copied:
            a well-formed conversation that also lacks them.
    """

    api: str
    body: Json
    fields: Json
    limit_field: str = "max_tokens"
    signed_request: Json | None = None

    def add_output_limit(self, body: Json) -> Json:
        """Return a copy of `body` with the smallest limit, in the client's field."""
        limit = _MIN_OUTPUT_TOKENS_BY_API.get(self.api, 1)
        body = set_output_limit(body, self.api, limit)
        if self.api == "chat":
            body[self.limit_field] = body.pop("max_tokens")
        return body


def build_synthetic_request(request: ParsedRequest) -> SyntheticRequest | None:
    """Return None if `request` has no conversation that can be reproduced."""
    dialect = request.dialect
    try:
        body = json.decode(request.data)
    except DecodeError, UnicodeDecodeError, RecursionError:
        return None
    if any(body.get(field) for field in _CONTINUATION_FIELDS):
        return None

    tools = TOOLS if body.get("tools") else []
    converter = dialect
    synthetic_request = converter.from_chat([], tools, 1)
    copier = _StructureCopier()
    if dialect.system_field and body.get(dialect.system_field):
        system_prompt = copier.copy_content(body[dialect.system_field], "S")
        synthetic_request[dialect.system_field] = system_prompt
    items = copier.copy_content(body.get(dialect.items_field), "U")
    if not items or copier.object_count > MAX_OBJECT_COUNT:
        return None
    synthetic_request[dialect.items_field] = items

    fields: Json = {}
    effort_level = converter.get_effort_level(body)
    if effort_level in EFFORT_LEVELS:
        fields |= converter.build_effort_fields(effort_level)
    limit_field = "max_tokens"
    if body.get("max_completion_tokens") is not None:
        limit_field = "max_completion_tokens"
    signed_request = None
    if copier.has_signatures:
        probe = build_probe("UCT" if tools else "UAU")
        if dialect.api != "chat":  # on chat, Gemini signs the call itself
            probe.messages[1]["reasoning_content"] = _REASONING_TEXT
        signed_request = build_probe_request(probe, dialect.api)
    return SyntheticRequest(
        dialect.api, synthetic_request | fields, fields, limit_field, signed_request
    )


class _StructureCopier:
    """Copies the items and blocks of one request.

    A `role_code` of None marks reasoning, which templates may drop by design and which
    therefore gets no marker.
    """

    def __init__(self) -> None:
        self.object_count = 0
        self.has_signatures = False
        self._marker_count = 0
        self._id_indexes: dict[str, int] = {}
        self._speaker_indexes: dict[str, int] = {}

    def copy_content(self, value: Any, role_code: str | None, depth: int = 0) -> Any:
        """Copy a text, or a list of items or blocks less those of unknown kinds."""
        if isinstance(value, str):
            return self._replace_text(value, role_code)
        if not isinstance(value, list) or depth >= _MAX_DEPTH:
            return None
        copies = []
        for each in value:
            if self.object_count > MAX_OBJECT_COUNT:
                break
            if _is_reproducible(each):
                copies.append(self._copy_object(each, role_code, depth + 1))
        return copies

    def _copy_object(self, value: Json, role_code: str | None, depth: int) -> Json:
        self.object_count += 1
        if "role" in value:
            role_code = _CODE_BY_ROLE[value["role"]]
        elif value.get("type") in _RESULT_TYPES:
            role_code = "T"
        elif value.get("type") in _REASONING_TYPES:
            role_code = None

        if any(value.get(field) for field in _SIGNATURE_FIELDS):
            self.has_signatures = True

        copy: Json = {}
        for field, each in value.items():
            if each is None:
                if field in _NULLABLE_FIELDS:
                    copy[field] = None
            elif field in ("role", "type"):
                copy[field] = each
            elif field in _TEXT_FIELDS or field == "tool_calls":
                copy[field] = self.copy_content(each, role_code, depth)
            elif field in _REASONING_FIELDS:
                copy[field] = self.copy_content(each, None, depth)
            elif field in _ID_FIELDS:
                copy[field] = self._replace_id(each)
            elif field in _PLACEHOLDER_BY_FIELD:
                copy[field] = _PLACEHOLDER_BY_FIELD[field]
            elif field in ("function", "function_call") and isinstance(each, dict):
                copy[field] = {"name": TOOL_NAME}
                if "arguments" in each:
                    copy[field]["arguments"] = _replace_arguments(each["arguments"])
            elif field in ("arguments", "input"):
                copy[field] = _replace_arguments(each)
            elif field == "name":
                copy[field] = self._replace_name(each, value.get("role"))
            elif field == "image_url":
                copy[field] = _IMAGE_URL if type(each) is str else {"url": _IMAGE_URL}
            elif field == "images":
                copy[field] = [_IMAGE_BASE64] if each else []
        return copy

    def _replace_text(self, text: str, role_code: str | None) -> str:
        if not text.strip():
            return " " if text else ""
        if role_code is None:
            return _REASONING_TEXT
        self._marker_count += 1
        return build_marker(self._marker_count, role_code)

    def _replace_id(self, value: Any) -> str:
        """Return an id of the same length and form. Equal ids stay equal."""
        if not isinstance(value, str) or not value:
            return ""
        index = self._id_indexes.setdefault(value, len(self._id_indexes))
        prefix = "c" if value.isascii() and value.isalnum() else "c_"
        return prefix + str(index).zfill(min(len(value), _MAX_ID_LENGTH) - len(prefix))

    def _replace_name(self, name: Any, role: str | None) -> str:
        """Return the tool's name, or a speaker's. Different speakers stay different."""
        if role in (None, "tool", "function"):
            return TOOL_NAME
        index = self._speaker_indexes.setdefault(str(name), len(self._speaker_indexes))
        return f"speaker{index}"


def _is_reproducible(value: Any) -> bool:
    """Return whether `value` is an item, a block or a call of a known kind."""
    if not isinstance(value, dict):
        return False
    if "role" in value and value["role"] not in tuple(_CODE_BY_ROLE):
        return False
    if str(value.get("text")).startswith(_BILLING_LINE_PREFIX):
        return False  # servers delete this block
    if value.get("type") in (None, ""):
        return "role" in value or "function" in value or "text" in value
    return value["type"] in _TYPES


def _replace_arguments(arguments: Any, *, is_decoded: bool = False) -> Any:
    """Return placeholder arguments that have the same defect as `arguments`, if any."""
    if isinstance(arguments, dict):
        return json.decode(TOOL_ARGUMENTS) if arguments else {}
    if not isinstance(arguments, str):
        return None if arguments is None else []
    if is_decoded:
        return TOOL_ARGUMENTS
    if not arguments.strip():
        return ""
    try:
        value = json.decode(arguments)
    except DecodeError, RecursionError:
        return TOOL_ARGUMENTS[:-2]
    return json.encode(_replace_arguments(value, is_decoded=True)).decode()
