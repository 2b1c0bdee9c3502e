"""Reads enough of an httpx response to detect a rejection, without consuming it.

A streamed response is read in a thread or task of its own, because the read may outlast
the timeout: a model can take minutes to produce its first event. The response's stream
is replaced by one that waits for that read, and then yields every byte in order.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import cache
from threading import Thread
from types import ModuleType
from typing import Any

from ..fitting.learning.rejections import (
    FIRST_EVENT_TIMEOUT_SECONDS,
    MAX_PREFIX_BYTES,
    detect_rejection,
)


def check_for_rejection(library: ModuleType, response: Any) -> bool:
    """Return whether `response`, from a sync transport of `library`, is a rejection."""
    prefix = _ResponsePrefix(response)
    if prefix.is_reading:
        stream_type = _add_base_class(_ReplayStream, library.SyncByteStream)
        response.stream = stream_type(response, prefix)
        response.stream.wait_for_prefix()
    return prefix.stop_reading()


async def check_for_rejection_async(library: ModuleType, response: Any) -> bool:
    """Return whether `response`, from an async transport, is a rejection."""
    prefix = _ResponsePrefix(response)
    if prefix.is_reading:
        stream_type = _add_base_class(_AsyncReplayStream, library.AsyncByteStream)
        response.stream = stream_type(response, prefix)
        await response.stream.wait_for_prefix()
    return prefix.stop_reading()


class _ResponsePrefix:
    """The first bytes of a response, and whether they show a rejection so far.

    Attributes:
        is_reading: More bytes are needed. A rejection is read to its end, which frees
            its connection for the synthetic requests.
    """

    def __init__(self, response: Any) -> None:
        self.data = b""
        self.is_complete = False
        self.is_reading = True
        self.read_error: Exception | None = None
        self._status = response.status_code
        self._headers = {name.lower(): value for name, value in response.headers.raw}
        self.content_length = self._headers.get(b"content-length")
        self._is_rejection: bool | None = None
        if response.is_closed:  # a mock or a cache has already read and decoded it
            self._headers.pop(b"content-encoding", None)
            self.data = response.content
            self.add_chunk(None)
        elif self._status != 200:  # the status alone decides
            self.add_chunk(b"")

    def add_chunk(self, chunk: bytes | None) -> None:
        """Append `chunk`. None marks the end of the body."""
        self.data += chunk or b""
        self.is_complete = chunk is None
        if self._is_rejection is None:
            self._is_rejection = detect_rejection(
                self._status,
                self._headers.get(b"content-type", b"").decode("latin-1"),
                self.data,
                is_complete=(
                    self.is_complete or self.content_length == b"%d" % len(self.data)
                ),
                content_encoding=(
                    self._headers.get(b"content-encoding", b"").decode("latin-1")
                ),
            )
        is_too_long = len(self.data) > MAX_PREFIX_BYTES
        if self._is_rejection is False or self.is_complete or is_too_long:
            self.is_reading = False

    def stop_reading(self) -> bool:
        """End the read after its current chunk, and return the verdict so far."""
        self.is_reading = False
        return bool(self._is_rejection)


class _ReplayStream:
    def __init__(self, response: Any, prefix: _ResponsePrefix) -> None:
        self._stream = response.stream
        self._extensions = response.extensions
        self._chunks = iter(response.stream)
        self._prefix = prefix
        self._reader: Thread | None = None

    def wait_for_prefix(self) -> None:
        if self._prefix.content_length:
            self._read_prefix()
        else:
            self._reader = Thread(target=self._read_prefix, daemon=True)
            self._reader.start()
            self._reader.join(FIRST_EVENT_TIMEOUT_SECONDS)
        if self._prefix.is_complete:
            self._stream.close()

    def _read_prefix(self) -> None:
        try:
            while self._prefix.is_reading:
                self._prefix.add_chunk(next(self._chunks, None))
        except Exception as error:
            self._prefix.read_error = error

    def __iter__(self) -> Iterator[bytes]:
        if self._reader:
            self._reader.join()
        yield self._prefix.data
        if self._prefix.read_error:
            raise self._prefix.read_error
        yield from self._chunks

    def close(self) -> None:
        if self._reader and self._reader.is_alive() and not self._prefix.is_complete:
            self._interrupt_read()
        self._stream.close()

    def _interrupt_read(self) -> None:
        """Shut the socket down: `close` sends no FIN while a thread is reading it."""
        network_stream = self._extensions.get("network_stream")
        # An HTTP/2 connection also carries other requests.
        if network_stream and self._extensions.get("http_version") != b"HTTP/2":
            with suppress(OSError):
                network_stream.get_extra_info("socket").shutdown(socket.SHUT_RDWR)


class _AsyncReplayStream:
    def __init__(self, response: Any, prefix: _ResponsePrefix) -> None:
        self._stream = response.stream
        self._chunks = aiter(response.stream)
        self._prefix = prefix
        self._reader: asyncio.Task[None] | None = None

    async def wait_for_prefix(self) -> None:
        if self._prefix.content_length:
            await self._read_prefix()
        else:
            self._reader = asyncio.create_task(self._read_prefix())
            await asyncio.wait([self._reader], timeout=FIRST_EVENT_TIMEOUT_SECONDS)
        if self._prefix.is_complete:
            await self._stream.aclose()

    async def _read_prefix(self) -> None:
        try:
            while self._prefix.is_reading:
                self._prefix.add_chunk(await anext(self._chunks, None))
        except Exception as error:
            self._prefix.read_error = error

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self._reader:
            await self._reader
        yield self._prefix.data
        if self._prefix.read_error:
            raise self._prefix.read_error
        async for chunk in self._chunks:
            yield chunk

    async def aclose(self) -> None:
        if self._reader and self._reader.cancel():
            await asyncio.wait([self._reader])
        await self._stream.aclose()


@cache
def _add_base_class(stream_type: type, base_type: type) -> Any:
    """Subclass `base_type` too: each library accepts only its own stream classes."""
    return type(stream_type.__name__, (stream_type, base_type), {})
