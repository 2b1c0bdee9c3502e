"""A sync and async transport for httpx2 and httpx. It imports neither library."""

from collections.abc import Awaitable, Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, Self, Unpack

from ..errors import RequestError
from ..fitting.backend import Sender
from ..fitting.blocking import make_awaitable, run_blocking
from ..fitting.http_client import send_probe_with, send_probe_with_async
from ..fitting.learning.learner import PolicyLearner
from ..fitting.senders import AsyncSender, BlockingSender
from ..network import RoutingTransport, get_http_library
from ..pipeline import Pipeline
from ..settings import Options, load_settings
from .dry_run import add_dry_run_logging
from .outgoing_request import OutgoingRequest
from .response_prefix import check_for_rejection, check_for_rejection_async

# After one of these, the upstream may restart with a different model.
_UNAVAILABLE_STATUSES = (502, 503)


class _Operations(NamedTuple):
    """The operations that block for a sync client, and suspend for an async one."""

    send_request: Callable[[Any], Awaitable[Any]]
    read_body: Callable[[Any], Awaitable[bytes]]
    close_response: Callable[[Any], Awaitable[None]]
    check_for_rejection: Callable[[ModuleType, Any], Awaitable[bool]]
    probe_sender: Sender


class DevRoleTransport:
    """A transport that rewrites outgoing requests, and fits each upstream it meets.

    Args:
        inner: The transport or client that sends requests and probes. The default has
            the SDKs' connection limits, and applies the proxy and certificate
            variables of the environment.
        options: See `Options`.
    """

    def __init__(self, inner: Any = None, **options: Unpack[Options]) -> None:
        self._settings = add_dry_run_logging(load_settings(options))
        self._pipeline = Pipeline(self._settings)
        self._learner = PolicyLearner(self._pipeline.resolver)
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
        outgoing = OutgoingRequest(library, request, dialect) if dialect else None
        if outgoing is None or outgoing.is_signed:
            return await io.send_request(request)

        can_probe = io.probe_sender.get_task_scope() is not None
        backend = outgoing.create_backend(io.probe_sender if can_probe else None)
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

        handler = None
        if not self._settings.dry_run:
            handler = self._learner.create_retry_handler(
                processed.request, processed.resolution, backend
            )
        response = None
        try:
            response = await io.send_request(outgoing.build_request(processed.body))
            while (
                handler
                and await io.check_for_rejection(library, response)
                and (policy := await handler.learn_policy())
            ):
                await io.close_response(response)
                result = self._pipeline.rewrite_request(processed.request, policy)
                retry = outgoing.build_request(result.body if result else None)
                response = await io.send_request(retry)
        except BaseException as error:
            if response is not None:
                await io.close_response(response)
            if isinstance(error, library.TransportError):
                self._pipeline.resolver.invalidate_upstream(backend.url)
            raise
        if response.status_code in _UNAVAILABLE_STATUSES:
            self._pipeline.resolver.invalidate_upstream(backend.url)
        return response

    def _create_operations(self, library: ModuleType, *, is_async: bool) -> _Operations:
        key = (library, is_async)
        send = _get_send_function(self._inner, is_async=is_async)
        if is_async:
            operations = _Operations(
                send,
                library.Request.aread,
                library.Response.aclose,
                check_for_rejection_async,
                AsyncSender(partial(send_probe_with_async, library, send)),
            )
        else:
            operations = _Operations(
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
