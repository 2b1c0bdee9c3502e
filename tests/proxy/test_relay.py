"""What the proxy forwards, and what it returns."""

import asyncio
import gzip
import json
import tracemalloc

import aiohttp
import pytest
from aiohttp import web

from devrole_middleware import rewrite

from ..support.conversations import APIS, PATHS, build_request, encode_json
from ..support.processes import find_free_port
from ..support.proxy import (
    CHAT_BODY,
    CHAT_PATH,
    accept_request,
    format_request_head,
    run_proxy_in_process,
    run_upstream,
    wait_until_async,
)

CONTENT_LENGTH = f"Content-Length: {len(CHAT_BODY)}"


async def read_response(reader):
    """Read one response that has a Content-Length, and return its status."""
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(head.partition(b"Content-Length:")[2].split()[0]))
    return int(head.split()[1])


async def start_stream(request, chunk=b"first chunk"):
    response = web.StreamResponse()
    await response.prepare(request)
    await response.write(chunk)
    return response


@pytest.mark.parametrize("api", APIS)
async def test_request_is_rewritten(start_servers, api):
    proxy, upstream = await start_servers()
    body = encode_json(build_request("UDU", api))
    await proxy.post_body(body, PATHS[api])
    [request] = upstream.requests
    assert request.body == rewrite(body, api) != body


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE"])
@pytest.mark.parametrize("path", ["/v1/files/a%2Fb/../c", "//127.0.0.1:1/x"])
async def test_other_route_loses_only_hop_by_hop_headers(start_servers, method, path):
    proxy, upstream = await start_servers()
    target = f"{path}?a=%20+b"
    kept_headers = ("Authorization: Bearer k", "Content-Length: 2")
    hop_by_hop_headers = ("Connection: X-Hop", "X-Hop: 1", "TE: trailers")
    head = format_request_head(
        target, *kept_headers, *hop_by_hop_headers, method=method
    )
    reader, _ = await proxy.open_connection(head + b"{}")
    assert await read_response(reader) == 200
    [request] = upstream.requests
    assert (request.method, request.target, request.body) == (method, target, b"{}")
    assert request.headers.pop("via").startswith("1.1 devrole-")
    assert request.headers == {
        "authorization": "Bearer k",
        "content-length": "2",
        "host": upstream.url.removeprefix("http://"),
    }


async def test_repeated_header_keeps_each_value(start_servers):
    async def echo_tags(request):
        return web.json_response(request.headers.getall("X-Tag"))

    proxy, _ = await start_servers(echo_tags)
    head = format_request_head("/", "X-Tag: a", "x-tag: b", "Connection: close")
    reader, _ = await proxy.open_connection(head)
    assert (await reader.read()).endswith(b'["a", "b"]')


async def test_response_loses_only_hop_by_hop_headers(start_servers):
    body = gzip.compress(b"moved")
    headers = [
        ("Content-Encoding", "gzip"),
        ("Set-Cookie", "a=1"),
        ("Set-Cookie", "b=2"),
        ("Connection", "x-hop"),
        ("X-Hop", "1"),
    ]

    async def send_response(request):
        return web.Response(status=201, body=body, headers=headers)

    proxy, _ = await start_servers(send_response)
    response = await proxy.post_body()
    assert (response.status, response.data) == (201, body)
    assert response.headers["Content-Encoding"] == "gzip"
    assert response.headers.getall("Set-Cookie") == ["a=1", "b=2"]
    assert len(response.headers.getall("Date")) == 1
    assert "X-Hop" not in response.headers


async def test_cookie_is_not_sent_with_later_requests():
    async def set_cookie(request):
        return web.Response(headers={"Set-Cookie": "a=1"})

    async with run_upstream(set_cookie) as upstream:
        # aiohttp's cookie jar would ignore an IP address.
        url = upstream.url.replace("127.0.0.1", "localhost")
        async with run_proxy_in_process(url) as proxy:
            for _ in range(2):
                await proxy.send_request("GET", "/")
    assert "cookie" not in upstream.requests[1].headers


async def test_head_response_keeps_content_length(start_servers):
    async def send_response(request):
        return web.Response(body=b"12345")

    proxy, _ = await start_servers(send_response)
    assert (await proxy.send_request("HEAD", "/")).headers["Content-Length"] == "5"


async def test_invalid_status_gives_502(start_servers):
    async def send_response(request):
        return web.Response(status=999)

    proxy, _ = await start_servers(send_response)
    assert (await proxy.send_request("GET", "/")).status == 502


async def test_truncated_upload_is_streamed_but_not_completed(start_servers):
    events = []

    async def read_upload(request):
        try:
            async for chunk in request.content.iter_any():
                events.append(chunk)
            events.append("completed")
        finally:
            events.append("closed")
        return web.Response()

    proxy, _ = await start_servers(read_upload, read_body=False)
    head = format_request_head("/v1/files", "Transfer-Encoding: chunked")
    _, writer = await proxy.open_connection(head + b"4\r\npart\r\n")
    await wait_until_async(lambda: events)
    writer.close()
    await wait_until_async(lambda: "closed" in events)
    assert events == [b"part", "closed"]


@pytest.mark.parametrize("path", ["/v1/files", CHAT_PATH])
@pytest.mark.parametrize("is_streaming", [False, True])
async def test_disconnect_cancels_upstream_request(
    start_servers, caplog, path, is_streaming
):
    cancellations = []

    async def wait_for_cancellation(request):
        if is_streaming:
            await start_stream(request)
        try:
            await asyncio.Future()
        finally:
            cancellations.append(request)

    proxy, upstream = await start_servers(wait_for_cancellation)
    head = format_request_head(path, CONTENT_LENGTH)
    reader, writer = await proxy.open_connection(head + CHAT_BODY)
    await wait_until_async(lambda: upstream.requests)
    if is_streaming:
        await reader.readuntil(b"first chunk")
    writer.close()
    await wait_until_async(lambda: cancellations)
    assert all(record.levelname == "INFO" for record in caplog.records)


@pytest.mark.parametrize("method", ["POST", "PUT"])
@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize(
    "split_index",
    [0, 30, -1, -len(CHAT_BODY)],
    ids=["one write", "in the headers", "in the body", "before the body"],
)
async def test_http2_upgrade_offer_keeps_body(
    start_servers, method, is_chunked, split_index
):
    proxy, upstream = await start_servers()
    data = format_request_head(
        CHAT_PATH,
        "Connection: Upgrade, HTTP2-Settings",
        "Upgrade: h2c",
        "HTTP2-Settings: AAMAAABk",
        "Transfer-Encoding: chunked" if is_chunked else CONTENT_LENGTH,
        method=method,
    )
    chunked_body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(CHAT_BODY), CHAT_BODY)
    data += chunked_body if is_chunked else CHAT_BODY
    reader, writer = await proxy.open_connection()
    for _ in range(2):
        writer.write(data[:split_index])
        await asyncio.sleep(0.005)
        writer.write(data[split_index:])
        assert await read_response(reader) == 200
    expected = rewrite(CHAT_BODY) if method == "POST" else CHAT_BODY
    assert [request.body for request in upstream.requests] == [expected] * 2


@pytest.mark.parametrize("path", ["/v1/files", CHAT_PATH])
async def test_expect_header_gets_one_100_continue(start_servers, path):
    proxy, _ = await start_servers()
    head = format_request_head(path, CONTENT_LENGTH, "Expect: 100-continue")
    reader, writer = await proxy.open_connection(head)
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(CHAT_BODY)
    assert await read_response(reader) == 200


async def test_compressed_body_is_forwarded_uncompressed(start_servers):
    proxy, upstream = await start_servers()
    headers = {"Content-Encoding": "gzip"}
    await proxy.post_body(gzip.compress(CHAT_BODY), headers=headers)
    [request] = upstream.requests
    assert request.body == rewrite(CHAT_BODY)
    assert "content-encoding" not in request.headers


@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_large_body_keeps_content_length(start_servers):
    proxy, upstream = await start_servers()
    body = CHAT_BODY.replace(b"<U0>", b"x" * (3 << 20))
    await proxy.post_body(body)
    [request] = upstream.requests
    assert request.body == rewrite(body)
    assert request.headers["content-length"] == str(len(request.body))


@pytest.mark.parametrize("is_chunked", [False, True])
async def test_body_over_limit_gives_413(start_servers, is_chunked):
    proxy, upstream = await start_servers(accept_request, "--max-body-size", "1kb")
    response = await proxy.post_body(b" " * 1001, chunked=is_chunked or None)
    assert response.status == 413
    assert not upstream.requests


async def test_non_utf8_header_is_forwarded(start_servers):
    proxy, upstream = await start_servers()
    head = format_request_head("/", "X-Name: \xe9SECRET")
    reader, _ = await proxy.open_connection(head)
    assert await read_response(reader) == 200
    assert upstream.requests[0].headers["x-name"].endswith("SECRET")


@pytest.mark.parametrize("body_size", [900_000, 3_000_000])
async def test_request_body_is_released_when_response_starts(exit_stack, body_size):
    async def stream_forever(request):
        if request.path != CHAT_PATH:
            return web.Response(status=404)
        async for _ in request.content.iter_any():
            pass
        await start_stream(request, b"data: first chunk\n\n")
        await asyncio.Future()

    upstream = await exit_stack.enter_async_context(
        run_upstream(stream_forever, read_body=False)
    )
    proxy = await exit_stack.enter_async_context(run_proxy_in_process(upstream.url))
    body = CHAT_BODY.replace(b"<U0>", b"x" * body_size)
    data = format_request_head(CHAT_PATH, f"Content-Length: {len(body)}") + body

    async def open_stream():
        reader, _ = await proxy.open_connection(data)
        await reader.readuntil(b"first chunk")

    await open_stream()
    tracemalloc.start()
    exit_stack.callback(tracemalloc.stop)
    for _ in range(8):
        await open_stream()
    assert tracemalloc.get_traced_memory()[0] < 4 * body_size


async def test_unreachable_upstream_gives_502_without_secrets(caplog):
    url = f"127.0.0.1:{find_free_port()}?token=SECRET"
    async with run_proxy_in_process(url) as proxy:
        response = await proxy.post_body(
            path=f"{CHAT_PATH}?key=SECRET", headers={"Authorization": "Bearer SECRET"}
        )
        metrics = await proxy.get_metrics()
    assert response.status == 502
    assert json.loads(response.data)["error"]["code"] == "upstream_failed"
    assert 'devrole_upstream_failures_total{status="502"} 1.0' in metrics
    assert "SECRET" not in caplog.text + metrics + response.data.decode()


async def test_upstream_failure_truncates_stream(start_servers):
    async def send_truncated_stream(request):
        response = await start_stream(request)
        await asyncio.sleep(0.01)
        request.transport.abort()
        return response

    proxy, _ = await start_servers(send_truncated_stream)
    with pytest.raises(aiohttp.ClientPayloadError):
        await proxy.post_body()
