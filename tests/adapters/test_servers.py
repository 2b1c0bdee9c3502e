"""The middleware inside real servers and frameworks."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from websockets.sync.client import connect

from devrole_middleware import rewrite

from ..support.adapters import CHAT
from ..support.apps import (
    BARRIER,
    litestar_app,
    mounted_app,
    plain_bridge_app,
    quart_app,
)
from ..support.conversations import build_request, encode_json
from ..support.processes import run_app_server, wait_until

BODY = encode_json(build_request("UDU"))
UNCHANGED_BODY = encode_json(build_request("SU"))


def run_echo_app(server_name, app_name, *flags):
    return run_app_server(server_name, f"tests.support.apps:{app_name}_app", *flags)


@pytest.fixture(scope="module")
def starlette_server():
    with run_echo_app("uvicorn", "starlette", "--root-path", "/outer") as server:
        yield server


@pytest.fixture(scope="module")
def wsgi_server():
    with run_echo_app("gunicorn", "wsgi") as server:
        yield server


@pytest.fixture(scope="module")
def bridged_server():
    with run_echo_app("uvicorn", "bridged") as server:
        yield server


@pytest.fixture(params=["starlette_server", "wsgi_server", "bridged_server"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def client():
    with httpx.Client(timeout=60, limits=httpx.Limits(keepalive_expiry=1)) as client:
        yield client


def get_hoisted_counts(client, server):
    """Return what the handler reports for a rewritten and an unchanged request."""
    return [
        client.post(f"{server.url}/report{CHAT}", content=body).json()["hoisted"]
        for body in (BODY, UNCHANGED_BODY)
    ]


def test_stream_is_unbuffered_and_closed_on_disconnect(client, server, tmp_path):
    query = {"signal_directory": tmp_path}
    with client.stream("POST", server.url + CHAT, content=BODY, params=query) as stream:
        lines = stream.iter_lines()
        assert next(lines) == "first"
        (tmp_path / "resume").touch()
        assert next(lines) == "more"
        assert not (tmp_path / "closed").exists()
    assert wait_until((tmp_path / "closed").exists)


@pytest.mark.parametrize("body", [BODY, UNCHANGED_BODY], ids=["UDU", "SU"])
def test_chunked_upload_is_rewritten(client, server, body):
    chunks = (bytes([byte]) for byte in body)
    assert client.post(server.url + CHAT, content=chunks).content == rewrite(body)


def test_keep_alive_connection_serves_many_requests(client, server):
    bodies = {client.post(server.url + CHAT, content=BODY).content for _ in range(100)}
    assert bodies == {rewrite(BODY)}


def test_handler_gets_report_of_its_own_request(client, server):
    assert get_hoisted_counts(client, server) == [1, None]


@pytest.mark.parametrize(
    "framing",
    [
        b"Content-Length: 999\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n%x\r\n" % len(BODY),
    ],
)
def test_truncated_upload_is_not_accepted(server, framing):
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall(
            b"POST %b HTTP/1.1\r\nHost: x\r\n%b%b" % (CHAT.encode(), framing, BODY)
        )
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(12) in (b"", b"HTTP/1.1 400")


def test_oversized_request_is_rejected_before_upload(server):
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall(
            b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: 999999999\r\n\r\n"
            % CHAT.encode()
        )
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_bridge_runs_views_concurrently(client, bridged_server):
    urls = [f"{bridged_server.url}/barrier"] * BARRIER.parties
    with ThreadPoolExecutor(len(urls)) as pool:
        indexes = {response.text for response in pool.map(client.post, urls)}
    assert indexes == {str(index) for index in range(BARRIER.parties)}


def test_websocket_frame_is_rewritten(starlette_server):
    frame = encode_json(build_request("UDU", "responses", type="response.create"))
    with connect(f"ws://127.0.0.1:{starlette_server.port}/v1/responses") as websocket:
        websocket.send(frame.decode())
        assert json.loads(websocket.recv()) == json.loads(rewrite(frame, "responses"))


@pytest.mark.parametrize(
    ("server_name", "app_name"), [("granian", "starlette"), ("granian-wsgi", "wsgi")]
)
def test_granian_hosts_middleware(client, server_name, app_name):
    with run_echo_app(server_name, app_name) as server:
        for content in (BODY, iter([BODY[:9], BODY[9:]])):
            response = client.post(server.url + CHAT, content=content)
            assert response.content == rewrite(BODY)
        assert get_hoisted_counts(client, server) == [1, None]


@pytest.mark.parametrize(
    ("app", "prefix"),
    [(litestar_app, ""), (quart_app, ""), (mounted_app, "/inner")],
    ids=["Litestar", "Quart", "mounted Starlette"],
)
async def test_framework_gets_rewritten_body_and_report(app, prefix):
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url=f"http://app{prefix}"
    ) as client:
        assert (await client.post(CHAT, content=BODY)).content == rewrite(BODY)
        response = await client.post("/report" + CHAT, content=BODY)
    assert response.json() == {"hoisted": 1}


async def test_asgiref_bridge_can_be_wrapped():
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(plain_bridge_app)
    ) as client:
        response = await client.post(f"http://app{CHAT}", content=BODY)
    assert response.content == rewrite(BODY)
