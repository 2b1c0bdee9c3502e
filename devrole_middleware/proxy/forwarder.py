"""Rewrites a request, sends it to the upstream, and reports the response."""

import asyncio
from collections.abc import Mapping
from functools import lru_cache

import aiohttp
from aiohttp import hdrs, web

from ..apis import DIALECTS, Dialect
from ..body.headers import BODY_HEADERS
from ..body.records import encode_json
from ..body.values import DECODE_ERRORS, Fields, decode_fields, decode_object
from ..errors import BodyParseError, BodyTooLargeError
from ..fitting.backend import UNAVAILABLE_STATUSES, Backend
from ..fitting.resolver import get_root_url
from ..pipeline import Pipeline, ProcessedRequest
from ..request import parse_request
from .access_log import AccessLogger
from .client import create_probe_sender
from .config import ProxyConfig
from .diagnostics import Diagnostics, format_ignored_tools, parse_rejection
from .flattening import CallRestorer, ToolName, flatten_tools
from .headers import Headers
from .logs import logger
from .metrics import Metrics
from .relay import Relay, UpstreamResponse
from .upstream import Upstream


class Forwarder:
    """Forwards the requests of one worker.

    The methods return before the response's body is relayed, so a long stream does
    not keep its request in memory.
    """

    def __init__(
        self, config: ProxyConfig, session: aiohttp.ClientSession, metrics: Metrics
    ) -> None:
        self._config = config
        self._settings = settings = config.settings
        self._metrics = metrics
        self.diagnostics = Diagnostics()
        self._probe_sender = create_probe_sender(session, config.upstream)
        self._pipeline = Pipeline(
            settings,
            log=logger.info,
            warn=logger.warning,
            log_dry_runs=False,
            on_learning_event=metrics.count_learning_event,
        )
        self._access_logger = AccessLogger(config.upstream, dry_run=settings.dry_run)

    async def forward_unchanged(
        self,
        relay: Relay,
        headers: Headers,
        dialect: Dialect | None = None,
        body: bytes = b"",
    ) -> UpstreamResponse:
        """Send `body` and the unread rest of the client's body, as they are."""
        request = relay.request
        response = await relay.send_request(headers, body)
        status = response.status
        self._count_response(request, dialect, status)
        if dialect and status >= 400:
            self._metrics.count_rejection()
        is_dry_run_skip = self._settings.dry_run and dialect is not None
        if status >= 400 or is_dry_run_skip or self._config.is_verbose:
            self._access_logger.log_passthrough(status, request.method, request.path)
        return response

    async def forward_conversation(
        self, relay: Relay, headers: Headers, dialect: Dialect
    ) -> UpstreamResponse:
        """Read the client's body, rewrite it and send it."""
        request = relay.request
        settings = self._settings
        max_size = settings.max_body_size
        if (request.content_length or 0) > max_size and not settings.dry_run:
            raise BodyTooLargeError(max_size)
        body = await relay.read_body(max_size)
        body, tool_names = self._edit_request(body, headers, dialect)

        path, _, query = request.raw_path.partition("?")
        endpoint_url, probe_url = _get_urls(self._config.upstream, path, dialect.api)
        backend = Backend(
            probe_url,
            self._probe_sender,
            headers.items(),
            query,
            endpoint_url=endpoint_url,
        )
        processed = await self._pipeline.process_request(
            body, dialect, encoding=_get_encoding(headers), backend=backend
        )
        if processed is None:
            return await self.forward_unchanged(relay, headers, dialect, body)

        async def send_body(new_body: bytes | None) -> UpstreamResponse:
            if new_body is None:
                return await relay.send_request(headers, body)
            new_headers = headers.copy()
            for name in BODY_HEADERS:
                new_headers.popall(name, None)
            return await relay.send_request(new_headers, new_body)

        try:
            processed, response = await self._pipeline.send_request(
                processed, send_body
            )
        finally:
            if processed.result:
                self._metrics.count_rewrite(processed.result)
        self._count_response(request, dialect, response.status)
        # Claude Code estimates the count itself if a backend, such as Ollama, cannot.
        if response.status == 404 and request.path.endswith("/count_tokens"):
            self._access_logger.log_passthrough(404, request.method, request.path)
            return response
        await self._report_response(processed, response)
        if tool_names and response.status == 200:
            response.restorer = _create_restorer(response.source, tool_names)
        return response

    async def prefetch_policy(self, model: str, api: str, headers: Headers) -> None:
        """Probe `model` on `api`, as a request with the upstream `headers` would."""
        _, probe_url = _get_urls(self._config.upstream, DIALECTS[api].endpoint, api)
        backend = Backend(probe_url, self._probe_sender, headers.items())
        await self._pipeline.resolve_policy(model, api, backend, None)

    def invalidate_policies(
        self, request: web.BaseRequest, dialect: Dialect | None
    ) -> None:
        """Probe again before the next request, because `request` failed."""
        upstream = self._config.upstream
        url = upstream.get_endpoint_url("chat")
        if dialect:
            _, url = _get_urls(upstream, request.rel_url.raw_path, dialect.api)
        self._pipeline.resolver.invalidate_upstream(url)

    def _edit_request(
        self, body: bytes, headers: Headers, dialect: Dialect
    ) -> tuple[bytes, Mapping[str, ToolName]]:
        """Apply the edits that precede any policy, and update `headers` to match.

        Returns:
            The body, and the original of each tool name that was flattened.
        """
        config = self._config
        should_flatten = config.should_flatten_tools and dialect.api == "responses"
        if not (should_flatten or config.template_arguments):
            return body, {}
        max_size = self._settings.max_body_size
        try:
            request = parse_request(body, dialect, max_size, _get_encoding(headers))
            fields = decode_object(request.data)
            tool_names = flatten_tools(fields) if should_flatten else {}
            has_new_arguments = _add_template_arguments(
                fields, config.template_arguments
            )
        except (BodyParseError, *DECODE_ERRORS, RecursionError):
            return body, {}
        if not (tool_names or has_new_arguments):
            return body, {}
        for name in BODY_HEADERS:
            headers.popall(name, None)
        if tool_names:
            headers[hdrs.ACCEPT_ENCODING] = "identity"
        return encode_json(fields), tool_names

    def _count_response(
        self, request: web.BaseRequest, dialect: Dialect | None, status: int
    ) -> None:
        self._metrics.count_request(dialect.api if dialect else "other", status)
        if status in UNAVAILABLE_STATUSES:
            self.invalidate_policies(request, dialect)

    async def _report_response(
        self, processed: ProcessedRequest, response: UpstreamResponse
    ) -> None:
        """Log and record `processed`, if `response` or the flags call for that."""
        request = processed.request
        status = response.status
        server = processed.resolution.server
        if server and server.supports_only_function_tools:
            new_tools = self.diagnostics.record_ignored_tools(request)
            if new_tools:
                logger.warning(
                    "A request has tools that %s ignores: %s",
                    server.name,
                    format_ignored_tools(new_tools),
                )

        rejection = None
        if processed.is_rejected or status >= 400:
            self._metrics.count_rejection()
            encoding = response.source.headers.get(hdrs.CONTENT_ENCODING, "")
            body = await response.read_error_body()
            rejection = parse_rejection(status, body, encoding)
            self.diagnostics.record_rejection(rejection)

        record_path = ""
        recorder = self._config.recorder
        if rejection and recorder:
            record_path = await asyncio.to_thread(
                recorder.save_request, request.data, request.dialect.api, status
            )
        is_dry_run_rewrite = self._settings.dry_run and processed.result is not None
        if rejection or is_dry_run_rewrite or self._config.is_verbose:
            self._access_logger.log_response(
                status, processed, rejection=rejection, record_path=record_path
            )


def _add_template_arguments(body: Fields, arguments: Mapping[str, bool]) -> bool:
    """Add `arguments` to `body` unless it has any of them. Return whether it did."""
    own_arguments = decode_fields(body.get("chat_template_kwargs"))
    if not arguments or own_arguments.keys() & arguments.keys():
        return False
    body["chat_template_kwargs"] = {**arguments, **own_arguments}
    return True


def _get_encoding(headers: Headers) -> str:
    return ",".join(headers.getall(hdrs.CONTENT_ENCODING, ()))


def _create_restorer(
    response: aiohttp.ClientResponse, tool_names: Mapping[str, ToolName]
) -> CallRestorer | None:
    if response.headers.get(hdrs.CONTENT_ENCODING, "identity") != "identity":
        logger.warning(
            "Cannot restore flattened tool calls: "
            "the upstream ignored `Accept-Encoding: identity`"
        )
        return None
    is_stream = response.content_type == "text/event-stream"
    return CallRestorer(tool_names, is_stream=is_stream)


@lru_cache(maxsize=64)
def _get_urls(upstream: Upstream, path: str, api: str) -> tuple[str, str]:
    """Return the upstream's URL for `path`, and the endpoint URL that probes use.

    They differ for a route from `--paths`, whose URL does not show the server's root.
    """
    endpoint_url = str(upstream.build_url(path).with_query(None))
    if get_root_url(endpoint_url) == endpoint_url.rstrip("/"):
        return endpoint_url, upstream.get_endpoint_url(api)
    return endpoint_url, endpoint_url
