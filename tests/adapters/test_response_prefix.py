"""Reading the start of a response loses no byte, and delays no stream."""

import asyncio
import gzip
import socket
import threading

import httpx2
import pytest

from devrole_middleware.adapters import response_prefix
from devrole_middleware.adapters.response_prefix import (
    check_for_rejection,
    check_for_rejection_async,
)

EVENT = b'data: {"choices":[]}\n\n'
ERROR_EVENT = b'data: {"error":{"message":"x"}}\n\n'


class ScriptedStream(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Yields each bytes step, raises each exception, and waits for each event."""

    def __init__(self, steps):
        self.steps = list(steps)
        self.is_closed = False

    def __iter__(self):
        while self.steps:
            match self.steps.pop(0):
                case bytes(chunk):
                    yield chunk
                case Exception() as error:
                    raise error
                case event:
                    event.wait()

    async def __aiter__(self):
        while self.steps:
            match self.steps.pop(0):
                case bytes(chunk):
                    yield chunk
                case Exception() as error:
                    raise error
                case event:
                    await event.wait()

    def close(self):
        self.is_closed = True

    async def aclose(self):
        self.close()


class SyncMode:
    create_event = threading.Event

    async def check_response(self, response):
        return check_for_rejection(httpx2, response)

    async def read_body(self, response):
        return response.read()

    async def close_response(self, response):
        response.close()


class AsyncMode:
    create_event = asyncio.Event

    async def check_response(self, response):
        return await check_for_rejection_async(httpx2, response)

    async def read_body(self, response):
        return await response.aread()

    async def close_response(self, response):
        await response.aclose()


@pytest.fixture(params=[SyncMode, AsyncMode])
def mode(request, monkeypatch):
    monkeypatch.setattr(response_prefix, "FIRST_EVENT_TIMEOUT_SECONDS", 60)
    return request.param()


def build_response(*steps, status=200, headers=()):
    stream = ScriptedStream(steps)
    headers = {"content-type": "text/event-stream", **dict(headers)}
    return httpx2.Response(status, headers=headers, stream=stream), stream


async def test_accepted_stream_is_read_only_to_first_event(mode):
    response, stream = build_response(b": ping\n\n", EVENT[:9], EVENT[9:], b"rest")
    assert not await mode.check_response(response)
    assert stream.steps == [b"rest"]
    assert await mode.read_body(response) == b": ping\n\n" + EVENT + b"rest"
    assert stream.is_closed


@pytest.mark.parametrize("status", [200, 400])
async def test_rejection_is_read_whole_and_frees_connection(mode, status):
    response, stream = build_response(ERROR_EVENT, b"rest", status=status)
    assert await mode.check_response(response)
    assert stream.is_closed
    assert await mode.read_body(response) == ERROR_EVENT + b"rest"


async def test_compressed_body_is_decoded_once(mode):
    response, _ = build_response(
        gzip.compress(ERROR_EVENT), headers={"content-encoding": "gzip"}
    )
    assert await mode.check_response(response)
    assert await mode.read_body(response) == ERROR_EVENT


async def test_other_status_is_not_read(mode):
    response, stream = build_response(b"body", status=429)
    assert not await mode.check_response(response)
    assert stream.steps == [b"body"]


async def test_first_event_after_timeout_reaches_client(mode, monkeypatch):
    monkeypatch.setattr(response_prefix, "FIRST_EVENT_TIMEOUT_SECONDS", 0.001)
    first_token = mode.create_event()
    response, _ = build_response(first_token, ERROR_EVENT, b"rest")
    assert not await mode.check_response(response)
    first_token.set()
    assert await mode.read_body(response) == ERROR_EVENT + b"rest"


async def test_close_during_pending_read_closes_stream(mode, monkeypatch):
    monkeypatch.setattr(response_prefix, "FIRST_EVENT_TIMEOUT_SECONDS", 0.001)
    first_token = mode.create_event()
    response, stream = build_response(first_token)
    await mode.check_response(response)
    await mode.close_response(response)
    assert stream.is_closed
    assert asyncio.all_tasks() == {asyncio.current_task()}
    first_token.set()


async def test_read_error_is_raised_when_client_reads(mode):
    response, _ = build_response(b"data", httpx2.ReadTimeout("timed out"))
    assert not await mode.check_response(response)
    with pytest.raises(httpx2.ReadTimeout):
        await mode.read_body(response)


def test_close_during_pending_read_disconnects_from_server(monkeypatch):
    monkeypatch.setattr(response_prefix, "FIRST_EVENT_TIMEOUT_SECONDS", 0.05)
    received = []

    def read_until_disconnect():
        connection, _ = server.accept()
        with connection, connection.makefile("rb") as file:
            connection.settimeout(10)
            connection.recv(1)
            connection.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            received.append(file.read())

    with socket.create_server(("127.0.0.1", 0)) as server, httpx2.Client() as client:
        thread = threading.Thread(target=read_until_disconnect)
        thread.start()
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        with client.stream("GET", url, timeout=60) as response:
            assert not check_for_rejection(httpx2, response)
        thread.join()
    assert received
