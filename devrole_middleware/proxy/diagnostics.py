"""Explains rejections and ignored tools, for the log and the summary of `launch`."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..body.compression import decompress_body
from ..body.records import decode_blocks, get_fields
from ..body.values import decode_string
from ..errors import BodyParseError, RequestError
from ..fitting.backend import HTTPResponse, ProbeError
from ..fitting.learning.rejections import MAX_PREFIX_BYTES, extract_first_payload
from ..fitting.resolution import Limitation
from ..fitting.servers.session import parse_error_message
from ..pipeline import ProcessedRequest
from ..request import ParsedRequest

_MAX_ENTRY_COUNT = 100
_MAX_LABEL_LENGTH = 64
# A backend's message may quote the prompt or a key, so the log has a fixed text.
_CAUSE_BY_MESSAGE_PATTERN = {
    r"context[ _](size|length|window)|prompt is too long": (
        "the prompt exceeds the context size"
    ),
    r"system message must be at the beginning": (
        "the chat template allows only a leading system message"
    ),
    r"roles must alternate": "the chat template requires alternating roles",
    r"reasoning[ _.]effort": "the reasoning effort is not supported",
    r"grammar|json schema": "a JSON schema is not supported",
    r"jinja|template": "the chat template failed",
    r"model .*(not found|does not exist)": "the model was not found",
}
_CAUSE_BY_STATUS = {
    401: "authentication failed",
    403: "permission denied",
    413: "the request is too large",
    429: "a rate limit or quota was exceeded",
    503: "the backend is unavailable",
}
# The roles and block types that need each feature. Quotes inside a JSON string are
# escaped, so a message's text cannot match.
_PATTERN_BY_LIMITATION = {
    Limitation.TOOL_RESULTS: re.compile(
        rb'"(tool|tool_result|(function|custom_tool)_call_output)"\s*[,}]'
    ),
    Limitation.IMAGES: re.compile(
        rb'"(image|image_url|input_image)"\s*[,}]|"images"\s*:\s*\[\s*"'
    ),
}
_LABEL_BY_CODEX_NAMESPACE = {
    "collaboration": "subagents",
    "functions": "the default tools",
    "goals": "goals",
    "mcp_utils": "MCP resources",
    "message_user": "questions to the user",
    "multi_agent_v1": "subagents",
}


class IgnoredTool(NamedTuple):
    """Tools that the model does not see. `label` is what a user calls them."""

    label: str
    is_namespace: bool


class RejectionReason(NamedTuple):
    """`message` is the backend's own. It may quote a prompt, so it is never logged."""

    status: int
    message: str


class Diagnostics:
    """The problems that one worker has seen, up to a fixed number of each kind."""

    def __init__(self) -> None:
        self.ignored_tools: list[IgnoredTool] = []
        self._rejection_counts = Counter[RejectionReason]()
        self._last_reasons: dict[RejectionReason, RejectionReason] = {}

    def record_ignored_tools(self, request: ParsedRequest) -> list[IgnoredTool]:
        """Record the non-function tools of `request`, and return the new ones."""
        new_tools = []
        for tool in _list_non_function_tools(request):
            is_full = len(self.ignored_tools) >= _MAX_ENTRY_COUNT
            if not is_full and tool not in self.ignored_tools:
                self.ignored_tools.append(tool)
                new_tools.append(tool)
        return new_tools

    def record_rejection(self, reason: RejectionReason) -> None:
        """Count `reason`, together with those that differ only in their numbers."""
        key = reason._replace(message=re.sub(r"\d+", "", reason.message))
        if key in self._last_reasons or len(self._last_reasons) < _MAX_ENTRY_COUNT:
            self._rejection_counts[key] += 1
            self._last_reasons[key] = reason

    def get_most_frequent_rejection(self) -> tuple[RejectionReason, int] | None:
        """Return the most frequent reason and its count."""
        if not self._rejection_counts:
            return None
        [(key, count)] = self._rejection_counts.most_common(1)
        return self._last_reasons[key], count


def parse_rejection(status: int, prefix: bytes, encoding: str) -> RejectionReason:
    """Read the `prefix` of an error's body, whose Content-Encoding is `encoding`."""
    try:
        body = decompress_body(prefix[:MAX_PREFIX_BYTES], encoding, MAX_PREFIX_BYTES)
        message = parse_error_message(HTTPResponse(status, extract_first_payload(body)))
    except BodyParseError, RequestError, ProbeError:
        message = ""
    return RejectionReason(status, message)


def find_rejection_cause(reason: RejectionReason) -> str:
    """Return a fixed text for `reason` that is safe to log, or "" if it has none."""
    if reason.status in _CAUSE_BY_STATUS:
        return _CAUSE_BY_STATUS[reason.status]
    for pattern, cause in _CAUSE_BY_MESSAGE_PATTERN.items():
        if re.search(pattern, reason.message, re.IGNORECASE):
            return cause
    return ""


def list_missing_features(processed: ProcessedRequest) -> list[Limitation]:
    """List what `processed` needs and its model cannot render under any policy."""
    return [
        limitation
        for limitation in processed.resolution.limitations
        if _PATTERN_BY_LIMITATION[limitation].search(processed.request.data)
    ]


def format_ignored_tools(tools: Sequence[IgnoredTool]) -> str:
    """List `tools`, and name the flag if it would make any of them visible."""
    text = ", ".join(tool.label for tool in tools)
    if any(tool.is_namespace for tool in tools):
        text += ". To use MCP servers and subagents, pass --flatten-tools"
    return text


def format_mcp_server(name: str) -> str:
    """Return the label of the tools of the MCP server `name`."""
    return f"MCP server {_quote_name(name)}"


def _list_non_function_tools(request: ParsedRequest) -> list[IgnoredTool]:
    if request.dialect.api != "responses":
        return []
    declarations = list(decode_blocks(request.body.tools))
    for item in request.dialect.get_items(request.body) or ():
        if getattr(item, "type", "") == "additional_tools":
            declarations += decode_blocks(get_fields(item).get("tools"))
    return [
        IgnoredTool(
            _format_label(tool.type, decode_string(tool.name)), tool.type == "namespace"
        )
        for tool in declarations
        if tool.type != "function"
    ]


def _format_label(tool_type: object, name: str) -> str:
    if tool_type == "custom":
        return f"custom tool {_quote_name(name)}"
    if tool_type != "namespace":
        return "web search" if tool_type == "web_search" else "hosted tools"
    if name.startswith("mcp__"):
        return format_mcp_server(name.removeprefix("mcp__").removesuffix("__"))
    return _LABEL_BY_CODEX_NAMESPACE.get(name) or f"the {_quote_name(name)} tools"


def _quote_name(name: str) -> str:
    return f"`{ascii(name[:_MAX_LABEL_LENGTH])[1:-1]}`"
