"""Probes an upstream, to identify it and find the policy that a model needs."""

from collections.abc import Callable, Hashable, Mapping
from copy import replace
from typing import Any, NamedTuple

from msgspec import json

from ..apis import Json
from ..policy import Placement
from .backend import Backend, FailureKind, ProbeError
from .credentials import ProbeCredentials
from .policy_search import ProbeResult, search_policy
from .probes import Rejection, RenderResult, build_probe_request, find_render_error
from .resolution import Resolution
from .servers.base import InferenceServer
from .servers.detection import detect_server
from .servers.session import (
    MODEL_LOAD_TIMEOUT_SECONDS,
    ProbeSession,
    ServerErrorRejection,
)

_MAX_SEARCH_ATTEMPTS = 3


class ModelProfile(NamedTuple):
    """What a search found, which holds while the server's fingerprint is unchanged."""

    server: InferenceServer
    fingerprint: Hashable
    result: ProbeResult


class ProbeFailure(NamedTuple):
    """A failed attempt to find or revalidate a profile.

    Attributes:
        server: The server, if it was identified before the failure.
    """

    reason: str
    kind: FailureKind
    server: InferenceServer | None = None


async def probe_model(
    session: ProbeSession,
    placement: Placement,
    previous_profile: ModelProfile | None,
    find_profile: Callable[[Hashable], ModelProfile | None],
) -> ModelProfile | ProbeFailure:
    """Revalidate `previous_profile`, or search for a new one.

    Args:
        placement: The operator's preferred placement.
        find_profile: Returns the profile of an earlier search, by its fingerprint.
    """
    server = None
    try:
        if previous_profile and await _is_current(previous_profile, session):
            return previous_profile
        server = await detect_server(session)
        session = server.bind_session(session)
        fingerprint = await _fetch_fingerprint(server, session)
        profile = find_profile(fingerprint)
        if profile is None:
            return await _search_profile(server, session, placement, fingerprint)
        # Another model name may have another path, but has the same settings.
        configured_server = replace(
            profile.server,
            path_prefix=server.path_prefix,
            served_model=server.served_model,
        )
        return profile._replace(server=configured_server)
    except ProbeError as error:
        return ProbeFailure(str(error), error.kind, server)
    except Exception as error:  # other clients' requests are waiting for this probe
        reason = f"a response caused {type(error).__name__}"
        return ProbeFailure(reason, FailureKind.UNEXPECTED_RESPONSE, server)


def create_session(
    resolution: Resolution,
    backend: Backend,
    load_options: Mapping[str, Any] | None = None,
) -> ProbeSession:
    """Return a session for the server of `resolution`, which waits for a model load."""
    assert backend.sender and resolution.server
    credentials = ProbeCredentials.from_backend(backend, load_options)
    session = ProbeSession(
        backend.sender, *resolution.key, credentials, MODEL_LOAD_TIMEOUT_SECONDS
    )
    return resolution.server.bind_session(session)


async def render_request(
    resolution: Resolution,
    backend: Backend,
    request: Json,
    load_options: Mapping[str, Any] | None = None,
) -> RenderResult:
    """Return the prompt that the server of `resolution` renders for `request`.

    Raises:
        ProbeError: There is no such server, or it gave no prompt.
    """
    if resolution.server is None:
        raise ProbeError("it has no render endpoint")
    session = create_session(resolution, backend, load_options)
    return await resolution.server.render_request(session, request)


async def _is_current(profile: ModelProfile, session: ProbeSession) -> bool:
    """Return whether the server still has the type and fingerprint of `profile`."""
    session = profile.server.bind_session(session)
    try:
        fingerprint = await _fetch_fingerprint(profile.server, session)
    except ProbeError as error:
        if error.kind in (FailureKind.TIMEOUT, FailureKind.UNAVAILABLE):
            raise
        return False
    return fingerprint == profile.fingerprint


async def _fetch_fingerprint(
    server: InferenceServer, session: ProbeSession
) -> Hashable:
    fingerprint = await server.fetch_fingerprint(_allow_model_load(server, session))
    return server.name, fingerprint


def _allow_model_load(server: InferenceServer, session: ProbeSession) -> ProbeSession:
    if not server.loads_on_demand:
        return session
    return replace(session, timeout_seconds=MODEL_LOAD_TIMEOUT_SECONDS)


async def _search_profile(
    server: InferenceServer,
    session: ProbeSession,
    placement: Placement,
    fingerprint: Hashable,
) -> ModelProfile:
    """Run a search between two renders of the control conversation."""
    await _render_control(server, _allow_model_load(server, session))
    server = await server.fetch_configuration(session)

    results: dict[bytes, RenderResult] = {}
    for _ in range(_MAX_SEARCH_ATTEMPTS):
        probe_result = await _run_search(server, session, placement, results)
        await _render_control(server, session)
        if await _confirm_server_errors(server, session, results):
            break
    else:
        raise ProbeError("HTTP 500 at random")
    if fingerprint != await _fetch_fingerprint(server, session):
        raise ProbeError("the template changed during the search")
    return ModelProfile(server, fingerprint, probe_result)


async def _render_control(server: InferenceServer, session: ProbeSession) -> None:
    """Raise ProbeError unless a single user message is rendered."""
    request = build_probe_request("U", session.api)
    result = await server.render_request(session, request)
    if isinstance(result, Rejection):  # some templates fail if `tools` is undefined
        request["tools"] = build_probe_request("UCT", session.api)["tools"]
        result = await server.render_request(session, request)
    if find_render_error(result, request, session.api):
        # That is how Ollama reports a model that failed to load.
        message = "the control conversation was not rendered"
        raise ProbeError(message, FailureKind.UNAVAILABLE)


async def _run_search(
    server: InferenceServer,
    session: ProbeSession,
    placement: Placement,
    results: dict[bytes, RenderResult],
) -> ProbeResult:
    """Run the policy search. `results` memoizes the render of each body."""
    base_policy = replace(server.base_policy, placement=placement)

    async def render_requests(requests: list[Json]) -> list[RenderResult]:
        bodies = [json.encode(request) for request in requests]
        new_bodies = [body for body in bodies if body not in results]
        results.update(await _render_bodies(server, session, new_bodies))
        return [results[body] for body in bodies]

    return await search_policy(render_requests, base_policy, session.api)


async def _confirm_server_errors(
    server: InferenceServer, session: ProbeSession, results: dict[bytes, RenderResult]
) -> bool:
    """Repeat each render that got HTTP 500, and return whether all are rejected again.

    A transient fault has the same status as a template's error. `results` is updated.
    """
    bodies = [
        body for body in results if isinstance(results[body], ServerErrorRejection)
    ]
    results |= await _render_bodies(server, session, bodies)
    return all(isinstance(results[body], Rejection) for body in bodies)


async def _render_bodies(
    server: InferenceServer, session: ProbeSession, bodies: list[bytes]
) -> dict[bytes, RenderResult]:
    renders = [server.render_request(session, json.decode(body)) for body in bodies]
    return dict(zip(bodies, await session.sender.gather(renders), strict=True))
