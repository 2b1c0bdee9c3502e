"""A sync and async transport for httpx2 and httpx. It imports neither library."""

from collections.abc import Awaitable, Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, Self, Unpack

from ..apis import DIALECTS, Dialect
from ..body.headers import BODY_HEADERS
from ..body.records import encode_json
from ..errors import RequestError
from ..fitting.backend import UNAVAILABLE_STATUSES, Backend, RawHeaders, Sender
from ..fitting.blocking import make_awaitable, run_blocking
from ..fitting.http_client import send_probe_with, send_probe_with_async
from ..fitting.senders import AsyncSender, BlockingSender
from ..network import RoutingTransport, get_http_library
from ..pipeline import Pipeline
from ..settings import Options, load_settings
from .response_prefix import check_for_rejection, check_for_rejection_async

_STALE_HEADER_NAMES = {name.encode() for name in BODY_HEADERS} - {b"content-length"}


class _Operations(NamedTuple):
    """The operations that block for a sync client, and suspend for an async one."""

    library: ModuleType
    send_request: Callable[[Any], Awaitable[Any]]
    read_body: Callable[[Any], Awaitable[bytes]]
    close_response: Callable[[Any], Awaitable[None]]
    check_for_rejection: Callable[[ModuleType, Any], Awaitable[bool]]
    probe_sender: Sender


class _Response:
    """The `BackendResponse` for `source`, a response of httpx2 or httpx."""

    def __init__(self, operations: _Operations, source: Any) -> None:
        self.source = source
        self.status: int = source.status_code
        self._operations = operations

    async def detect_rejection(self) -> bool:
        operations = self._operations
        return await operations.check_for_rejection(operations.library, self.source)

    async def aclose(self) -> None:
        await self._operations.close_response(self.source)


class _OutgoingRequest:
    """A request on one of our routes.

    Attributes:
        encoding: Its Content-Encoding.
        is_signed: It has an AWS signature, which covers the body.
    """

    def __init__(self, operations: _Operations, request: Any, dialect: Dialect) -> None:
        self.dialect = dialect
        self.is_signed = False
        self._operations = operations
        self._library = operations.library
        self._request = request
        self._raw_headers = request.headers.raw
        self._stale_header_names = set[bytes]()
        encodings = []
        for name, value in self._raw_headers:
            name = name.lower()
            if name in _STALE_HEADER_NAMES:
                self._stale_header_names.add(name)
                if name == b"content-encoding":
                    encodings.append(value.decode("latin-1"))
            elif name == b"authorization" and value.startswith(b"AWS4-"):
                self.is_signed = True
        self.encoding = ",".join(encodings)

    def create_backend(self) -> Backend:
        """Describe the destination, to be probed with this request's credentials."""
        probe_sender = self._operations.probe_sender
        sender = probe_sender if probe_sender.get_task_scope() is not None else None
        url = self._request.url
        path, _, query = url.raw_path.decode().partition("?")
        endpoint_url = f"{url.scheme}://{url.netloc.decode()}{path}"
        headers = RawHeaders(self._raw_headers)
        timeout_seconds = self._request.extensions.get("timeout", {}).get("read")
        return Backend(endpoint_url, sender, headers, query, timeout_seconds)

    async def send_body(self, body: bytes | None) -> _Response:
        """Send the request with `body`, or as it is if `body` is None."""
        request = self._request if body is None else self._build_request(body)
        return _Response(self._operations, await self._operations.send_request(request))

    def _build_request(self, body: bytes) -> Any:
        original = self._request
        request = self._library.Request(
            "POST",
            original.url,
            headers=original.headers,
            stream=self._library.ByteStream(body),
            extensions=original.extensions,
        )
        request.headers["Content-Length"] = str(len(body))
        for name in self._stale_header_names:
            del request.headers[name.decode()]
        return request

    def build_error_response(self, error: RequestError) -> Any:
        """Return the response for `error`, in the format of the request's API."""
        return self._library.Response(
            error.status,
            headers={"Content-Type": "application/json"},
            content=encode_json(DIALECTS[self.dialect.api].build_error_body(error)),
        )


class DevRoleTransport:
    """A transport that rewrites outgoing requests, and fits each upstream it meets.

    Args:
        inner: The transport or client that sends requests and probes. The default has
            the SDKs' connection limits, and applies the proxy and certificate
            variables of the environment.
        options: See `Options`.
    """

    def __init__(self, inner: Any = None, **options: Unpack[Options]) -> None:
        self._settings = load_settings(options)
        self._pipeline = Pipeline(self._settings)
        self._inner = inner or RoutingTransport()
        self._operations: dict[tuple[ModuleType, bool], _Operations] = {}

    def handle_request(self, request: Any) -> Any:
        """Send `request` for a sync client, and return its response."""
        return run_blocking(self._send_request(request, is_async=False))

    async def handle_async_request(self, request: Any) -> Any:
        """Send `request` for an async client, and return its response."""
        return await self._send_request(request, is_async=True)

    def close(self) -> None:
        """Close the connections of sync clients."""
        if hasattr(self._inner, "close"):
            self._inner.close()

    async def aclose(self) -> None:
        """Close the connections of async clients."""
        if hasattr(self._inner, "aclose"):
            await self._inner.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.aclose()

    async def _send_request(self, request: Any, *, is_async: bool) -> Any:
        library = get_http_library(request)
        io = self._operations.get((library, is_async))
        if io is None:
            io = self._create_operations(library, is_async=is_async)
        routes = self._settings.routes
        dialect = routes.match(request.url.path) if request.method == "POST" else None
        outgoing = _OutgoingRequest(io, request, dialect) if dialect else None
        if outgoing is None or outgoing.is_signed:
            return await io.send_request(request)

        backend = outgoing.create_backend()
        try:
            processed = await self._pipeline.process_request(
                await io.read_body(request),
                outgoing.dialect,
                encoding=outgoing.encoding,
                backend=backend,
            )
        except RequestError as error:
            return outgoing.build_error_response(error)
        if processed is None:
            return await io.send_request(request)

        try:
            _, response = await self._pipeline.send_request(
                processed, outgoing.send_body
            )
        except library.TransportError:
            self._pipeline.resolver.invalidate_upstream(backend.url)
            raise
        if response.status in UNAVAILABLE_STATUSES:
            self._pipeline.resolver.invalidate_upstream(backend.url)
        return response.source

    def _create_operations(self, library: ModuleType, *, is_async: bool) -> _Operations:
        key = (library, is_async)
        send = _get_send_function(self._inner, is_async=is_async)
        if is_async:
            operations = _Operations(
                library,
                send,
                library.Request.aread,
                library.Response.aclose,
                check_for_rejection_async,
                AsyncSender(partial(send_probe_with_async, library, send)),
            )
        else:
            operations = _Operations(
                library,
                make_awaitable(send),
                make_awaitable(library.Request.read),
                make_awaitable(library.Response.close),
                make_awaitable(check_for_rejection),
                BlockingSender(partial(send_probe_with, library, send)),
            )
        self._operations[key] = operations
        return operations


def _get_send_function(inner: Any, *, is_async: bool) -> Any:
    """Return the function that sends one request with a transport or a client."""
    method_name = "handle_async_request" if is_async else "handle_request"
    if hasattr(inner, method_name):
        return getattr(inner, method_name)
    # The outer client follows redirects, so that each new URL gets its own policy.
    return partial(inner.send, stream=True, follow_redirects=False)
