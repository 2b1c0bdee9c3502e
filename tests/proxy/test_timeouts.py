"""The idle timeout, in normal operation and during shutdown."""

import asyncio
import json

import pytest
from aiohttp import web

from ..support.conversations import PATHS
from ..support.proxy import (
    CHAT_BODY,
    CHAT_PATH,
    accept_request,
    format_request_head,
    wait_until_async,
)

SHORT_TIMEOUT = ("--timeout", "0.05")


@pytest.fixture
async def advance_clock(monkeypatch):
    """Return a function that moves the event loop's clock forward."""
    loop = asyncio.get_running_loop()
    get_real_time = loop.time
    offset_seconds = 0

    async def advance_clock(seconds):
        nonlocal offset_seconds
        offset_seconds += seconds
        await asyncio.sleep(0.005)

    monkeypatch.setattr(loop, "time", lambda: get_real_time() + offset_seconds)
    return advance_clock


async def wait_forever(request):
    await asyncio.Future()


async def test_idle_upstream_gives_504_in_api_format(start_servers):
    proxy, _ = await start_servers(wait_forever, *SHORT_TIMEOUT)
    response = await proxy.post_body(path=PATHS["messages"])
    assert response.status == 504
    assert json.loads(response.data)["error"]["type"] == "timeout_error"


@pytest.mark.parametrize("path", [CHAT_PATH, "/v1/files"])
async def test_idle_timeout_applies_to_blocked_upload(start_servers, path):
    proxy, _ = await start_servers(wait_forever, *SHORT_TIMEOUT, read_body=False)
    body = CHAT_BODY.replace(b"<U0>", b"x" * (16 << 20))
    head = format_request_head(path, f"Content-Length: {len(body)}")
    reader, _ = await proxy.open_connection(head + body)
    assert await reader.readline() == b"HTTP/1.1 504 Gateway Timeout\r\n"


async def test_idle_timeout_resets_on_each_chunk(start_servers, advance_clock):
    chunks = asyncio.Queue()

    async def stream_chunks(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(await chunks.get())

    proxy, _ = await start_servers(stream_chunks, "--timeout", "100")
    reader, _ = await proxy.open_connection(format_request_head("/"))
    for _ in range(4):
        chunks.put_nowait(b"token")
        await reader.readuntil(b"token")
        await advance_clock(60)
    await advance_clock(60)
    assert await reader.read() == b"\r\n"  # closed without the last chunk


@pytest.mark.parametrize("path", [CHAT_PATH, "/v1/files"])
@pytest.mark.parametrize(("pause_seconds", "status"), [(300, b"200"), (700, b"408")])
async def test_slow_upload_has_longer_timeout(
    start_servers, advance_clock, path, pause_seconds, status
):
    async def read_upload(request):
        await request.content.readexactly(1)
        upload_started.set()
        await request.content.read()
        return web.Response()

    upload_started = asyncio.Event()
    proxy, _ = await start_servers(read_upload, "--timeout", "100", read_body=False)
    head = format_request_head(path, "Content-Length: 2")
    reader, writer = await proxy.open_connection(head + b"{")
    await wait_until_async(lambda: proxy.proxy.open_request_count)
    if path != CHAT_PATH:
        await upload_started.wait()
    await advance_clock(pause_seconds)
    writer.write(b"}")
    assert (await reader.readline()).split()[1] == status


@pytest.mark.parametrize("path", [CHAT_PATH, "/v1/files"])
async def test_shutdown_times_out_stalled_upload(start_servers, path):
    proxy, _ = await start_servers(wait_forever, "--timeout", "0.1", read_body=False)
    await proxy.open_connection(format_request_head(path, "Content-Length: 2") + b"{")
    await wait_until_async(lambda: proxy.proxy.open_request_count)
    await proxy.drain_requests()
    assert proxy.proxy.open_request_count == 0


async def test_shutdown_times_out_client_that_never_reads(start_servers):
    async def stream_forever(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(bytes(1 << 16))

    proxy, upstream = await start_servers(stream_forever, "--timeout", "0.1")
    await proxy.open_connection(format_request_head("/"))
    await wait_until_async(lambda: upstream.requests)
    await proxy.drain_requests()
    assert proxy.proxy.open_request_count == 0


async def test_shutdown_ignores_incomplete_headers(start_servers):
    proxy, _ = await start_servers(accept_request)
    reader, _ = await proxy.open_connection(b"POST / HTTP/1.1\r\nHost:")
    await proxy.post_body()
    await proxy.drain_requests()
    assert await reader.read() == b""
