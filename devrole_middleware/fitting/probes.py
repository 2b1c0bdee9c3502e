"""Builds probes, in which each text is a unique marker, and checks their prompts.

A role sequence has one code for each message:

    S  system                      A  assistant            C  tool call
    K  system with two blocks      E  empty assistant      X  tool call with text
    D  developer                   U  user                 P  two parallel calls
    L  developer with two blocks   T  the next result      O  result with no call
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import json

from ..apis import DIALECTS, Json
from ..conversation.model import INSTRUCTION_ROLES
from ..policy import Policy
from ..request import parse_request, rewrite_request

INSTRUCTION_CODES = "SKDL"
# The code of a marker in a tool's definition, which may be anywhere in the prompt.
DEFINITION_CODE = "p"
MARKER_PATTERN = re.compile(r"mark\d+[a-z][12]")
TOOL_NAME = "weather"
TOOL_DESCRIPTION = "Forecasts rain"
ARGUMENT_VALUE = "Oslo"  # not a marker, because some templates print no calls
TOOL_ARGUMENTS = f'{{"city": "{ARGUMENT_VALUE}"}}'
# A PNG of 64 by 64 pixels. Vision models reject an image that is smaller than a patch.
IMAGE_BASE64 = (
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxz"
    "AAAAD0lEQVR42mNgGAWjgHwAAAJAAAHgTR1EAAAAAElFTkSuQmCC"
)
IMAGE_URL = f"data:image/png;base64,{IMAGE_BASE64}"
TOOLS: list[Json] = [
    {
        "type": "function",
        "function": {
            "name": TOOL_NAME,
            "description": TOOL_DESCRIPTION,
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "A city."}},
                "required": ["city"],
            },
        },
    }
]

_CALL_CODES = "CXP"
_COMBINABLE_SEQUENCE = re.compile("U[^SKDL]*[UTO]")
_NUMBERED_NAME = re.compile(r'(?<=mark)(?=\d+[a-z][12])|(?<="call)\d\d(?=\d{3}")')
_CODES_BY_ROLE = {
    "system": "SK",
    "developer": "DL",
    "user": "U",
    "assistant": "AECXP",
    "tool": "TO",
}
_ROLE_BY_CODE = {code: role for role, codes in _CODES_BY_ROLE.items() for code in codes}
# Within the model's turn, a template decides the order of reasoning, text and calls.
_MODEL_CODES = "arx"


class Probe(NamedTuple):
    """A conversation to render, in the Chat Completions format.

    Attributes:
        apis: The APIs that can express the conversation. Empty for all.
        verify_prompt: A further condition on a prompt that has every marker.
        is_combinable: Most backends render it, and its result does not depend on the
            turns around it. So it can share one request with others.
        request_fields: Top-level fields to add to the body, in the API's own format.
    """

    messages: list[Json]
    tools: Sequence[Json] = ()
    apis: tuple[str, ...] = ()
    verify_prompt: Callable[[str], bool] | None = None
    is_combinable: bool = False
    request_fields: Json | None = None


def build_probe(role_sequence: str) -> Probe:
    """Build the probe that has one message for each code of `role_sequence`."""
    messages = []
    pending_ids: list[str] = []
    for index, code in enumerate(role_sequence):
        if code in _CALL_CODES:
            call_count = 2 if code == "P" else 1
            pending_ids = [build_call_id(index * 2 + n) for n in range(call_count)]
            content = build_marker(index, code) if code == "X" else ""
            messages.append(build_calls(*pending_ids, content=content))
        elif code in "TO":
            call_id = pending_ids.pop(0) if code == "T" else build_call_id(99999)
            messages.append(build_message(index, code, tool_call_id=call_id))
        else:
            messages.append(build_message(index, code))
    has_calls = any(code in _CALL_CODES for code in role_sequence)
    is_combinable = bool(_COMBINABLE_SEQUENCE.fullmatch(role_sequence))
    return Probe(messages, TOOLS if has_calls else (), is_combinable=is_combinable)


def build_probes(*role_sequences: str) -> tuple[Probe, ...]:
    return tuple(build_probe(role_sequence) for role_sequence in role_sequences)


def combine_probes(probes: Sequence[Probe]) -> tuple[Probe, list[str]]:
    """Concatenate `probes`, with an answer between each two, into one conversation.

    Returns that probe, and the prefix that the markers of each part have in it.
    """
    numbers = [str(number) for number in range(10, 10 + len(probes))]
    messages: list[Json] = []
    tools: dict[str, Json] = {}
    fields: Json = {}
    for number, probe in zip(numbers, probes, strict=True):
        text = json.encode([[*probe.messages, build_message(9, "A")], probe.tools])
        new_messages, new_tools = json.decode(_NUMBERED_NAME.sub(number, text.decode()))
        if len(probe.messages) > 1 or not messages:  # else only its tools matter
            messages += new_messages
        tools |= {tool["function"]["name"]: tool for tool in new_tools}
        fields |= probe.request_fields or {}
    combined_probe = Probe(messages[:-1], list(tools.values()), request_fields=fields)
    return combined_probe, [f"mark{number}" for number in numbers]


def build_marker(index: int, role_code: str, part: int = 1) -> str:
    """Build the marker of block `part`, 1 or 2, of the message at `index`."""
    return f"mark{index}{role_code.lower()}{part}"


def build_call_id(index: int) -> str:
    """Build an id of nine alphanumerics, which every template accepts."""
    return f"call{index:05}"


def build_text_blocks(index: int, role_code: str) -> list[Json]:
    markers = [build_marker(index, role_code, part) for part in (1, 2)]
    return [{"type": "text", "text": marker} for marker in markers]


def build_message(index: int, role_code: str, **fields: Any) -> Json:
    """Build the message at `index`. `fields` add to its fields or replace them."""
    content: str | list[Json] = build_marker(index, role_code)
    if role_code == "E":
        content = ""
    elif role_code in "KL":
        content = build_text_blocks(index, role_code)
    return {"role": _ROLE_BY_CODE[role_code], "content": content, **fields}


def build_calls(*call_ids: str, arguments: str = TOOL_ARGUMENTS, **fields: Any) -> Json:
    """Build an assistant message with one tool call for each of `call_ids`."""
    function = {"name": TOOL_NAME, "arguments": arguments}
    calls = [
        {"id": call_id, "type": "function", "function": function}
        for call_id in call_ids
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


def find_markers(value: str | Sequence[Any] | Mapping[str, Any]) -> list[str]:
    """List the markers in the JSON `value`, in document order."""
    return MARKER_PATTERN.findall(json.encode(value).decode())


def describe_roles(role_sequence: str) -> str:
    """Spell out `role_sequence` for a log line: `system / user / call`."""
    return " / ".join(
        "call" if code in _CALL_CODES else _ROLE_BY_CODE[code] for code in role_sequence
    )


class Rejection(NamedTuple):
    """The backend's or the template's refusal to render a request."""

    message: str


type RenderResult = str | Rejection


def build_probe_request(probe: Probe | str, api: str = "chat") -> Json:
    """Build the body, less `model`, for `probe` or its role sequence on `api`."""
    if isinstance(probe, str):
        probe = build_probe(probe)
    request = DIALECTS[api].from_chat(probe.messages, list(probe.tools), 1)
    return request | (probe.request_fields or {})


def rewrite_body(body: bytes, api: str, policy: Policy) -> bytes:
    """Return the `body` that the backend receives under `policy`."""
    result = rewrite_request(parse_request(body, DIALECTS[api]), policy)
    return result.body if result else body


def find_render_error(
    result: RenderResult, request: Json, api: str, *, marker_prefix: str = ""
) -> str:
    """Describe how `result` fails to show each marker of `request` once, in order.

    Args:
        marker_prefix: Only the markers that start with this are checked.

    Returns:
        An empty string if it does not fail.
    """
    if isinstance(result, Rejection):
        return f"raises {result.message!r}"
    rendered_markers = MARKER_PATTERN.findall(result)
    rendered_counts = Counter(rendered_markers)
    for marker in find_markers(request):
        if not marker.startswith(marker_prefix):
            continue
        if rendered_counts[marker] == 0:
            return "silently drops a message's text"
        if rendered_counts[marker] > 1 and marker[-2] != DEFINITION_CODE:
            return "repeats a message's text"

    # The system prompt may be anywhere. Moving later text invalidates the prefix cache.
    items = request[DIALECTS[api].items_field]
    if isinstance(items, str):
        return ""
    has_system_field = bool(request.get("system") or request.get("instructions"))
    if items and not has_system_field and items[0].get("role") in INSTRUCTION_ROLES:
        items = items[1:]
    ordered_markers = [
        marker
        for marker in find_markers(items)
        if marker.startswith(marker_prefix)
        and marker[-2] not in _MODEL_CODES + DEFINITION_CODE
    ]
    marker_set = set(ordered_markers)
    rendered_order = [marker for marker in rendered_markers if marker in marker_set]
    if rendered_order != ordered_markers:
        return "reorders the messages"
    return ""
