"""Tests whether a request's structure caused its rejection, and finds a policy.

It keeps no state between searches.
"""

from collections.abc import Set
from enum import Enum

from msgspec import json

from ...conversion import Json
from ...policy import Policy
from ..backend import ProbeError
from ..policy_search import search_policy
from ..probes import (
    Rejection,
    build_marker,
    build_probe,
    build_probe_request,
    rewrite_body,
)
from .token_counts import GenerateCompletion, TokenCountRenderer

# The learner may send the first request twice, which makes 20.
MAX_SYNTHETIC_REQUEST_COUNT = 19

_SEARCHED_FIELDS = frozenset({"placement", "system_role", "alternate", "repairs"})
_RESERVED_REQUEST_COUNT = 4  # enough to find and repair one silent drop


class NoPolicy(Enum):
    """Why a search returned no policy. The values are for the log."""

    STRUCTURE_ACCEPTED = "the structure of the request is accepted"
    NOTHING_FITS = "under every policy the request is rejected or loses text"
    NO_TOKEN_COUNTS = "the backend reports no usage, so dropped text is undetectable"


async def search_stricter_policy(
    generate: GenerateCompletion,
    synthetic_request: Json,
    api: str,
    base_policy: Policy,
    fixed_fields: Set[str],
) -> Policy | NoPolicy:
    """Find a policy under which the backend renders all of `synthetic_request`.

    Args:
        synthetic_request: The structure of the rejected request, not yet rewritten.
        base_policy: The policy under which the request was rejected.
        fixed_fields: The fields of `base_policy` that the operator set.

    Raises:
        ProbeError: The backend failed in a way that the structure cannot explain.
    """
    renderer = TokenCountRenderer(api, generate)
    body = rewrite_body(json.encode(synthetic_request), api, base_policy)
    if not isinstance(await renderer.send_request(json.decode(body)), Rejection):
        return NoPolicy.STRUCTURE_ACCEPTED
    if await renderer.calibrate_padding():
        raise ProbeError("a single user message is rejected too")
    if not renderer.has_token_counts:
        return NoPolicy.NO_TOKEN_COUNTS

    # The search sends the structure again first, which rules out a transient failure.
    renderer.max_request_count = MAX_SYNTHETIC_REQUEST_COUNT - _RESERVED_REQUEST_COUNT
    policy = await _fit_request(renderer, synthetic_request, base_policy, fixed_fields)
    if policy == base_policy:
        return NoPolicy.STRUCTURE_ACCEPTED
    if policy is not None:
        renderer.max_request_count = MAX_SYNTHETIC_REQUEST_COUNT
        policy = await _fit_drop_sequences(renderer, policy, fixed_fields)

    # A rejected measurement uses one of its two requests, so the budget allows this.
    if renderer.was_last_request_rejected:
        await renderer.send_request(build_probe_request("U", api))
    if renderer.was_last_request_rejected:
        raise ProbeError("the backend began to reject every request")
    return policy or NoPolicy.NOTHING_FITS


async def _fit_request(
    renderer: TokenCountRenderer, request: Json, policy: Policy, fixed_fields: Set[str]
) -> Policy | None:
    """Return `policy` with the changes that `request` needs; None if none suffice."""
    result = await search_policy(
        renderer.render_requests,
        policy,
        renderer.api,
        requests=[request],
        allow_lossy=False,
        fixed_fields=fixed_fields,
    )
    return None if result.error else result.policy


async def _fit_drop_sequences(
    renderer: TokenCountRenderer, policy: Policy, fixed_fields: Set[str]
) -> Policy:
    """Return `policy` with the changes that prevent the known kinds of silent drop.

    No later rejection would reveal them. The most harmful are tested first.
    """

    async def fit_sequence(role_sequence: str, *fields: str) -> Policy | None:
        request = _build_drop_request(role_sequence, renderer.api)
        other_fields = {*fixed_fields, *_SEARCHED_FIELDS.difference(fields)}
        return await _fit_request(renderer, request, policy, other_fields)

    if policy.system_role:
        # Mistral Nemo drops the system prompt in a tool loop, and Gemma 3, which has
        # no tools, drops its second block.
        result = await fit_sequence("KUCT", "system_role", "repairs")
        policy = result or await fit_sequence("KU", "repairs") or policy
    # Text beside a call, an orphan result, and parallel calls.
    policy = await fit_sequence("UXTAUOAUPTT", "repairs", "alternate") or policy
    if not (policy.alternate or "user-first" in policy.repairs):
        policy = await fit_sequence("S", "repairs") or policy
    return policy


def _build_drop_request(role_sequence: str, api: str) -> Json:
    """Build the request for `role_sequence`, with a marker in each parallel call."""
    probe = build_probe(role_sequence)
    if "P" in role_sequence:
        index = role_sequence.index("P")
        for part, call in enumerate(probe.messages[index]["tool_calls"], 1):
            arguments = json.encode({"city": build_marker(index, "T", part)}).decode()
            call["function"] = call["function"] | {"arguments": arguments}
    return build_probe_request(probe, api)
