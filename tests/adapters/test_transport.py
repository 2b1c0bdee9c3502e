"""`DevRoleTransport`, with each HTTP library, sync and async."""

import asyncio
import gzip
import json
import logging
import socket
import threading
from contextlib import closing
from functools import partial

import httpx
import httpx2
import openai
import pytest
import trustme

from devrole_middleware import DevRoleTransport, Policy, rewrite

from ..support.adapters import CHAT
from ..support.conversations import (
    APIS,
    PATHS,
    build_request,
    encode_json,
    find_markers,
)
from ..support.opaque_backend import (
    REJECTION_FORMATS,
    OpaqueBackend,
    build_error,
    run_opaque_backend,
)
from ..support.processes import run_app_server
from ..support.render_backend import RenderBackend

BODY = encode_json(build_request("UDU"))
# Every request to this host goes to a mock transport.
URL = f"http://upstream.test{CHAT}"

each_library = pytest.mark.parametrize("library", [httpx, httpx2])


def capture_request(library, url, content=BODY, headers=None, method="POST", **options):
    """Return the request that the inner transport gets, or else the response."""
    requests = []

    def record_request(request):
        requests.append(request)
        return library.Response(200)

    transport = DevRoleTransport(
        library.MockTransport(record_request), fit=False, **options
    )
    with library.Client(transport=transport, timeout=7) as client:
        response = client.request(method, url, content=content, headers=headers)
    return requests[0] if requests else response


def create_mock_transport(backend):
    def handle_request(request):
        path = request.url.raw_path.decode()
        response = backend.handle_request(path, request.read(), request.headers.items())
        headers = {"content-type": response.content_type}
        stream = httpx2.ByteStream(response.body)
        return httpx2.Response(response.status, headers=headers, stream=stream)

    return httpx2.MockTransport(handle_request)


def post_sync(transport, url, **arguments):
    return httpx2.Client(transport=transport).post(url, **arguments)


def post_async(transport, url, **arguments):
    return asyncio.run(httpx2.AsyncClient(transport=transport).post(url, **arguments))


each_mode = pytest.mark.parametrize("post", [post_sync, post_async])


@each_library
@pytest.mark.parametrize("api", APIS)
def test_rewrite_replaces_only_body_and_its_headers(library, api):
    body = encode_json(build_request("UDU", api))
    request = capture_request(
        library,
        f"http://[::1]{PATHS[api]}?a=1",
        iter([gzip.compress(body)]),
        {"content-encoding": "gzip", "x-id": "1"},
    )
    assert request.content == rewrite(body, api)
    assert request.headers["content-length"] == str(len(request.content))
    assert not {"content-encoding", "transfer-encoding"} & request.headers.keys()
    assert (request.headers["x-id"], request.url.query) == ("1", b"a=1")
    assert request.extensions["timeout"]["read"] == 7


@pytest.mark.parametrize(
    ("url", "policy", "expected"),
    [
        (f"https://api.openai.com{CHAT}", None, "rename"),
        ("https://api.anthropic.com/v1/messages", None, "off"),
        (f"https://api.openai.com{CHAT}", "inline", "inline"),
        (f"https://api.openai.com{CHAT}", Policy("inline"), "inline"),
    ],
)
def test_url_selects_policy_unless_configured(url, policy, expected):
    request = capture_request(httpx2, url, policy=policy)
    assert request.content == rewrite(BODY, policy=expected)


@pytest.mark.parametrize(
    "arguments",
    [
        {"url": "http://upstream.test/v1/files"},
        {"url": URL, "method": "PUT"},
        {"url": URL, "headers": {"authorization": "AWS4-HMAC-SHA256 x"}},
        {"url": URL, "content": b"{"},
        {"url": URL, "dry_run": True},
        {"url": URL, "dry_run": True, "max_body_size": 9},
    ],
)
def test_request_is_sent_unchanged(arguments):
    expected = arguments.get("content", BODY)
    assert capture_request(httpx2, **arguments).content == expected


@each_library
def test_oversized_body_gets_413(library):
    assert capture_request(library, URL, max_body_size=9).status_code == 413


@each_library
async def test_default_pool_allows_more_than_100_connections(library):
    connection_count = 110
    barrier = asyncio.Barrier(connection_count)

    async def respond_after_barrier(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        with closing(writer):
            await asyncio.wait_for(barrier.wait(), 30)
            writer.write(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")

    async with (
        await asyncio.start_server(
            respond_after_barrier, "127.0.0.1", backlog=connection_count
        ) as server,
        library.AsyncClient(transport=DevRoleTransport(), timeout=30) as client,
    ):
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        requests = [client.get(url) for _ in range(connection_count)]
        responses = await asyncio.gather(*requests)
    assert {response.status_code for response in responses} == {204}


def test_documented_sdk_client_follows_307():
    def redirect_once(request):
        if request.url.host == "upstream.test":
            location = f"http://second.test{CHAT}"
            return httpx2.Response(307, headers={"location": location})
        return httpx2.Response(200, json={"id": request.content.decode()})

    reports = []
    transport = DevRoleTransport(
        httpx2.MockTransport(redirect_once), fit=False, on_rewrite=reports.append
    )
    client = openai.OpenAI(
        base_url="http://upstream.test/v1",
        api_key="unused",
        http_client=openai.DefaultHttpxClient(transport=transport),
    )
    completion = client.chat.completions.create(**build_request("UDU"))
    assert json.loads(completion.id) == json.loads(rewrite(BODY))
    assert len(reports) == 2


@each_library
def test_default_sender_logs_once_and_sets_tcp_keepalive(library, caplog):
    caplog.set_level(logging.INFO, library.__name__)
    with (
        run_opaque_backend(OpaqueBackend("qwen3_8")) as url,
        library.Client(transport=DevRoleTransport()) as client,
    ):
        response = client.post(url + CHAT, content=BODY)
        connection = response.extensions["network_stream"].get_extra_info("socket")
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert sum(line.startswith("HTTP Request") for line in caplog.messages) == 1


def test_certificate_settings_apply(tmp_path, monkeypatch):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    def post_body(library, inner=None):
        with library.Client(transport=DevRoleTransport(inner)) as client:
            url = f"https://127.0.0.1:{server.port}{CHAT}"
            return client.post(url, content=BODY, timeout=60).content

    app = "tests.support.apps:flask_app"
    flags = ["--interface", "wsgi", "--ssl-certfile", tmp_path / "server.pem"]
    with run_app_server("uvicorn", app, *flags) as server:
        for library in (httpx, httpx2):
            with pytest.raises(library.ConnectError, match="CERTIFICATE"):
                post_body(library)
            for inner_type in (library.HTTPTransport, library.Client):
                assert post_body(library, inner_type(verify=False)) == rewrite(BODY)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert post_body(httpx) == post_body(httpx2) == rewrite(BODY)


@each_mode
def test_upstream_is_probed_with_client_credentials(post):
    backend = RenderBackend("gemma3")
    transport = DevRoleTransport(create_mock_transport(backend))
    post(transport, f"{URL}?key=1", content=BODY, headers={"x-api-key": "2"})
    assert list(map(find_markers, backend.prompts)) == [["D1", "U0", "U2"]]
    assert len(backend.requests) == 1
    assert backend.get_probe_header_values("x-api-key") == {"2"}
    assert {url.partition("?")[2] for url, _ in backend.probes} == {"key=1"}


@each_mode
def test_fit_false_sends_no_extra_request(post):
    backend = RenderBackend("gemma3")
    transport = DevRoleTransport(create_mock_transport(backend), fit=False)
    assert post(transport, URL, content=BODY).status_code == 400
    assert (backend.probes, len(backend.requests)) == ([], 1)


@each_mode
def test_503_invalidates_cached_policy(post):
    backend = RenderBackend("qwen3_8")
    post = partial(post, DevRoleTransport(create_mock_transport(backend)), URL)
    backend.intercept = lambda _: build_error(503)
    assert post(content=BODY).status_code == 503
    backend.__init__("gemma3")
    assert post(content=BODY).status_code == 200


@each_mode
def test_connection_error_invalidates_cached_policy(post):
    def raise_connect_error(body):
        raise httpx2.ConnectError("refused")

    backend = RenderBackend("qwen3_8")
    post = partial(post, DevRoleTransport(create_mock_transport(backend)), URL)
    backend.intercept = raise_connect_error
    with pytest.raises(httpx2.ConnectError):
        post(content=BODY)
    backend.__init__("gemma3")
    assert post(content=BODY).status_code == 200


@each_mode
def test_model_name_avoids_rejection(post):
    backend = OpaqueBackend("gemma3")
    transport = DevRoleTransport(create_mock_transport(backend))
    post(transport, URL, json=build_request("UDU", model="gemma-3-4b-it"))
    assert len(backend.requests) == len(backend.prompts) == 1


@each_mode
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("rejection_format", REJECTION_FORMATS)
def test_rejection_is_retried_under_learned_policy(post, rejection_format, is_streamed):
    backend = OpaqueBackend("gemma3", rejection_format)
    transport = DevRoleTransport(create_mock_transport(backend))
    body = build_request("UDU", stream=is_streamed)
    assert b"Completed." in post(transport, URL, json=body).content
    assert find_markers(backend.prompts[-1]) == ["D1", "U0", "U2"]

    backend.requests.clear()
    assert b"Completed." in post(transport, URL, json=body).content
    assert len(backend.requests) == 1


@each_mode
@pytest.mark.parametrize("api", APIS)
def test_learning_works_on_each_api(post, api):
    backend = OpaqueBackend("gemma3")
    transport = DevRoleTransport(create_mock_transport(backend))
    url = f"http://upstream.test{PATHS[api]}"
    assert post(transport, url, json=build_request("SUU", api)).status_code == 200
    assert find_markers(backend.prompts[-1]) == ["S0", "U1", "U2"]


@each_mode
def test_unrelated_error_is_passed_on_unchanged(post):
    backend = OpaqueBackend("qwen3_8")
    error = build_error(400, "Content filter.")
    backend.intercept = lambda body: error if "U0" in find_markers(body) else None
    response = post(DevRoleTransport(create_mock_transport(backend)), URL, content=BODY)
    assert (response.status_code, response.content) == (400, error.body)
    assert sum("U0" in find_markers(body) for body in backend.requests) == 1


@each_mode
def test_dry_run_learns_nothing(post):
    backend = OpaqueBackend("gemma3")
    transport = DevRoleTransport(create_mock_transport(backend), dry_run=True)
    body = build_request("UU")
    assert post(transport, URL, json=body).status_code == 400
    assert backend.requests == [body]


@each_library
async def test_concurrent_rejections_share_search_and_one_connection(library):
    backend = OpaqueBackend("gemma3")
    inner = library.AsyncHTTPTransport(limits=library.Limits(max_connections=1))
    with run_opaque_backend(backend) as url:
        async with library.AsyncClient(
            transport=DevRoleTransport(inner), timeout=60
        ) as client:
            requests = [client.post(url + CHAT, content=BODY) for _ in range(50)]
            responses = await asyncio.gather(*requests)
    assert {response.status_code for response in responses} == {200}
    assert sum("U0" in find_markers(prompt) for prompt in backend.prompts) == 50
    assert sum("U0" not in find_markers(body) for body in backend.requests) <= 40


class StalledTransport:
    """Stalls the requests to `stalled_path` other than the client's own."""

    def __init__(self, backend, stalled_path):
        self.is_released = threading.Event()
        self._inner = create_mock_transport(backend)
        self._stalled_path = stalled_path

    def _is_stalled(self, request):
        return request.url.path == self._stalled_path and b"<U0>" not in request.read()

    def handle_request(self, request):
        if self._is_stalled(request):
            self.is_released.wait(5)
            self.is_released.set()
        return self._inner.handle_request(request)

    async def handle_async_request(self, request):
        if self._is_stalled(request) and not self.is_released.is_set():
            await asyncio.sleep(5)
            self.is_released.set()
        return self._inner.handle_request(request)


@each_mode
def test_wait_for_probes_ends_at_client_timeout(post):
    backend = RenderBackend("gemma3")
    inner = StalledTransport(backend, "/apply-template")
    post(DevRoleTransport(inner), URL, content=BODY, timeout=0.05)
    inner.is_released.set()
    assert backend.requests[0] == json.loads(rewrite(BODY))


@each_mode
def test_wait_for_learning_ends_at_client_timeout(post):
    inner = StalledTransport(OpaqueBackend("gemma3"), CHAT)
    response = post(DevRoleTransport(inner), URL, content=BODY, timeout=0.05)
    inner.is_released.set()
    assert response.status_code == 400


def test_body_with_no_conversation_is_sent_unchanged():
    def echo_body(request):
        return httpx2.Response(200, content=request.read())

    transport = DevRoleTransport(httpx2.MockTransport(echo_body))
    with httpx2.Client(transport=transport) as client:
        response = client.post("http://backend.test/v1/messages", content=b'{"a":1}')
    assert response.content == b'{"a":1}'
