"""Sends probes with an httpx2 or httpx transport, for entry points other than `serve`.

Probes use a transport, not a client: a client would store cookies and log each URL.
"""

from base64 import b64encode
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import ModuleType
from typing import Any
from urllib.parse import unquote

from ..errors import ConfigError, require_extra
from ..network import create_transport, find_forward_proxy, parse_upstream_url
from .backend import MAX_RESPONSE_BYTES, Backend, HTTPRequest, HTTPResponse, Sender

_MAX_THREAD_COUNT = 16


def create_upstream_backend(
    url: str, api_key: str | None, sender: Sender | None
) -> Backend:
    """Describe the upstream at `url`, to be probed with the operator's `api_key`.

    Raises:
        ConfigError: `url` or `api_key` is invalid. The message quotes neither.
    """
    parts = parse_upstream_url(url)
    headers = []
    api_key = (api_key or "").strip()
    if api_key:
        if not (api_key.isascii() and api_key.isprintable()):
            raise ConfigError("the API key must contain only printable ASCII")
        headers = [("authorization", f"Bearer {api_key}"), ("x-api-key", api_key)]
    elif parts.username:
        userinfo = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers = [("authorization", f"Basic {b64encode(userinfo.encode()).decode()}")]
    host = parts.netloc.rpartition("@")[2]
    base_url = f"{parts.scheme}://{host}{parts.path.rstrip('/')}"
    return Backend(base_url, sender, headers, query=parts.query)


def import_http_library() -> ModuleType:
    """Import httpx2, or raise an error that names the extra to install."""
    with require_extra("gateway"):
        import httpx2

    return httpx2


def send_probe(probe: HTTPRequest) -> HTTPResponse:
    """Send `probe` through the process's shared connection pool."""
    transport = _get_transport(find_forward_proxy(probe.url))
    return send_probe_with(import_http_library(), transport.handle_request, probe)


async def send_probe_async(probe: HTTPRequest) -> HTTPResponse:
    """Run `send_probe` in a thread, so that one pool serves every event loop."""
    import asyncio

    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_get_executor(), send_probe, probe)


def send_probe_with(
    library: ModuleType, send: Callable[[Any], Any], probe: HTTPRequest
) -> HTTPResponse:
    """Send `probe` with `send`, the `handle_request` of a transport from `library`."""
    response = send(_build_request(library, probe))
    body = bytearray()
    try:
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) > MAX_RESPONSE_BYTES:
                break
    finally:
        response.close()
    return _build_response(response, body)


async def send_probe_with_async(
    library: ModuleType, send: Callable[[Any], Awaitable[Any]], probe: HTTPRequest
) -> HTTPResponse:
    """Send `probe` with `send`, an async transport's `handle_async_request`."""
    response = await send(_build_request(library, probe))
    body = bytearray()
    try:
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > MAX_RESPONSE_BYTES:
                break
    finally:
        await response.aclose()
    return _build_response(response, body)


def _build_request(library: ModuleType, probe: HTTPRequest) -> Any:
    return library.Request(
        probe.method,
        probe.url,
        headers=[(name, value.encode("latin-1")) for name, value in probe.headers],
        content=probe.body,
        extensions={"timeout": library.Timeout(probe.timeout_seconds).as_dict()},
    )


def _build_response(response: Any, body: bytearray) -> HTTPResponse:
    server = response.headers.get("server", "")
    return HTTPResponse(response.status_code, bytes(body), server)


@cache
def _get_transport(proxy_url: str | None) -> Any:
    return create_transport(import_http_library(), proxy_url, is_async=False)


@cache
def _get_executor() -> ThreadPoolExecutor:
    # The loop's default executor also resolves host names for the application, so
    # probes of an unresponsive upstream must not fill it.
    return ThreadPoolExecutor(_MAX_THREAD_COUNT, thread_name_prefix="devrole-probe")
