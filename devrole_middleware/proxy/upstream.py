"""The upstream's URL, and the mapping between its paths and the proxy's."""

import re
from urllib.parse import unquote

from yarl import URL

from ..apis import DIALECTS
from ..errors import ConfigError, RequestError
from ..network import find_forward_proxy, is_http_url, parse_upstream_url

_ENDPOINTS = [dialect.endpoint for dialect in DIALECTS.values()]
_ENDPOINTS.sort(key=len, reverse=True)
# OpenAI's endpoints are also served without /v1, under a base with its own version.
_UNVERSIONED_ENDPOINTS = tuple(
    dialect.endpoint.removeprefix("/v1")
    for dialect in DIALECTS.values()
    if dialect.vendor == "OPENAI"
)
_FIXED_ENDPOINTS = tuple(
    dialect.endpoint for dialect in DIALECTS.values() if dialect.vendor != "OPENAI"
)
_VERSION_SEGMENT_PATTERN = re.compile(r"/(v\d\w*|deployments|backend-api/codex)(/|$)")
_OLLAMA_PORT = 11434


class UpstreamError(RequestError):
    """The upstream gave no usable response.

    The message never quotes an aiohttp error, which may contain the URL and a key.
    """


class Upstream:
    """Maps a client's paths, which start with `/v1`, to the backend's.

    Args:
        url: The backend's root, its base URL or a whole endpoint. The scheme
            defaults to `http`.

    Attributes:
        base_url: `url` without the endpoint and the query, so it is safe to log.
        query: The query of `url`, which is added to every request.
        forward_proxy_url: The environment's forward proxy for `url`, if it has one.

    Raises:
        ConfigError: `url` or its forward proxy is invalid. Either may contain a key,
            so neither is quoted.
    """

    def __init__(self, url: str) -> None:
        url = parse_upstream_url(url).geturl()
        try:
            parsed_url = URL(url)
        except ValueError:
            raise ConfigError("the upstream's host name is invalid") from None
        if parsed_url.user or parsed_url.password:
            raise ConfigError(
                "the URL must contain no credentials; clients send them in request "
                "headers"
            )
        base_path = _remove_endpoint(parsed_url.raw_path.rstrip("/"))
        if base_path == "/api" and parsed_url.port == _OLLAMA_PORT:
            base_path = ""  # Ollama's documentation gives /api as the base URL
        self.origin = parsed_url.origin()
        self.base_url = f"{self.origin}{base_path}"
        self.query = parsed_url.raw_query_string
        self.forward_proxy_url = find_forward_proxy(self.base_url)
        if self.forward_proxy_url and not is_http_url(self.forward_proxy_url):
            raise ConfigError(
                f"{self.origin.scheme.upper()}_PROXY, or else ALL_PROXY, must be an "
                "http:// or https:// URL, such as http://proxy.example:3128; or add "
                "the upstream's host to NO_PROXY"
            )
        self._root_path = base_path.removesuffix("/v1")
        self._ends_with_v1 = base_path != self._root_path
        # For example /v1beta/openai or /api/paas/v4, which replace /v1.
        has_version_segment = bool(_VERSION_SEGMENT_PATTERN.search(base_path))
        self._replaces_v1 = has_version_segment and not self._ends_with_v1

    def get_endpoint_url(self, api: str) -> str:
        """Return the URL of the generation endpoint of `api`, without the query."""
        return str(self.build_url(DIALECTS[api].endpoint).with_query(None))

    def build_url(self, path: str, query: str = "") -> URL:
        """Return the upstream URL for a client's percent-encoded `path` and `query`.

        Neither is normalised, and no `path` can change the host.
        """
        if (
            self._replaces_v1
            and path.startswith("/v1/")
            and not path.startswith(_FIXED_ENDPOINTS)
        ):
            path = path.removeprefix("/v1")
        elif self._ends_with_v1 and path.startswith(_UNVERSIONED_ENDPOINTS):
            path = f"/v1{path}"
        return URL.build(
            scheme=self.origin.scheme,
            authority=self.origin.raw_authority,
            path=self._root_path + path,
            query_string=join_queries(self.query, query),
            encoded=True,
        )

    def strip_upstream_query(self, url: URL) -> URL:
        """Remove each parameter of `url` that contains a parameter of `self.query`.

        The query may contain a key. A redirect can repeat it, also nested inside
        another parameter.
        """
        private_pairs = [unquote(pair) for pair in self.query.split("&") if pair]
        public_pairs = []
        for pair in url.raw_query_string.split("&"):
            decoded_pair = unquote(unquote(pair))
            if not any(private_pair in decoded_pair for private_pair in private_pairs):
                public_pairs.append(pair)
        return URL.build(
            scheme=url.scheme,
            authority=url.raw_authority,
            path=url.raw_path,
            query_string="&".join(public_pairs),
            fragment=url.raw_fragment,
            encoded=True,
        )

    def map_to_proxy_path(self, url: URL) -> str | None:
        """Return the proxy's path and query that reach `url`, or None if none does."""
        origin = self.origin
        is_same_address = url.host == origin.host and url.port == origin.port
        if url.scheme != origin.scheme or not is_same_address:
            return None
        relative_path = url.raw_path.removeprefix(self._root_path)
        for path in (f"/v1{relative_path}", relative_path):
            # A client reads a leading // or /\ as the start of a host name.
            is_absolute_path = re.match(r"/(?![/\\])", path)
            if is_absolute_path and self.build_url(path).raw_path == url.raw_path:
                return path + url.raw_path_qs.removeprefix(url.raw_path)
        return None


def join_queries(*queries: str) -> str:
    """Join the `queries` that are not empty into one query string."""
    return "&".join(query for query in queries if query)


def _remove_endpoint(path: str) -> str:
    """Return `path` without a trailing endpoint, keeping the endpoint's `/v1`."""
    for endpoint in _ENDPOINTS:
        if path.endswith(endpoint):
            return path.removesuffix(endpoint.removeprefix("/v1"))
    for endpoint in _UNVERSIONED_ENDPOINTS:
        if path.endswith(endpoint):
            return path.removesuffix(endpoint)
    return path
