"""Serves one proxy on listening sockets, and drains its connections.

The server is aiohttp's because it reads the body of a request that offers an upgrade
to HTTP/2, as Java's client does. uvicorn drops that body.
"""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from ..errors import ConfigError
from .app import Proxy
from .client import open_client_session
from .config import ProxyConfig
from .logs import http_logger, logger

_BACKLOG = 2048
# Longer than clients and load balancers keep an idle connection.
_KEEPALIVE_TIMEOUT_SECONDS = 75
_MAX_FLUSH_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.05


def open_listeners(host: str, port: int) -> list[socket.socket]:
    """Listen on `port` at each address of `host`."""
    try:
        address_infos = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        addresses = dict.fromkeys((info[0], info[4]) for info in address_infos)
        return [
            socket.create_server(address, family=family, backlog=_BACKLOG)
            for family, address in addresses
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
