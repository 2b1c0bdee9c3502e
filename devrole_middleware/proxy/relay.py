"""The I/O of one request, with the client and the upstream."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache

import aiohttp
from aiohttp import hdrs, web

from ..body.headers import BODY_HEADERS
from ..errors import RequestError
from ..fitting.learning.rejections import (
    FIRST_EVENT_TIMEOUT_SECONDS,
    MAX_PREFIX_BYTES,
    detect_rejection,
)
from .client import pause_tls_reading, send_verbatim_request
from .flattening import CallRestorer
from .headers import Headers, build_response_headers
from .upstream import Upstream, UpstreamError

_MIN_CLIENT_TIMEOUT_SECONDS = 600.0
# The timer runs this much longer, so that most chunks need not reschedule it.
_TIMER_SLACK_FRACTION = 0.01
# A larger request body is sent in slices, each of which restarts the idle timeout.
_SLICE_BYTES = 1 << 20
# A transport with an empty buffer accepts this much without waiting for its peer.
_MAX_NONBLOCKING_WRITE_BYTES = 16 << 10

_build_url = lru_cache(maxsize=64)(Upstream.build_url)


class Peer(Enum):
    CLIENT = auto()
    UPSTREAM = auto()


class IdleTimeout:
    """An `asyncio.timeout` that restarts each time the request waits for a peer.

    `timeout_seconds` applies to the upstream. A client gets at least ten minutes
    until shutdown starts, so a short `--timeout` does not fail a slow upload.

    Attributes:
        scope: The context manager that raises TimeoutError.
        peer: The peer that the request is waiting for. None suspends the timeout.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self.scope = asyncio.timeout(None)
        self.peer: Peer | None = None
        self._upstream_seconds = timeout_seconds
        self._client_seconds = max(timeout_seconds, _MIN_CLIENT_TIMEOUT_SECONDS)
        self._loop = asyncio.get_running_loop()
        self._deadline = 0.0
        self._is_closed = False

    def restart_timer(self, peer: Peer | None) -> None:
        """Start waiting for `peer`, or suspend the timeout if it is None."""
        deadline = None
        if peer is not None:
            seconds = self._upstream_seconds
            if peer is Peer.CLIENT:
                seconds = self._client_seconds
            deadline = self._loop.time() + seconds
            if peer is self.peer and deadline < self._deadline:
                return
            deadline += seconds * _TIMER_SLACK_FRACTION
            self._deadline = deadline
        # An upload runs in a task of aiohttp's, which may outlive the scope.
        if not (self._is_closed or self.scope.expired()):
            self.peer = peer
            self.scope.reschedule(deadline)

    def start_shutdown(self) -> None:
        """Shorten the client's timeout to the upstream's."""
        self._client_seconds = self._upstream_seconds
        self._deadline = 0.0
        if self.peer is Peer.CLIENT:
            self.restart_timer(Peer.CLIENT)

    def close(self) -> None:
        self._is_closed = True


class UpstreamResponse:
    """A response whose headers have arrived, and that the client has not seen.

    Attributes:
        prefix: The start of the body, which has been read from `source`.
        restorer: Converts the body on its way to the client, for `--flatten-tools`.
    """

    def __init__(self, source: aiohttp.ClientResponse, timeout: IdleTimeout) -> None:
        self.source = source
        self.status = source.status
        self.prefix = b""
        self.restorer: CallRestorer | None = None
        self._timeout = timeout

    async def detect_rejection(self) -> bool:
        """Read enough of the body to return whether the response is a rejection.

        A 200 whose first event takes over FIRST_EVENT_TIMEOUT_SECONDS is accepted. A
        rejection suspends the idle timeout, because a search has its own timeouts.
        """
        content = self.source.content
        self.prefix += content.read_nowait()
        is_rejection = self._classify_prefix()
        if is_rejection is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(FIRST_EVENT_TIMEOUT_SECONDS):
                    while is_rejection is None:
                        self._timeout.restart_timer(Peer.UPSTREAM)
                        self.prefix += await content.readany()
                        is_rejection = self._classify_prefix()
        if is_rejection:
            self._timeout.restart_timer(None)
        return bool(is_rejection)

    async def read_error_body(self) -> bytes:
        """Return the start of a rejection's body, without consuming it."""
        if self.status == 200:
            return self.prefix  # It has the error event, and the stream may continue.
        content = self.source.content
        # A failure is raised again when the body is relayed.
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(FIRST_EVENT_TIMEOUT_SECONDS):
                while len(self.prefix) < MAX_PREFIX_BYTES and not content.at_eof():
                    self._timeout.restart_timer(Peer.UPSTREAM)
                    self.prefix += await content.readany()
        return self.prefix

    async def aclose(self) -> None:
        """Discard the response. `Relay.close` does that for any that is left open."""
        self.source.close()

    def _classify_prefix(self) -> bool | None:
        """Return whether `prefix` shows a rejection, or None if it is too short."""
        headers = self.source.headers
        return detect_rejection(
            self.status,
            headers.get(hdrs.CONTENT_TYPE, ""),
            self.prefix,
            is_complete=self.source.content.at_eof(),
            content_encoding=headers.get(hdrs.CONTENT_ENCODING, ""),
        )


class Relay:
    """Reads one client request, forwards it, and relays one response.

    The caller must enter `timeout.scope` around the I/O, and call `close` after it.

    Attributes:
        client_response: The response, once its headers were sent to the client.
    """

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
        self._session = session
        self._upstream = upstream
        self._upstream_responses: list[aiohttp.ClientResponse] = []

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

    async def send_request(self, headers: Headers, body: bytes) -> UpstreamResponse:
        """Send `body`, then any unread part of the client's body, to the upstream.

        The responses of earlier calls stay open.
        """
        self._send_continue()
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
        self._upstream_responses.append(response)
        if not 200 <= response.status < 600:
            message = f"The upstream sent the invalid status {response.status}."
            raise UpstreamError(502, "upstream_failed", message)
        return UpstreamResponse(response, self.timeout)

    async def send_response(
        self, response: UpstreamResponse, *, reject_external_redirect: bool
    ) -> web.StreamResponse:
        """Pass `response` to the client, chunk by chunk.

        Args:
            reject_external_redirect: Raise UpstreamError for a redirect that would
                make the client bypass the proxy.
        """
        status = response.status
        source = response.source
        headers = build_response_headers(
            source, self._upstream, reject_external_redirect=reject_external_redirect
        )
        if self._upstream.query and 300 <= status < 400 and hdrs.LOCATION in headers:
            # The body of a redirect repeats the URL, whose query may contain a key.
            headers.popall(hdrs.CONTENT_LENGTH, None)
            headers.popall(hdrs.CONTENT_ENCODING, None)
            return web.Response(status=status, headers=headers)
        restorer = response.restorer
        if restorer:
            for name in (*BODY_HEADERS, hdrs.ETAG):
                headers.popall(name, None)
        if source.content.is_eof() and hdrs.CONTENT_LENGTH in headers:
            body = response.prefix + source.content.read_nowait()
            return web.Response(status=status, headers=headers, body=body)

        self.client_response = web.StreamResponse(status=status, headers=headers)
        await self.client_response.prepare(self.request)
        chunk = response.prefix
        while True:
            if restorer:
                chunk = restorer.convert_chunk(chunk)
            if self._may_write_block(chunk):
                self.timeout.restart_timer(Peer.CLIENT)
                with pause_tls_reading(source):
                    await self.client_response.write(chunk)
            else:
                await self.client_response.write(chunk)
            self.timeout.restart_timer(Peer.UPSTREAM)
            chunk = await source.content.readany()
            if not chunk:
                break
        if restorer:
            self.timeout.restart_timer(Peer.CLIENT)
            await self.client_response.write(restorer.flush_buffer())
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
        """Stop the timeout, and disconnect each incomplete upstream response."""
        self.timeout.close()
        for response in self._upstream_responses:
            response.close()

    def _may_write_block(self, chunk: bytes) -> bool:
        """Return whether writing `chunk` may have to wait for the client to read."""
        transport = self.request.transport
        if transport is not None and transport.get_write_buffer_size():
            return True
        return len(chunk) > _MAX_NONBLOCKING_WRITE_BYTES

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
