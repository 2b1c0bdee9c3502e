"""HTTP framing, connection reuse and TLS towards the upstream."""

import asyncio
import ssl
from contextlib import closing, suppress

import aiohttp
import pytest
import trustme

from ..support.processes import run_proxy
from ..support.proxy import (
    CHAT_BODY,
    CHAT_PATH,
    format_request_head,
    run_proxy_in_process,
    run_upstream,
)

OK_HEAD = b"HTTP/1.1 200 OK\r\n"
CHUNKED_BODY = b"Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n"
SIZED_BODY = b"Content-Length: 2\r\n\r\nok"


@pytest.fixture
def start_raw_upstream(exit_stack):
    """Return a function that starts a proxy for a server that sends fixed bytes.

    The server answers each request with the next of `responses`. None closes the
    connection instead. The function also returns the list of connections.
    """

    async def start_raw_upstream(*responses, close=False):
        remaining_responses = iter(responses)
        connections = []

        async def handle_connection(reader, writer):
            connections.append(writer)
            while await reader.read(1 << 16) and (data := next(remaining_responses)):
                writer.write(data)
                if close:
                    break
            writer.close()

        server = await asyncio.start_server(handle_connection, "127.0.0.1", 0)
        exit_stack.callback(server.close)
        url = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        proxy = await exit_stack.enter_async_context(
            run_proxy_in_process(url, "--no-fit")
        )
        return proxy, connections

    return start_raw_upstream


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nok", (200, b"ok")),
        (b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK_HEAD + SIZED_BODY, (200, b"ok")),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK_HEAD + SIZED_BODY, (200, b"ok")),
        (b"HTTP/1.1 204 No Content\r\n\r\n", (204, b"")),
        (b"HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\n\r\n", (304, b"")),
        (OK_HEAD + b"X-Long: " + b"a" * 8000 + b"\r\n" + SIZED_BODY, (200, b"ok")),
    ],
    ids=["until EOF", "103", "100", "204", "304 with a length", "long header"],
)
async def test_response_framing_is_parsed(start_raw_upstream, data, expected):
    proxy, _ = await start_raw_upstream(data, close=True)
    response = await proxy.post_body()
    assert (response.status, response.data) == expected


@pytest.mark.parametrize(
    "data", [b"SSH-2.0-OpenSSH\r\n", b"HTTP/1.1 200 OK\r\nX", None]
)
async def test_malformed_response_gives_502(start_raw_upstream, data):
    proxy, _ = await start_raw_upstream(data, close=True)
    assert (await proxy.post_body()).status == 502


@pytest.mark.parametrize(
    ("data", "connection_count"),
    [
        (OK_HEAD + SIZED_BODY, 1),
        (b"HTTP/1.1 400 Bad Request\r\n" + SIZED_BODY, 1),
        (OK_HEAD + b"Server: uvicorn\r\n" + CHUNKED_BODY, 1),
        (OK_HEAD + b"Server: llama.cpp\r\n" + CHUNKED_BODY, 3),
        (b"HTTP/1.1 500 Internal Server Error\r\n" + SIZED_BODY, 3),
        (OK_HEAD + b"Connection: close\r\n" + SIZED_BODY, 3),
    ],
    ids=["200", "400", "uvicorn stream", "llama.cpp stream", "500", "close"],
)
async def test_connection_is_reused_only_if_safe(
    start_raw_upstream, data, connection_count
):
    proxy, connections = await start_raw_upstream(data, data, data)
    for _ in range(3):
        assert (await proxy.post_body()).data == b"ok"
    assert len(connections) == connection_count


@pytest.mark.parametrize(("method", "status"), [("GET", 200), ("POST", 502)])
async def test_only_idempotent_method_is_resent_after_disconnect(
    start_raw_upstream, method, status
):
    proxy, _ = await start_raw_upstream(None, OK_HEAD + SIZED_BODY)
    assert (await proxy.send_request(method, "/")).status == status


async def test_early_response_is_relayed_and_ends_connection(start_raw_upstream):
    rejection = b"HTTP/1.1 413 Too Large\r\n" + SIZED_BODY
    proxy, connections = await start_raw_upstream(rejection, OK_HEAD + SIZED_BODY)
    head = format_request_head("/v1/files", "Content-Length: 100")
    reader, _ = await proxy.open_connection(head + b"part")
    assert (await reader.readline()).split()[1] == b"413"
    assert (await proxy.post_body()).status == 200
    assert len(connections) == 2


async def test_streamed_upload_is_not_resent_after_disconnect(start_raw_upstream):
    proxy, connections = await start_raw_upstream(None, OK_HEAD + SIZED_BODY)
    head = format_request_head("/v1/files", "Content-Length: 100", method="PUT")
    reader, _ = await proxy.open_connection(head + b"part")
    assert (await reader.readline()).split()[1] == b"502"
    assert len(connections) == 1


@pytest.mark.parametrize("path", ["/v1/files", CHAT_PATH])
async def test_chunked_upload_arrives_whole(start_servers, path):
    async def generate_chunks():
        for chunk in (b"not ", b"JSON"):
            yield chunk
            await asyncio.sleep(0.005)

    proxy, upstream = await start_servers()
    await proxy.post_body(generate_chunks(), path)
    assert [request.body for request in upstream.requests] == [b"not JSON"]


@pytest.fixture
async def tls_upstream(tmp_path):
    """An HTTPS server whose certificate authority is in `tmp_path / "ca.pem"`."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    ssl_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1", "llm.invalid").configure_cert(ssl_context)
    async with run_upstream(ssl_context=ssl_context) as upstream:
        yield upstream


async def test_untrusted_certificate_gives_502(tls_upstream):
    async with run_proxy_in_process(tls_upstream.url, "--no-fit") as proxy:
        assert b"Certificate" in (await proxy.post_body()).data
    assert not tls_upstream.requests


@pytest.mark.parametrize("is_tunnelled", [False, True])
async def test_trusted_certificate_is_accepted(
    tls_upstream, tmp_path, exit_stack, is_tunnelled
):
    connect_requests = []

    async def copy_stream(reader, writer):
        with suppress(ConnectionError), closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def open_tunnel(client_reader, client_writer):
        connect_requests.append(await client_reader.readuntil(b"\r\n\r\n"))
        port = tls_upstream.url.rpartition(":")[2]
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        client_writer.write(OK_HEAD + b"\r\n")
        await asyncio.gather(
            copy_stream(client_reader, writer), copy_stream(reader, client_writer)
        )

    forward_proxy = await asyncio.start_server(open_tunnel, "127.0.0.1", 0)
    exit_stack.callback(forward_proxy.close)
    proxy_port = forward_proxy.sockets[0].getsockname()[1]
    # aiohttp reads SSL_CERT_FILE when it is imported, so this needs a process.
    env = {
        "SSL_CERT_FILE": str(tmp_path / "ca.pem"),
        "HTTPS_PROXY": f"http://user:password@127.0.0.1:{proxy_port}",
    }
    url = "https://llm.invalid" if is_tunnelled else tls_upstream.url
    with run_proxy(f"{url}/inference/v1", "--no-fit", env=env) as server:
        async with aiohttp.request(
            "POST", server.url + CHAT_PATH, data=CHAT_BODY
        ) as response:
            assert response.status == 200
    [request] = tls_upstream.requests
    assert request.target == f"/inference{CHAT_PATH}"
    assert "proxy-authorization" not in request.headers
    has_credentials = [b"Proxy-Authorization" in head for head in connect_requests]
    assert has_credentials == ([True] if is_tunnelled else [])
