"""The changes that a proxy must make to headers."""

import re

from aiohttp import ClientResponse, hdrs
from multidict import CIMultiDict, CIMultiDictProxy, istr
from yarl import URL

from ..apis import DIALECTS
from .upstream import Upstream, UpstreamError

type Headers = CIMultiDict[str]

_HOP_BY_HOP_HEADERS = (
    hdrs.CONNECTION,
    hdrs.KEEP_ALIVE,
    istr("Proxy-Connection"),
    hdrs.PROXY_AUTHENTICATE,
    hdrs.PROXY_AUTHORIZATION,
    hdrs.TE,
    hdrs.TRAILER,
    hdrs.TRANSFER_ENCODING,
    hdrs.UPGRADE,
)
_CREDENTIAL_HEADER_PATTERN = re.compile(
    r"auth|(?<!idempotency-)key|token|secret|cookie"
    r"|^openai-(organization|project)$|^chatgpt-account-id$",
    re.IGNORECASE,
)


def build_request_headers(
    client_headers: CIMultiDictProxy[str],
    *,
    via_header: str,
    api_key: str | None,
    api: str,
) -> Headers:
    """Return the upstream's headers for a request that has `client_headers`.

    Args:
        api_key: Replaces the client's credentials, in the format of `api`. The empty
            string only removes them, and None forwards them.
    """
    headers = _remove_hop_by_hop_headers(client_headers)
    headers.popall(hdrs.HOST, None)
    headers.popall(hdrs.EXPECT, None)
    headers.add(hdrs.VIA, via_header)
    if api_key is not None:
        for name in client_headers:
            if _CREDENTIAL_HEADER_PATTERN.search(name):
                headers.popall(name, None)
    if api_key:
        for name, value in DIALECTS[api].build_auth_headers(api_key).items():
            headers.setdefault(name, value)  # keeps the client's anthropic-version
    return headers


def build_response_headers(
    response: ClientResponse,
    upstream: Upstream,
    *,
    reject_external_redirect: bool,
) -> Headers:
    """Return the client's headers for `response`, with URLs mapped to the proxy.

    Args:
        reject_external_redirect: Raise UpstreamError for a redirect that would make
            the client bypass the proxy.
    """
    headers = _remove_hop_by_hop_headers(response.headers)
    for name in (hdrs.LOCATION, hdrs.CONTENT_LOCATION):
        if name not in headers:
            continue
        try:
            url = response.url.join(URL(headers[name], encoded=True))
            url = upstream.strip_upstream_query(url)
            proxy_path = upstream.map_to_proxy_path(url)
        except ValueError:
            message = f"The upstream's {name} header is not a valid URL."
            raise UpstreamError(502, "upstream_failed", message) from None
        is_redirect = name == hdrs.LOCATION and 300 <= response.status < 400
        if is_redirect and reject_external_redirect and proxy_path is None:
            target = f"{url.scheme}://{url.host_port_subcomponent}{url.raw_path}"
            message = (
                f"The upstream redirects to {target[:200]!a}. "
                "If you trust that URL, pass it as --upstream."
            )
            raise UpstreamError(502, "upstream_redirects", message)
        headers[name] = proxy_path or str(url)
    return headers


def _remove_hop_by_hop_headers(headers: CIMultiDictProxy[str]) -> Headers:
    """Return a copy of `headers` without those that apply to one connection."""
    copy = headers.copy()
    for name in _HOP_BY_HOP_HEADERS:
        copy.popall(name, None)
    for options in headers.getall(hdrs.CONNECTION, ()):
        for option in options.split(","):
            copy.popall(option.strip(), None)
    return copy
