"""How every entry point reaches an upstream: its URL, forward proxy and connections.

The default middleware imports this module, so it imports no HTTP library. The commands
use aiohttp, whose session is set up in `proxy/client.py`.
"""

import sys
from functools import lru_cache
from ipaddress import ip_address, ip_network
from types import ModuleType
from typing import Any
from urllib.parse import SplitResult, urlsplit

from .errors import ConfigError

_DEFAULT_PORTS = {"http": 80, "https": 443}
# The limits and TCP keep-alive of the openai and anthropic SDKs' own clients. A client
# that is given a transport ignores its `limits`, and the library's default is 100.
_MAX_CONNECTION_COUNT = 1000
_MAX_IDLE_CONNECTION_COUNT = 100
_TCP_KEEPALIVE_VALUES = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}
_MAX_CACHED_ORIGIN_COUNT = 256


def split_url(url: str) -> SplitResult:
    """Split `url` without validating it. The scheme defaults to `http`."""
    url = url.strip()
    if "://" not in url:
        url = f"http://{url}"
    return urlsplit(url)


def is_http_url(url: str) -> bool:
    """Return whether `url` is an HTTP or HTTPS URL with a valid host and port."""
    try:
        parts = split_url(url)
        hostname = get_hostname(parts)
        port = parts.port
    except ValueError:
        return False
    is_valid_host = bool(hostname) and " " not in hostname
    return parts.scheme in _DEFAULT_PORTS and is_valid_host and port != 0


def parse_upstream_url(url: str) -> SplitResult:
    """Split the `url` that an operator gave for an upstream.

    Raises:
        ConfigError: `url` is invalid. It may contain a key, so it is not quoted.
    """
    if not is_http_url(url):
        raise ConfigError(
            "upstream must be a URL such as http://localhost:8080 or "
            "https://example.com/v1"
        )
    return split_url(url)


def get_hostname(url: SplitResult) -> str:
    """Return the host of `url` in lower case, without a trailing dot; "" if none."""
    return (url.hostname or "").rstrip(".")


def is_loopback_hostname(hostname: str) -> bool:
    """Return whether a connection to `hostname` stays on this machine."""
    if hostname == "localhost" or hostname.endswith(".localhost"):
        return True
    try:
        address = ip_address(hostname)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def find_forward_proxy(url: str) -> str | None:
    """Return the URL of the forward proxy for `url`, or None to connect directly.

    The lookups of urllib, aiohttp and httpx disagree about networks in `NO_PROXY`, and
    all of them send loopback requests to the proxy, so none of them is used alone.
    """
    from urllib.request import getproxies, proxy_bypass  # slow to import

    parts = split_url(url)
    hostname = get_hostname(parts)
    settings = getproxies()
    proxy_url = (settings.get(parts.scheme) or settings.get("all", "")).strip()
    # `proxy_bypass` knows the exceptions in the system settings of macOS and Windows.
    if not proxy_url or is_loopback_hostname(hostname) or proxy_bypass(hostname):
        return None
    for entry in settings.get("no", "").lower().replace(",", " ").split():
        if _matches_no_proxy_entry(parts, entry):
            return None
    if "://" not in proxy_url:
        return f"http://{proxy_url}"
    return proxy_url


def _matches_no_proxy_entry(url: SplitResult, entry: str) -> bool:
    """Match `url` against `entry`: `*`, a network, or a host with an optional port."""
    if entry == "*":
        return True
    hostname = get_hostname(url)
    entry = entry.removeprefix(f"{url.scheme}://")
    try:
        return ip_address(hostname) in ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        port = url.port or _DEFAULT_PORTS.get(url.scheme)
        domain = entry.removesuffix(f":{port}").lstrip("*").strip(".[]")
        return f".{hostname}".endswith(f".{domain}")


def get_http_library(request: Any) -> ModuleType:
    """Return `httpx2` or `httpx`, whichever defines the class of `request`."""
    return sys.modules[type(request).__module__.partition(".")[0]]


def create_transport(
    library: ModuleType, proxy_url: str | None, *, is_async: bool
) -> Any:
    """Create a transport of `library`, which is `httpx2` or `httpx`.

    Args:
        proxy_url: The forward proxy of every request, or None to connect directly.
    """
    import socket  # the default middleware does not need it

    limits = library.Limits(
        max_connections=_MAX_CONNECTION_COUNT,
        max_keepalive_connections=_MAX_IDLE_CONNECTION_COUNT,
    )
    socket_options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
    for name, value in _TCP_KEEPALIVE_VALUES.items():
        if hasattr(socket, name):
            socket_options.append((socket.IPPROTO_TCP, getattr(socket, name), value))
    transport_type = library.AsyncHTTPTransport if is_async else library.HTTPTransport
    return transport_type(proxy=proxy_url, limits=limits, socket_options=socket_options)


class RoutingTransport:
    """A sync and async transport for httpx2 and httpx that uses `find_forward_proxy`.

    It has one connection pool for each library, forward proxy and kind of client.
    """

    def __init__(self) -> None:
        self._sync_transports: dict[tuple[ModuleType, str | None], Any] = {}
        self._async_transports: dict[tuple[ModuleType, str | None], Any] = {}
        # The lookup reads the whole environment, which is too slow for each request.
        self._find_proxy = lru_cache(_MAX_CACHED_ORIGIN_COUNT)(find_forward_proxy)

    def handle_request(self, request: Any) -> Any:
        return self._select_transport(request, is_async=False).handle_request(request)

    async def handle_async_request(self, request: Any) -> Any:
        transport = self._select_transport(request, is_async=True)
        return await transport.handle_async_request(request)

    def close(self) -> None:
        """Close the connections of sync clients. A later request opens new ones."""
        while self._sync_transports:
            _, transport = self._sync_transports.popitem()
            transport.close()

    async def aclose(self) -> None:
        """Close the connections of async clients. A later request opens new ones."""
        while self._async_transports:
            _, transport = self._async_transports.popitem()
            await transport.aclose()

    def _select_transport(self, request: Any, *, is_async: bool) -> Any:
        library = get_http_library(request)
        url = request.url
        proxy_url = self._find_proxy(f"{url.scheme}://{url.netloc.decode()}")
        transports = self._async_transports if is_async else self._sync_transports
        transport = transports.get((library, proxy_url))
        if transport is None:
            transport = create_transport(library, proxy_url, is_async=is_async)
            # Another thread may have created one in the meantime.
            transport = transports.setdefault((library, proxy_url), transport)
        return transport
