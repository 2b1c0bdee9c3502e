"""Every entry point applies `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY` alike."""

import asyncio
import socket
from base64 import b64encode
from contextlib import suppress
from functools import partial

import httpx
import httpx2
import pytest
from aiohttp import web

from devrole_middleware import ConfigError, DevRoleTransport, Policy, rewrite
from devrole_middleware.network import find_forward_proxy

from .support.adapters import send_asgi_request, send_wsgi_request
from .support.opaque_backend import build_error, run_opaque_backend
from .support.processes import run_cli
from .support.proxy import CHAT_BODY, CHAT_PATH, run_proxy_in_process, run_upstream

PROXY_URL = "http://127.0.0.1:3128"


class RecordingServer:
    """Responds with 401, which ends each entry point's requests soon."""

    def __init__(self):
        self.request_count = 0

    def handle_request(self, url, data, headers):
        self.request_count += 1
        return build_error(401)


@pytest.fixture(autouse=True)
def redirect_connections_to_loopback(monkeypatch):
    """Let a test's server have any IPv4 address or name, by keeping only the port."""
    connect = socket.socket.connect
    getaddrinfo = socket.getaddrinfo

    def connect_to_loopback(self, address):
        return connect(self, ("127.0.0.1", address[1]))

    def resolve_to_loopback(host, *arguments, **options):
        return getaddrinfo("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket.socket, "connect", connect_to_loopback)
    monkeypatch.setattr(socket, "getaddrinfo", resolve_to_loopback)


def use_asgi_middleware(url):
    send_asgi_request(CHAT_BODY, upstream=url, upstream_api_key="key")


def use_wsgi_middleware(url):
    send_wsgi_request(CHAT_BODY, upstream=url, upstream_api_key="key")


def use_from_server(url):
    with suppress(ConfigError):
        Policy.from_server(url, "m", api_key="key")


def use_transport(library, url):
    with library.Client(transport=DevRoleTransport()) as client:
        client.post(url + CHAT_PATH, content=CHAT_BODY)


def use_async_transport(library, url):
    async def post_body():
        async with library.AsyncClient(transport=DevRoleTransport()) as client:
            await client.post(url + CHAT_PATH, content=CHAT_BODY)

    asyncio.run(post_body())


def use_serve(url):
    async def post_body():
        async with run_proxy_in_process(url) as proxy:
            await proxy.post_body()

    asyncio.run(post_body())


def use_check(url):
    run_cli("check", url, "--model", "m")


def use_explain(url):
    run_cli("explain", "-", "--upstream", url, stdin=CHAT_BODY)


def use_launch(url):
    run_cli("launch", "codex", "--upstream", url, "--print")


ENTRY_POINTS = {
    "ASGI": use_asgi_middleware,
    "WSGI": use_wsgi_middleware,
    "from_server": use_from_server,
    "httpx": partial(use_transport, httpx),
    "httpx2": partial(use_transport, httpx2),
    "async httpx": partial(use_async_transport, httpx),
    "async httpx2": partial(use_async_transport, httpx2),
    "serve": use_serve,
    "check": use_check,
    "explain": use_explain,
    "launch": use_launch,
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("variable", "host", "is_proxied"),
    [
        ("HTTP_PROXY", "198.51.100.7", True),
        ("ALL_PROXY", "198.51.100.7", True),
        ("HTTP_PROXY", "192.0.2.7", False),
        ("HTTP_PROXY", "llm.exempt.test", False),
        ("HTTP_PROXY", "127.0.0.1", False),
    ],
)
def test_entry_points_agree(monkeypatch, entry_point, variable, host, is_proxied):
    upstream, forward_proxy = RecordingServer(), RecordingServer()
    with (
        run_opaque_backend(upstream) as upstream_url,
        run_opaque_backend(forward_proxy) as proxy_url,
    ):
        monkeypatch.setenv(variable, proxy_url)
        monkeypatch.setenv("NO_PROXY", "192.0.2.0/24, *.exempt.test")
        ENTRY_POINTS[entry_point](upstream_url.replace("127.0.0.1", host))
    assert bool(forward_proxy.request_count) == is_proxied
    assert bool(upstream.request_count) != is_proxied


async def test_serve_sends_each_server_its_own_credentials(monkeypatch):
    async with run_upstream() as forward_proxy:
        proxy_url = forward_proxy.url.replace("//", "//user:password@")
        monkeypatch.setenv("HTTP_PROXY", proxy_url)
        async with run_proxy_in_process("http://llm.invalid") as proxy:
            await proxy.post_body(headers={"Authorization": "Bearer k"})
    *probes, request = forward_proxy.requests
    assert probes
    assert request.target.endswith(CHAT_PATH)
    assert request.body == rewrite(CHAT_BODY)
    assert request.headers["host"] == "llm.invalid"
    assert request.headers["authorization"] == "Bearer k"
    expected = f"Basic {b64encode(b'user:password').decode()}"
    assert request.headers["proxy-authorization"] == expected


async def test_serve_tunnels_https(monkeypatch, caplog):
    async def reject_tunnel(request):
        return web.Response(status=407)

    async with run_upstream(reject_tunnel, read_body=False) as forward_proxy:
        monkeypatch.setenv("HTTPS_PROXY", forward_proxy.url)
        async with run_proxy_in_process("https://llm.invalid", "--no-fit") as proxy:
            response = await proxy.post_body(headers={"Authorization": "Bearer k"})
    [request] = forward_proxy.requests
    assert (request.method, request.target) == ("CONNECT", "llm.invalid:443")
    assert "authorization" not in request.headers
    assert response.status == 502
    assert "forward proxy" in caplog.text


@pytest.mark.parametrize("value", ["socks5://user:SECRET@h", "http://SECRET:port"])
def test_command_names_invalid_proxy_variable(value):
    arguments = ("check", "https://llm.invalid", "--model", "m")
    result = run_cli(*arguments, env={"HTTPS_PROXY": value})
    assert result.returncode == 2
    assert "HTTPS_PROXY" in result.stderr
    assert "SECRET" not in result.stderr


@pytest.mark.parametrize(
    ("url", "no_proxy", "expected"),
    [
        ("http://localhost", "", None),
        ("https://llm.localhost.", "", None),
        ("http://127.0.0.2", "", None),
        ("http://[::1]", "", None),
        ("http://0.0.0.0", "", None),
        ("http://llm.example", "other.example,*", None),
        ("http://llm.example", "other.example, LLM.example", None),
        ("http://a.llm.example", ".llm.example", None),
        ("http://llm.example:8080", "llm.example:8080", None),
        ("https://llm.example", "llm.example:443", None),
        ("https://llm.example", "https://llm.example", None),
        ("http://[2001:db8::1]", "[2001:db8::1]", None),
        ("http://[2001:db8::1]:8080", "2001:db8::/32", None),
        ("http://localhost.example", "", PROXY_URL),
        ("http://myllm.example", "llm.example", PROXY_URL),
        ("http://llm.example:8080", "llm.example:8081", PROXY_URL),
        ("http://llm.example", "https://llm.example", PROXY_URL),
        ("http://192.0.2.7", "198.51.100.0/24,,2001:db8::/32", PROXY_URL),
    ],
)
def test_no_proxy_syntax(monkeypatch, url, no_proxy, expected):
    monkeypatch.setenv("ALL_PROXY", PROXY_URL.removeprefix("http://"))
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert find_forward_proxy(url) == expected


def test_variable_is_selected_by_scheme(monkeypatch):
    monkeypatch.setenv("https_proxy", PROXY_URL)
    monkeypatch.setenv("ALL_PROXY", "http://127.0.0.1:1080")
    assert find_forward_proxy("https://llm.example") == PROXY_URL
    assert find_forward_proxy("http://llm.example") == "http://127.0.0.1:1080"
