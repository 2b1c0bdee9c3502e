"""Runs the proxy and its upstream in the event loop of a test."""

import asyncio
import copy
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from devrole_middleware.cli.flags import build_proxy_config
from devrole_middleware.cli.serve import serve
from devrole_middleware.proxy.server import Proxy, open_listeners, open_proxy

from .conversations import PATHS, build_request, encode_json

CHAT_PATH = PATHS["chat"]
CHAT_BODY = encode_json(build_request("UDU"))
TEST_TIMEOUT_SECONDS = 30


@dataclass
class RecordedRequest:
    method: str
    target: str
    headers: dict
    body: bytes


@dataclass
class RunningUpstream:
    url: str
    requests: list


@dataclass
class RunningProxy:
    proxy: Proxy
    port: int
    session: aiohttp.ClientSession
    client_stack: AsyncExitStack
    server_stack: AsyncExitStack

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    async def send_request(self, method, path, body=None, **options):
        """Send a request, and return its response with the whole body in `.data`."""
        async with self.session.request(
            method, self.url + path, data=body, allow_redirects=False, **options
        ) as response:
            response.data = await response.read()
            return response

    async def post_body(self, body=CHAT_BODY, path=CHAT_PATH, **options):
        return await self.send_request("POST", path, body, **options)

    async def get_metrics(self):
        return (await self.send_request("GET", "/_devrole/metrics")).data.decode()

    async def open_connection(self, data=b""):
        """Connect without an HTTP client, send `data`, and return both streams."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        # The lambda keeps `writer` alive, whose finalizer would close the connection.
        self.client_stack.callback(lambda: writer.transport.abort())
        writer.write(data)
        return reader, writer

    async def drain_requests(self):
        """Shut down as after SIGTERM, and return when that is complete."""
        async with asyncio.timeout(TEST_TIMEOUT_SECONDS):
            await self.server_stack.aclose()


def parse_serve_flags(*flags):
    """Return the ProxyConfig of `devrole serve` with `flags`."""
    return build_proxy_config(serve.make_context("serve", [*map(str, flags)]).params)


def format_request_head(path, *header_lines, method="POST"):
    lines = [f"{method} {path} HTTP/1.1", "Host: localhost", *header_lines, "", ""]
    return "\r\n".join(lines).encode("latin-1")


async def wait_until_async(condition):
    async with asyncio.timeout(TEST_TIMEOUT_SECONDS):
        while not condition():
            await asyncio.sleep(0.005)


async def accept_request(request):
    return web.json_response({"choices": []})


@asynccontextmanager
async def run_upstream(handler=accept_request, *, read_body=True, ssl_context=None):
    """Serve the aiohttp `handler`, and record each request."""
    requests = []

    async def record_request(request):
        body = await request.read() if read_body else b""
        headers = {name.lower(): value for name, value in request.headers.items()}
        requests.append(
            RecordedRequest(request.method, request.raw_path, headers, body)
        )
        return await handler(request)

    def create_request(*arguments):
        return web.BaseRequest(*arguments, loop, client_max_size=1 << 30)

    loop = asyncio.get_running_loop()
    server = web.Server(
        record_request,
        request_factory=create_request,
        handler_cancellation=True,
        auto_decompress=False,
        access_log=None,
    )
    listener = await loop.create_server(server, "127.0.0.1", 0, ssl=ssl_context)
    scheme = "https" if ssl_context else "http"
    port = listener.sockets[0].getsockname()[1]
    try:
        yield RunningUpstream(f"{scheme}://127.0.0.1:{port}", requests)
    finally:
        listener.close()
        listener.abort_clients()
        await server.shutdown(1)


@asynccontextmanager
async def run_proxy_in_process(upstream_url, *flags, sockets=None, **config_fields):
    """Run `devrole serve` with `flags`, without its processes and signal handlers."""
    config = parse_serve_flags("--upstream", upstream_url, *flags)
    config = copy.replace(config, **config_fields)
    sockets = sockets or open_listeners("127.0.0.1", 0)
    port = sockets[0].getsockname()[1]
    async with AsyncExitStack() as server_stack, AsyncExitStack() as client_stack:
        proxy = await server_stack.enter_async_context(
            open_proxy(config, sockets, drain=True)
        )
        session = await client_stack.enter_async_context(
            aiohttp.ClientSession(
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(total=TEST_TIMEOUT_SECONDS),
                auto_decompress=False,
            )
        )
        yield RunningProxy(proxy, port, session, client_stack, server_stack)
