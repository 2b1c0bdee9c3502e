"""The checks that a request must pass before its body is read."""

import secrets
from collections.abc import Collection
from fnmatch import fnmatchcase
from functools import lru_cache
from hmac import compare_digest

from aiohttp import hdrs, web
from multidict import CIMultiDictProxy

from ..errors import RequestError
from ..network import is_loopback_hostname

# These names cannot be registered, so DNS rebinding cannot use them.
_CONTAINER_HOSTNAMES = ("host.docker.internal", "host.containers.internal")


class RequestValidator:
    """Rejects foreign hosts, proxy loops, WebSocket upgrades and absolute URLs.

    Args:
        allowed_hosts: Globs for the `Host` values to accept besides loopback names.

    Attributes:
        via_header: The `Via` value that marks a request forwarded by this proxy.
    """

    def __init__(self, allowed_hosts: Collection[str] = ()) -> None:
        self.via_header = f"1.1 devrole-{secrets.token_hex(6)}"
        allowed_globs = [_normalize_host(host) for host in allowed_hosts]
        self._host_globs = (*_CONTAINER_HOSTNAMES, *allowed_globs)

    def validate_request(self, request: web.BaseRequest) -> None:
        """Raise RequestError if `request` must not be forwarded."""
        headers = request.headers
        host = headers.get(hdrs.HOST, "localhost")
        if not _is_allowed_host(host, self._host_globs):
            message = (
                f"The Host {_normalize_host(host)[:100]!a} is not allowed. "
                "To allow it, pass --allow-host."
            )
            raise RequestError(403, "host_not_allowed", message)
        if self.via_header in ",".join(headers.getall(hdrs.VIA, ())):
            message = "The --upstream of this proxy points to the proxy itself."
            raise RequestError(508, "proxy_loop", message)
        if "websocket" in headers.get(hdrs.UPGRADE, "").lower():
            # After a 426, Codex uses POST at once. Any other status causes retries.
            raise RequestError(426, "no_websocket", "This proxy relays HTTP only.")
        if not request.raw_path.startswith("/"):
            raise RequestError(400, "invalid_path", "The path must start with '/'.")


def authenticate_client(headers: CIMultiDictProxy[str], api_key: str) -> None:
    """Raise RequestError unless `api_key` is the bearer token or the `x-api-key`."""
    bearer_token = headers.get(hdrs.AUTHORIZATION, "").partition(" ")[2]
    for candidate in (bearer_token, headers.get("x-api-key", "")):
        if compare_digest(candidate.encode(errors="replace"), api_key.encode()):
            return
    message = "The request does not contain the API key of this proxy."
    raise RequestError(401, "invalid_api_key", message)


def _normalize_host(host: str) -> str:
    """Return a `Host` value or glob in lower case, with no scheme, port or brackets."""
    host = host.strip().lower().removeprefix("http://").removeprefix("https://")
    host = host.removesuffix("/")
    if host.startswith("["):
        return host[1:].partition("]")[0]
    hostname, _, port = host.partition(":")
    if port.isdigit():
        host = hostname
    return host.removesuffix(".")


@lru_cache(maxsize=16)
def _is_allowed_host(host: str, globs: tuple[str, ...]) -> bool:
    hostname = _normalize_host(host)
    if is_loopback_hostname(hostname):
        return True
    return any(fnmatchcase(hostname, glob) for glob in globs)
