"""The session with the upstream, and the sender of probes."""

import asyncio
from collections.abc import Iterable
from contextlib import closing
from functools import partial

import aiohttp
from aiohttp import hdrs
from multidict import CIMultiDict
from yarl import URL

from ..fitting.backend import (
    MAX_RESPONSE_BYTES,
    Backend,
    HTTPRequest,
    HTTPResponse,
)
from ..fitting.senders import AsyncSender
from .connection import UpstreamClient
from .forward_proxy import find_forward_proxy
from .upstream import Upstream, join_queries

_CONNECT_TIMEOUT_SECONDS = 10
# A POST is not resent after a connection failure, so an idle connection must expire
# before the server closes it. gunicorn does that after 2 s.
_KEEPALIVE_TIMEOUT_SECONDS = 1.5


def open_client_session(upstream: Upstream) -> aiohttp.ClientSession:
    """Open a session for `upstream` with no cookies and no read timeout.

    Raises:
        ConfigError: `HTTP_PROXY` or `HTTPS_PROXY` is invalid.
    """
    forward_proxy = find_forward_proxy(upstream.origin)
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, keepalive_timeout=_KEEPALIVE_TIMEOUT_SECONDS
        ),
        proxy=forward_proxy,
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


def create_backend(
    session: aiohttp.ClientSession,
    upstream: Upstream,
    api: str,
    headers: Iterable[tuple[str, str]],
    *,
    query: str = "",
) -> Backend:
    """Describe the endpoint of `api` at `upstream` to the resolver.

    Args:
        headers: The client's headers.
        query: The client's query, which may contain a key.
    """
    sender = create_probe_sender(session, upstream)
    return Backend(upstream.get_endpoint_url(api), sender, headers, query)


def create_probe_sender(
    session: aiohttp.ClientSession, upstream: Upstream
) -> AsyncSender:
    """Return a sender of probes with the query of `upstream` added."""
    return AsyncSender(
        partial(_send_probe, UpstreamClient(session, upstream), upstream.query)
    )


async def _send_probe(
    client: UpstreamClient, query: str, request: HTTPRequest
) -> HTTPResponse:
    """Send `request` with `query` appended, and read up to MAX_RESPONSE_BYTES."""
    url, _, probe_query = request.url.partition("?")
    if query := join_queries(probe_query, query):
        url += f"?{query}"
    headers = CIMultiDict(request.headers)
    if request.body is not None:
        headers[hdrs.CONTENT_LENGTH] = str(len(request.body))
    try:
        async with asyncio.timeout(request.timeout_seconds):
            response = await client.send_request(
                request.method,
                URL(url, encoded=True),
                headers,
                request.body or b"",
                decompress=True,
            )
            with closing(response):
                body = await _read_body(response.content)
    except aiohttp.ClientError as error:
        # aiohttp's message may quote the URL, and with it a key.
        raise ConnectionError(type(error).__name__) from None
    return HTTPResponse(response.status, body, response.headers.get(hdrs.SERVER, ""))


async def _read_body(content: aiohttp.StreamReader) -> bytes:
    body = bytearray()
    while len(body) <= MAX_RESPONSE_BYTES and (chunk := await content.readany()):
        body += chunk
    return bytes(body)
