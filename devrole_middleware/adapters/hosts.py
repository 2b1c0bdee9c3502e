"""The middleware's host: its ASGI interface, its framework and its inference server."""

import sys
from collections.abc import Awaitable, Callable, MutableMapping
from functools import partial
from traceback import walk_stack
from typing import Any

from ..errors import ConfigError
from ..fitting.backend import Backend, HTTPRequest, HTTPResponse, RawHeaders

# The ASGI interface's types, under Starlette's names.
type Scope = MutableMapping[str, Any]
type Message = MutableMapping[str, Any]
type Receive = Callable[[], Awaitable[Message]]
type Send = Callable[[Message], Awaitable[None]]
type ASGIApp = Callable[..., Awaitable[None]]

_INHERITED_SCOPE_KEYS = ("asgi", "http_version", "server", "client", "root_path", "app")


def reject_django_setting(advice: str) -> None:
    """Raise ConfigError with `advice` if the caller is in `settings.MIDDLEWARE`.

    Django would accept the class there, and then fail at the first request.
    """
    if _is_called_by("django.", "load_middleware"):
        raise ConfigError(
            f"this class cannot be used in Django's settings.MIDDLEWARE. "
            f"Instead, {advice}"
        )


def is_built_on_first_call() -> bool:
    """Return whether Starlette is building its middleware, at the app's first call.

    A server interprets an exception from that call as "lifespan is not supported".
    """
    return _is_called_by(("starlette.", "fastapi."), "build_middleware_stack")


def detect_inference_server(app: object) -> str | None:
    """Return `vllm` or `sglang` if `app` is that server's application."""
    state = getattr(app, "state", None)
    if hasattr(state, "online_renderer"):
        return "vllm"
    if hasattr(state, "openai_serving_tokenize"):
        return "sglang"
    return None


def _is_called_by(module_prefix: str | tuple[str, ...], function_name: str) -> bool:
    return any(
        frame.f_code.co_name == function_name
        and frame.f_globals.get("__name__", "").startswith(module_prefix)
        for frame, _ in walk_stack(sys._getframe())
    )


class InProcessProbeClient:
    """Probes the vLLM or SGLang `app` directly, bypassing sockets and middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    def create_backend(self, scope: Scope) -> Backend:
        """Return a backend whose probes have the credentials of the request `scope`."""
        from ..fitting.senders import AsyncSender  # imports asyncio

        headers = RawHeaders(scope["headers"])
        return Backend("", AsyncSender(partial(self._send_request, scope)), headers)

    async def _send_request(
        self, client_scope: Scope, request: HTTPRequest
    ) -> HTTPResponse:
        import asyncio

        body = request.body or b""
        # The application may wait for a disconnect while it works. None is sent.
        request_messages = asyncio.Queue[Message]()
        request_messages.put_nowait({"type": "http.request", "body": body})
        response_messages: list[Message] = []

        async def send_message(message: Message) -> None:
            response_messages.append(message)

        scope = _build_scope(client_scope, request)
        try:
            await self._app(scope, request_messages.get, send_message)
        except Exception as error:
            # The layer that turns an exception into a 500 is outside the middleware.
            return HTTPResponse(500, type(error).__name__.encode())
        chunks = [message.get("body", b"") for message in response_messages]
        return HTTPResponse(response_messages[0]["status"], b"".join(chunks))


def _build_scope(client_scope: Scope, request: HTTPRequest) -> Scope:
    path, _, query = request.url.partition("?")
    path = client_scope.get("root_path", "") + path
    headers = [*request.headers, ("content-length", str(len(request.body or b"")))]
    scope = {
        key: client_scope[key] for key in _INHERITED_SCOPE_KEYS if key in client_scope
    }
    return scope | {
        "type": "http",
        "method": request.method,
        "scheme": "http",
        "path": path,
        "raw_path": path.encode(),
        "query_string": query.encode(),
        "headers": [
            (name.encode("latin-1"), value.encode("latin-1")) for name, value in headers
        ],
        "state": dict(client_scope.get("state", ())),
    }
