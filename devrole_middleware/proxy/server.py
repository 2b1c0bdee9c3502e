"""The HTTP server of one worker: its sockets, its request handler and its shutdown.

The server is aiohttp's because it reads the body of a request that offers an upgrade
to HTTP/2, as Java's client does. uvicorn drops that body.
"""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp
from aiohttp import hdrs, web
from multidict import CIMultiDict, CIMultiDictProxy

from ..apis import DIALECTS, Dialect
from ..body.records import encode_json
from ..errors import ConfigError, RequestError
from .client import open_client_session
from .config import ProxyConfig
from .forwarder import Forwarder
from .headers import Headers, build_request_headers
from .logs import http_logger, logger
from .metrics import Metrics, RequestCounts
from .relay import Relay
from .upstream import UpstreamError
from .validation import authenticate_client

_INTERNAL_PATH_PREFIX = "/_devrole/"
_BACKLOG = 2048
# Longer than clients and load balancers keep an idle connection.
_KEEPALIVE_TIMEOUT_SECONDS = 75
_MAX_FLUSH_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.05


class Proxy:
    """The request handler of one worker."""

    def __init__(self, config: ProxyConfig, session: aiohttp.ClientSession) -> None:
        self._config = config
        self._session = session
        self._metrics = Metrics()
        self._forwarder = Forwarder(config, session, self._metrics)
        self.diagnostics = self._forwarder.diagnostics
        self._relays: set[Relay] = set()
        self._is_shutting_down = False

    @property
    def open_request_count(self) -> int:
        return len(self._relays)

    def get_counts(self) -> RequestCounts:
        return self._metrics.get_counts()

    async def prefetch_policy(self, model: str, api: str) -> None:
        """Probe `model` on `api` now, so that its first request need not wait."""
        headers = self._build_headers(CIMultiDictProxy(CIMultiDict()), api)
        await self._forwarder.prefetch_policy(model, api, headers)

    def start_shutdown(self) -> None:
        """Close each connection after its response, and time out idle clients."""
        self._is_shutting_down = True
        for relay in self._relays:
            relay.timeout.start_shutdown()

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        config = self._config
        dialect = config.settings.routes.match(request.path)
        try:
            config.validator.validate_request(request)
            if config.client_api_key is not None:
                authenticate_client(request.headers, config.client_api_key)
            if request.path.startswith(_INTERNAL_PATH_PREFIX):
                response = self._build_internal_response(request.path)
            else:
                response = await self._relay_request(request, dialect)
        except RequestError as error:
            response = _build_error_response(error, dialect)
            if not request.content.is_eof():
                response.force_close()
        if self._is_shutting_down:
            response.force_close()
        return response

    def _build_internal_response(self, path: str) -> web.StreamResponse:
        if path == f"{_INTERNAL_PATH_PREFIX}health":
            return web.json_response({"status": "ok"})
        if path == f"{_INTERNAL_PATH_PREFIX}metrics":
            headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
            return web.Response(body=self._metrics.format_exposition(), headers=headers)
        message = (
            f"The only paths under {_INTERNAL_PATH_PREFIX} are health and metrics."
        )
        raise RequestError(404, "not_found", message)

    async def _relay_request(
        self, request: web.BaseRequest, dialect: Dialect | None
    ) -> web.StreamResponse:
        """Forward `request` and relay the response, within the idle timeout."""
        config = self._config
        relay = Relay(
            request, self._session, config.upstream, config.idle_timeout_seconds
        )
        self._relays.add(relay)
        try:
            async with relay.timeout.scope:
                if self._is_shutting_down:
                    relay.timeout.start_shutdown()
                return await self._forward_request(relay, dialect)
        except UpstreamError as error:
            return self._handle_failure(relay, dialect, error)
        except (TimeoutError, aiohttp.ClientError) as error:
            return self._handle_failure(relay, dialect, relay.convert_error(error))
        finally:
            relay.close()
            self._relays.remove(relay)

    async def _forward_request(
        self, relay: Relay, dialect: Dialect | None
    ) -> web.StreamResponse:
        request = relay.request
        headers = self._build_headers(request.headers, _get_api(dialect))
        forwarder = self._forwarder
        if dialect and request.method == hdrs.METH_POST:
            response = await forwarder.forward_conversation(relay, headers, dialect)
            return await relay.send_response(response, reject_external_redirect=True)
        response = await forwarder.forward_unchanged(relay, headers)
        return await relay.send_response(response, reject_external_redirect=False)

    def _build_headers(
        self, client_headers: CIMultiDictProxy[str], api: str
    ) -> Headers:
        return build_request_headers(
            client_headers,
            via_header=self._config.validator.via_header,
            api_key=self._config.upstream_api_key,
            api=api,
        )

    def _handle_failure(
        self, relay: Relay, dialect: Dialect | None, error: Exception
    ) -> web.StreamResponse:
        """Raise `error`, or abort the client's connection if a response has begun."""
        if isinstance(error, UpstreamError):
            logger.warning("%s: %s", self._config.upstream.base_url, error)
            self._metrics.count_failure(error.status)
            self._forwarder.invalidate_policies(relay.request, dialect)
        elif isinstance(error, RequestError):
            logger.warning("%s", error)
        transport = relay.request.transport
        if relay.client_response is None or transport is None:
            raise error from None
        # Without the last chunk, the client sees that the response is truncated.
        if isinstance(error, UpstreamError):
            transport.close()
        else:
            transport.abort()  # `close` would wait for the client to read
        return relay.client_response


def _get_api(dialect: Dialect | None) -> str:
    """Return the API whose credential and error formats apply to a route."""
    return dialect.api if dialect else "chat"


def _build_error_response(error: RequestError, dialect: Dialect | None) -> web.Response:
    converter = DIALECTS[_get_api(dialect)]
    body = encode_json(converter.build_error_body(error))
    return web.Response(status=error.status, body=body, content_type="application/json")


def open_listeners(host: str, port: int) -> list[socket.socket]:
    """Listen on `port` at each address of `host`."""
    try:
        address_infos = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        families = {address: family for family, _, _, _, address in address_infos}
        return [
            socket.create_server(address, family=family, backlog=_BACKLOG)
            for address, family in families.items()
        ]
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host!r}, port {port}: {error}") from None


@asynccontextmanager
async def open_proxy(
    config: ProxyConfig, sockets: list[socket.socket], *, drain: bool = False
) -> AsyncIterator[Proxy]:
    """Serve on `sockets` for the duration of the block, then close them.

    Args:
        drain: On exit, wait for the open requests instead of cancelling them.
    """
    loop = asyncio.get_running_loop()
    async with open_client_session(config.upstream) as session:
        proxy = Proxy(config, session)
        server = web.Server(
            proxy.handle_request,
            handler_cancellation=True,  # a disconnect stops the generation
            auto_decompress=False,
            access_log=None,  # a query may contain a key
            logger=http_logger,
            keepalive_timeout=_KEEPALIVE_TIMEOUT_SECONDS,
            max_line_size=1 << 16,
            max_field_size=1 << 16,
            read_bufsize=1 << 20,
        )
        listeners = [
            await loop.create_server(server, sock=listening_socket, backlog=_BACKLOG)
            for listening_socket in sockets
        ]
        try:
            yield proxy
            if drain:
                for listener in listeners:
                    listener.close()
                await _wait_for_requests(proxy)
                flush_seconds = min(config.idle_timeout_seconds, _MAX_FLUSH_SECONDS)
                await _flush_connections(server, flush_seconds)
        finally:
            for listener in listeners:
                listener.close()
            for transport in _list_transports(server):
                transport.abort()
            await server.shutdown(_MAX_FLUSH_SECONDS)


async def _wait_for_requests(proxy: Proxy) -> None:
    proxy.start_shutdown()
    if proxy.open_request_count:
        logger.info(
            "Waiting for %d open requests; a second signal aborts them",
            proxy.open_request_count,
        )
    while proxy.open_request_count:
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)


async def _flush_connections(server: web.Server, timeout_seconds: float) -> None:
    """Wait up to `timeout_seconds` for clients to read the buffered responses."""
    transports = _list_transports(server)
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            while any(transport.get_write_buffer_size() for transport in transports):
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)


def _list_transports(server: web.Server) -> list[asyncio.Transport]:
    return [handler.transport for handler in server.connections if handler.transport]
