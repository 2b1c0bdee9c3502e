"""Keeps late instructions in a prompt that Ollama truncates.

Ollama drops the oldest turns of a prompt that exceeds the context, but keeps their
system messages, so it would drop a note where it kept the original instruction. Such a
request is rewritten under `hoist-all`. Truncation has already invalidated the prefix
cache, so that costs nothing.
"""

from collections.abc import Mapping
from copy import replace
from typing import Any

from msgspec import json

from ..apis import DIALECTS, Json
from ..body.values import DECODE_ERRORS
from ..request import RewriteResult, rewrite_request
from .backend import Backend, ProbeError
from .probing import create_session
from .resolution import Resolution
from .servers.emulation import CONVERSION_ERRORS
from .servers.ollama import Ollama
from .servers.session import ProbeSession

_FIRST_TURN_MARKER = "devrole0first0turn"
_TEMPLATE_TOKEN_COUNT = 1024  # an allowance for the text that a template adds


async def hoist_on_overflow(
    result: RewriteResult,
    resolution: Resolution,
    backend: Backend,
    load_options: Mapping[str, Any] | None,
) -> tuple[RewriteResult | None, Resolution]:
    """Return `result` and `resolution`, or replacements if a note would be dropped.

    Args:
        load_options: The result of `get_load_options` for the request.
    """
    server = resolution.server
    has_notes = result.policy.system_role and result.report.noted
    if not (has_notes and backend.sender and isinstance(server, Ollama)):
        return result, resolution
    session = create_session(resolution, backend, load_options)
    if backend.timeout_seconds:
        session = replace(session, timeout_seconds=backend.timeout_seconds)
    try:
        body = _encode_body(result)
    except TypeError, ValueError:
        return result, resolution
    # A token is at least one byte long.
    max_token_count = len(body) + _TEMPLATE_TOKEN_COUNT
    if max_token_count <= _get_min_context_length(server, session):
        return result, resolution

    try:
        payload = _build_marked_payload(
            server, body, result.request.dialect.api, session.api
        )
        prompt = await server.render_payload(session, payload)
    except (ProbeError, RecursionError, *DECODE_ERRORS, *CONVERSION_ERRORS):
        return result, resolution  # the request itself will get Ollama's error
    if not isinstance(prompt, str) or _FIRST_TURN_MARKER in prompt:
        return result, resolution
    policy = replace(resolution.policy, placement="hoist-all")
    new_result = rewrite_request(result.request, policy, resolution.source)
    return new_result, replace(resolution, policy=policy)


def _encode_body(result: RewriteResult) -> bytes:
    """Return the JSON of the new body. A mapping may have fields that are not JSON."""
    if isinstance(result.body, bytes):
        return result.body
    names = result.body.keys() & result.request.dialect.scanner.inspected_fields
    # `dict` converts the pydantic messages that callers replay from responses.
    return json.encode({name: result.body[name] for name in names}, enc_hook=dict)


def _get_min_context_length(server: Ollama, session: ProbeSession) -> float:
    """Return a lower bound of the context length, since Ollama may cap `num_ctx`."""
    options = json.decode(session.credentials.load_options).get("options", {})
    if isinstance(options.get("num_ctx"), int | float):
        return float(min(server.context_length, options["num_ctx"]))
    return server.context_length


def _build_marked_payload(
    server: Ollama, body: bytes, api: str, upstream_api: str
) -> Json:
    """Convert `body`, and add a marker that is lost if the first turn is dropped."""
    payload = server.convert_request(json.decode(body), api)
    if upstream_api == "ollama" and api != "ollama":  # as LiteLLM converts it
        tools = payload.get("tools") or []
        payload = DIALECTS["ollama"].from_chat(payload["messages"], tools, 1)
    roles = [message["role"] for message in payload["messages"]]
    message = payload["messages"][roles.index("user")]
    content = message.get("content") or ""
    if isinstance(content, list):
        content.insert(0, {"type": "text", "text": _FIRST_TURN_MARKER})
    else:
        message["content"] = _FIRST_TURN_MARKER + content
    return {"truncate": True} | payload
