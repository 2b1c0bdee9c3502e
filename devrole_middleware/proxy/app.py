"""The HTTP handler: validation, internal routes, and failures."""

import aiohttp
from aiohttp import hdrs, web

from ..conversion import CONVERTERS
from ..core.dialects import Dialect
from ..core.records import encode_json
from ..errors import RequestError
from .config import ProxyConfig
from .credentials import authenticate_client, replace_credentials
from .forwarder import Forwarder
from .headers import Headers, remove_hop_by_hop_headers
from .logs import logger
from .metrics import Metrics, RequestCounts
from .relay import Relay
from .upstream import UpstreamError

_INTERNAL_PATH_PREFIX = "/_devrole/"


class Proxy:
    """The request handler of one worker."""

    def __init__(self, config: ProxyConfig, session: aiohttp.ClientSession) -> None:
        self._config = config
        self._session = session
        self._metrics = Metrics()
        self._forwarder = Forwarder(config, session, self._metrics)
        self._relays: set[Relay] = set()
        self._is_shutting_down = False

    @property
    def open_request_count(self) -> int:
        return len(self._relays)

    def get_counts(self) -> RequestCounts:
        return self._metrics.get_counts()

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
                headers = self._build_upstream_headers(request, dialect)
                if dialect and request.method == hdrs.METH_POST:
                    response = await self._forwarder.forward_conversation(
                        relay, headers, dialect
                    )
                    return await relay.send_response(
                        response, reject_external_redirect=True
                    )
                response = await self._forwarder.forward_unchanged(relay, headers)
                return await relay.send_response(
                    response, reject_external_redirect=False
                )
        except UpstreamError as error:
            return self._handle_failure(relay, dialect, error)
        except (TimeoutError, aiohttp.ClientError) as error:
            return self._handle_failure(relay, dialect, relay.convert_error(error))
        finally:
            relay.close()
            self._relays.remove(relay)

    def _build_upstream_headers(
        self, request: web.BaseRequest, dialect: Dialect | None
    ) -> Headers:
        config = self._config
        headers = remove_hop_by_hop_headers(request.headers)
        headers.popall(hdrs.HOST, None)
        headers.popall(hdrs.EXPECT, None)
        headers.add(hdrs.VIA, config.validator.via_header)
        if config.upstream_api_key is not None:
            api = dialect.api if dialect else "chat"
            replace_credentials(headers, config.upstream_api_key, api)
        return headers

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


def _build_error_response(error: RequestError, dialect: Dialect | None) -> web.Response:
    converter = CONVERTERS[dialect.api if dialect else "chat"]
    body = encode_json(converter.build_error_body(error))
    return web.Response(status=error.status, body=body, content_type="application/json")
