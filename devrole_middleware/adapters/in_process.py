"""Sends probes to the vLLM or SGLang application that the middleware wraps."""

import asyncio
from functools import partial

from ..fitting.backend import Backend, HTTPRequest, HTTPResponse
from ..fitting.senders import AsyncSender
from .asgi_types import ASGIApp, Message, Scope
from .raw_headers import RawHeaders

_INHERITED_SCOPE_KEYS = ("asgi", "http_version", "server", "client", "root_path", "app")


class InProcessProbeClient:
    """Calls `app` directly, so probes open no socket and bypass the middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    def create_backend(self, scope: Scope) -> Backend:
        """Return a backend whose probes have the credentials of the request `scope`."""
        headers = RawHeaders(scope["headers"])
        return Backend("", AsyncSender(partial(self._send_request, scope)), headers)

    async def _send_request(
        self, client_scope: Scope, request: HTTPRequest
    ) -> HTTPResponse:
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
