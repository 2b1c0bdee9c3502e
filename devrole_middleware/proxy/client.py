"""The aiohttp client with which every command reaches its upstream."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self, override

import aiohttp
from aiohttp import hdrs
from multidict import CIMultiDict
from yarl import URL

from ..fitting.backend import MAX_RESPONSE_BYTES, HTTPRequest, HTTPResponse
from ..fitting.senders import AsyncSender
from .upstream import Upstream, join_queries

if TYPE_CHECKING:
    from aiohttp.connector import Connection

_CONNECT_TIMEOUT_SECONDS = 10
# A POST is not resent after a connection failure, so an idle connection must expire
# before the server closes it. gunicorn does that after 2 s.
_KEEPALIVE_TIMEOUT_SECONDS = 1.5
_MAX_HEADER_BYTES = 1 << 16
_AUTOMATIC_HEADERS = (
    hdrs.ACCEPT,
    hdrs.ACCEPT_ENCODING,
    hdrs.CONTENT_TYPE,
    hdrs.USER_AGENT,
)
# aiohttp pauses its parser at twice this size, which is more than an event loop reads
# from one socket in one iteration. `pause_tls_reading` says why it must not pause.
_TLS_READ_BUFFER_BYTES = 8 << 20


class _PooledResponse(aiohttp.ClientResponse):
    """A response that leaves its connection in the pool only if reuse is safe.

    It aborts a connection, because closing waits for the upstream to read the rest of
    the request.
    """

    @override
    async def start(self, connection: Connection) -> Self:
        # A response that arrives whole releases `connection` before `start` returns.
        transport = connection.transport

        def discard_unusable_connection() -> None:
            if transport is None or transport.is_closing():
                return
            if transport.get_write_buffer_size() or self._may_server_disconnect():
                transport.abort()

        await super().start(connection)
        self.content.on_eof(discard_unusable_connection)
        return self

    @override
    def close(self) -> None:
        if self.connection and self.connection.transport:
            self.connection.transport.abort()
        super().close()

    def _may_server_disconnect(self) -> bool:
        """Return whether the server may close the connection without announcing it.

        llama.cpp does that after a stream, and uvicorn after an unhandled exception.
        A POST that is sent at that moment fails, and cannot be resent because it may
        have run.
        """
        if self.status == 500:
            return True
        if hdrs.CONTENT_LENGTH in self.headers:
            return False
        server = self.headers.get(hdrs.SERVER, "")
        if self.url.scheme == "https":  # expensive to replace
            return server == "llama.cpp"
        return not server.startswith(("uvicorn", "nginx"))


def open_client_session(upstream: Upstream) -> aiohttp.ClientSession:
    """Open a session for `upstream` with no cookies and no read timeout."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, keepalive_timeout=_KEEPALIVE_TIMEOUT_SECONDS
        ),
        proxy=upstream.forward_proxy_url,
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        response_class=_PooledResponse,
        max_field_size=_MAX_HEADER_BYTES,
    )


async def send_verbatim_request(
    session: aiohttp.ClientSession,
    method: str,
    url: URL,
    headers: CIMultiDict[str],
    body: bytes | AsyncIterator[bytes],
) -> aiohttp.ClientResponse:
    """Send a request, adding only `Host` and the framing headers.

    Returns:
        The response, with its body unread and still compressed. The caller must close
        it, and must use `pause_tls_reading` whenever it waits for a slow consumer.
    """
    # aiohttp drops a repeated header whose name differs in case from the first one.
    spellings: dict[str, str] = {}
    header_pairs = [
        (spellings.setdefault(name.lower(), name), value)
        for name, value in headers.items()
    ]
    return await session.request(
        method,
        url,
        headers=header_pairs,
        data=body or None,
        skip_auto_headers=_AUTOMATIC_HEADERS,
        allow_redirects=False,
        auto_decompress=False,
        read_bufsize=_TLS_READ_BUFFER_BYTES if url.scheme == "https" else None,
    )


@contextmanager
def pause_tls_reading(response: aiohttp.ClientResponse) -> Iterator[None]:
    """Stop reading the socket of an HTTPS `response` for the duration of the block.

    This replaces aiohttp's flow control, which is safe only without TLS. A TLS
    transport can report the close together with the last data, and aiohttp then
    discards whatever its paused parser has not reached.
    """
    transport = None
    if response.url.scheme == "https" and response.connection:
        transport = response.connection.transport
    if transport is None or transport.is_closing():
        yield
        return
    # uvloop discards the ciphertext in a paused transport's buffer when it reads a FIN.
    # With this limit, it does not read the socket while that buffer has any data.
    transport.set_read_buffer_limits(high=1)  # type: ignore[attr-defined]
    transport.pause_reading()
    try:
        yield
    finally:
        if not transport.is_closing():
            transport.resume_reading()


def create_probe_sender(
    session: aiohttp.ClientSession, upstream: Upstream
) -> AsyncSender:
    """Return a sender that adds the query of `upstream` to each probe."""

    async def send_probe(probe: HTTPRequest) -> HTTPResponse:
        url, _, probe_query = probe.url.partition("?")
        query = join_queries(probe_query, upstream.query)
        if query:
            url += f"?{query}"
        async with session.request(
            probe.method,
            URL(url, encoded=True),
            headers=probe.headers,
            data=probe.body,
            allow_redirects=False,
        ) as response:
            try:
                body = await response.content.readexactly(MAX_RESPONSE_BYTES + 1)
            except asyncio.IncompleteReadError as error:  # within the limit
                body = error.partial
        server = response.headers.get(hdrs.SERVER, "")
        return HTTPResponse(response.status, body, server)

    return AsyncSender(send_probe)
