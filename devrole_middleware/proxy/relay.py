"""The I/O of one request, with the client and the upstream."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from functools import lru_cache

import aiohttp
from aiohttp import hdrs, web

from ..errors import RequestError
from ..fitting.learning.rejections import FIRST_EVENT_TIMEOUT_SECONDS, detect_rejection
from .client import pause_tls_reading, send_verbatim_request
from .headers import Headers, UpstreamError, build_response_headers
from .timeouts import IdleTimeout, Peer
from .upstream import Upstream

# A larger body is sent in slices, each of which restarts the idle timeout.
_SLICE_BYTES = 1 << 20

_build_url = lru_cache(maxsize=64)(Upstream.build_url)


class Exchange:
    """Reads one client request, forwards it, and relays the response.

    The caller must enter `timeout.scope` around the I/O, and call `close` after it.

    Attributes:
        client_response: The response, once its headers were sent to the client.
    """

    __slots__ = (
        "_expects_continue",
        "_held_bytes",
        "_session",
        "_upstream",
        "_upstream_response",
        "client_response",
        "request",
        "timeout",
    )

    def __init__(
        self,
        request: web.BaseRequest,
        session: aiohttp.ClientSession,
        upstream: Upstream,
        idle_timeout_seconds: float,
    ) -> None:
        self.request = request
        self.timeout = IdleTimeout(idle_timeout_seconds)
        self.client_response: web.StreamResponse | None = None
        self._expects_continue = hdrs.EXPECT in request.headers
        self._held_bytes = b""  # read from the upstream, but not yet relayed
        self._session = session
        self._upstream = upstream
        self._upstream_response: aiohttp.ClientResponse | None = None

    async def read_body(self, max_size: int) -> bytes:
        """Read the client's body, stopping after the chunk that exceeds `max_size`."""
        self._send_continue()
        content = self.request.content
        chunks = []
        size = 0
        try:
            while size <= max_size and not content.at_eof():
                chunk = content.read_nowait()
                if not chunk:
                    self.timeout.restart_timer(Peer.CLIENT)
                    chunk = await content.readany()
                chunks.append(chunk)
                size += len(chunk)
        except web.RequestPayloadError:
            message = "The request body is malformed or truncated."
            raise RequestError(400, "incomplete_body", message) from None
        if self.timeout.peer:
            self.timeout.restart_timer(None)
        return b"".join(chunks)

    async def send_request(self, headers: Headers, body: bytes) -> int:
        """Send `body`, then any unread part of the client's body; return the status.

        A second call discards the previous response.
        """
        self._send_continue()
        self._discard_response()
        request = self.request
        is_body_complete = request.content.at_eof()
        if is_body_complete and request.body_exists:
            headers[hdrs.CONTENT_LENGTH] = str(len(body))
        data: bytes | AsyncIterator[bytes] = body
        if not is_body_complete or len(body) > _SLICE_BYTES:
            data = self._stream_upload(body, request.content.iter_any())
        path, _, query = request.raw_path.partition("?")
        url = _build_url(self._upstream, path, query)
        self.timeout.restart_timer(Peer.UPSTREAM)
        response = await send_verbatim_request(
            self._session, request.method, url, headers, data
        )
        self._upstream_response = response
        if not 200 <= response.status < 600:
            message = f"The upstream sent the invalid status {response.status}."
            raise UpstreamError(502, "upstream_failed", message)
        return response.status

    async def detect_rejection(self) -> bool:
        """Return whether the response is a rejection, holding back what is read.

        A 200 whose first event takes over FIRST_EVENT_TIMEOUT_SECONDS is accepted.
        """
        response = self._upstream_response
        assert response is not None
        self._held_bytes = response.content.read_nowait()
        is_rejection = _classify_response(response, self._held_bytes)
        if is_rejection is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(FIRST_EVENT_TIMEOUT_SECONDS):
                    while is_rejection is None:
                        self.timeout.restart_timer(Peer.UPSTREAM)
                        self._held_bytes += await response.content.readany()
                        is_rejection = _classify_response(response, self._held_bytes)
        return bool(is_rejection)

    async def relay_response(
        self, *, reject_external_redirect: bool
    ) -> web.StreamResponse:
        """Pass the upstream's response to the client, chunk by chunk."""
        response = self._upstream_response
        assert response is not None
        status = response.status
        headers = build_response_headers(
            response, self._upstream, reject_external_redirect=reject_external_redirect
        )
        if self._upstream.query and 300 <= status < 400 and hdrs.LOCATION in headers:
            # The body of a redirect repeats the URL, whose query may contain a key.
            headers.popall(hdrs.CONTENT_LENGTH, None)
            headers.popall(hdrs.CONTENT_ENCODING, None)
            return web.Response(status=status, headers=headers)
        if response.content.is_eof() and hdrs.CONTENT_LENGTH in headers:
            body = self._held_bytes + response.content.read_nowait()
            return web.Response(status=status, headers=headers, body=body)

        self.client_response = web.StreamResponse(status=status, headers=headers)
        writer = await self.client_response.prepare(self.request)
        assert writer is not None
        chunk = self._held_bytes
        while True:
            await writer.write(chunk, drain=False)  # type: ignore[call-arg]
            if self.request.protocol.writing_paused:
                self.timeout.restart_timer(Peer.CLIENT)
                with pause_tls_reading(response):
                    await writer.drain()
            self.timeout.restart_timer(Peer.UPSTREAM)
            chunk = await response.content.readany()
            if not chunk:
                return self.client_response

    def convert_error(self, error: TimeoutError | aiohttp.ClientError) -> Exception:
        """Return the error that attributes the I/O `error` to the peer at fault."""
        if self.timeout.scope.expired() and self.timeout.peer is Peer.CLIENT:
            message = "The client sent or read no data within the timeout."
            return RequestError(408, "client_timeout", message)
        if isinstance(error, TimeoutError):
            message = "The upstream did not respond within the timeout."
            return UpstreamError(504, "upstream_timeout", message)
        transport = self.request.transport
        if transport is None or transport.is_closing():
            return ConnectionResetError("the client disconnected")
        reason = type(error).__name__
        if isinstance(error, aiohttp.ClientHttpProxyError):
            reason = f"the forward proxy responded with {error.status}"
        elif isinstance(error, aiohttp.ClientProxyConnectionError):
            reason = "the forward proxy is unreachable"
        message = f"The upstream request failed ({reason})."
        return UpstreamError(502, "upstream_failed", message)

    def close(self) -> None:
        self.timeout.close()
        self._discard_response()

    def _discard_response(self) -> None:
        self._held_bytes = b""
        if self._upstream_response is not None:
            self._upstream_response.close()
            self._upstream_response = None

    def _send_continue(self) -> None:
        """Answer `Expect: 100-continue`, once."""
        if self._expects_continue:
            self._expects_continue = False
            request = self.request
            if request.transport and request.version >= aiohttp.HttpVersion11:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def _stream_upload(
        self, prefix: bytes, chunks: AsyncIterable[bytes]
    ) -> AsyncIterator[bytes]:
        """Yield `prefix`, then `chunks`. A yield lasts until the upstream reads."""
        for start in range(0, len(prefix), _SLICE_BYTES):
            self.timeout.restart_timer(Peer.UPSTREAM)
            yield prefix[start : start + _SLICE_BYTES]
        self.timeout.restart_timer(Peer.CLIENT)
        async for chunk in chunks:
            self.timeout.restart_timer(Peer.UPSTREAM)
            yield chunk
            self.timeout.restart_timer(Peer.CLIENT)
        self.timeout.restart_timer(Peer.UPSTREAM)


def _classify_response(response: aiohttp.ClientResponse, prefix: bytes) -> bool | None:
    return detect_rejection(
        response.status,
        response.headers.get(hdrs.CONTENT_TYPE, ""),
        prefix,
        is_complete=response.content.at_eof(),
        content_encoding=response.headers.get(hdrs.CONTENT_ENCODING, ""),
    )
