"""Builds the request for a probe, and checks the prompt that it renders to."""

from collections import Counter
from typing import NamedTuple

from msgspec import json

from ..conversion import CONVERTERS, Json
from ..core.dialects import DIALECTS
from ..core.probes import MARKER_PATTERN, Probe, build_probe, find_markers
from ..policy import Policy
from ..request.parsing import parse_request
from ..request.rewriting import rewrite_request

_INSTRUCTION_ROLES = ("system", "developer")
# Within the model's turn, a template decides the order of reasoning, text and calls.
_MODEL_CODES = "arx"


class Rejection(NamedTuple):
    """The backend's or the template's refusal to render a request."""

    message: str


type RenderResult = str | Rejection


def build_probe_request(
    probe: Probe | str, api: str = "chat", policy: Policy | None = None
) -> Json:
    """Build the body, less `model`, that sends `probe` to `api` under `policy`.

    Args:
        probe: A probe, or its role sequence.
        policy: None leaves the conversation unchanged.
    """
    if isinstance(probe, str):
        probe = build_probe(probe)
    request = CONVERTERS[api].from_chat(probe.messages, list(probe.tools), 1)
    request |= probe.request_fields or {}
    if policy is None:
        return request
    rewritten_request: Json = json.decode(
        rewrite_body(json.encode(request), api, policy)
    )
    return rewritten_request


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
    markers = [each for each in find_markers(request) if each.startswith(marker_prefix)]
    for marker in markers:
        if rendered_counts[marker] == 0:
            return "silently drops a message's text"
        if rendered_counts[marker] > 1:
            return "repeats a message's text"

    # The system prompt may be anywhere. Moving later text invalidates the prefix cache.
    items = request[DIALECTS[api].items_field]
    if isinstance(items, str):
        return ""
    has_system_field = bool(request.get("system") or request.get("instructions"))
    if items and not has_system_field and items[0].get("role") in _INSTRUCTION_ROLES:
        items = items[1:]
    ordered_markers = [
        marker
        for marker in find_markers(items)
        if marker.startswith(marker_prefix) and marker[-2] not in _MODEL_CODES
    ]
    if (
        list(filter(set(ordered_markers).__contains__, rendered_markers))
        != ordered_markers
    ):
        return "reorders the messages"
    return ""
