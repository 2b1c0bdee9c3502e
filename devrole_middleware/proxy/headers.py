"""The changes that a proxy must make to headers."""

from aiohttp import ClientResponse, hdrs
from multidict import CIMultiDict, CIMultiDictProxy, istr
from yarl import URL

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


def remove_hop_by_hop_headers(headers: CIMultiDictProxy[str]) -> Headers:
    """Return a copy of `headers` without those that apply to one connection."""
    copy = headers.copy()
    for name in _HOP_BY_HOP_HEADERS:
        if name in copy:
            del copy[name]
    for options in headers.getall(hdrs.CONNECTION, ()):
        for option in options.split(","):
            copy.popall(option.strip(), None)
    return copy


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
    headers = remove_hop_by_hop_headers(response.headers)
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
