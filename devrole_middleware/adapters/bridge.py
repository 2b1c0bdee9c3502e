"""Runs a WSGI app on an ASGI server through asgiref, working around its defects."""

from collections.abc import Iterator
from contextvars import Context
from os import SEEK_END
from typing import Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ..errors import require_extra
from ..settings import Options
from .asgi import REPORT_STATE_KEY, DevRoleMiddleware
from .hosts import Message, Receive, Scope, Send
from .wsgi import REPORT_ENVIRON_KEY


def wsgi_to_asgi(app: WSGIApplication, **options: Unpack[Options]) -> DevRoleMiddleware:
    """Convert the WSGI `app` to an ASGI app behind `DevRoleMiddleware(**options)`.

    Requires the `wsgi` extra.
    """
    import asyncio  # slow to import

    with require_extra("wsgi"):
        from asgiref.sync import ThreadSensitiveContext
        from asgiref.wsgi import WsgiToAsgi

    async def serve_request(scope: Scope, receive: Receive, send: Send) -> None:
        disconnect: asyncio.Future[Message] | None = None

        async def receive_and_watch_disconnect() -> Message:
            nonlocal disconnect
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                # On some servers, `send` does not raise after a disconnect.
                disconnect = asyncio.ensure_future(receive())
            return message

        def run_app(
            environ: WSGIEnvironment, start_response: StartResponse
        ) -> Iterator[bytes]:
            _set_content_length(environ)
            if REPORT_STATE_KEY in scope.get("state", ()):
                environ[REPORT_ENVIRON_KEY] = scope["state"][REPORT_STATE_KEY]
            response = app(environ, start_response)
            try:
                for chunk in response:
                    yield chunk
                    if disconnect and disconnect.done():
                        break
            finally:
                # PEP 3333 requires this call, which asgiref omits.
                if hasattr(response, "close"):
                    response.close()

        asgi_app = WsgiToAsgi(run_app)  # type: ignore[no-untyped-call]
        try:
            # Without this context, all requests share one thread.
            async with ThreadSensitiveContext():
                await asgi_app(scope, receive_and_watch_disconnect, send)
        finally:
            if disconnect:
                disconnect.cancel()

    async def serve_in_new_context(scope: Scope, receive: Receive, send: Send) -> None:
        # On a keep-alive connection, a request inherits the previous request's context
        # variables, which refer to an executor that has shut down.
        coroutine = serve_request(scope, receive, send)
        await asyncio.create_task(coroutine, context=Context())

    return DevRoleMiddleware(serve_in_new_context, **options)


def _set_content_length(environ: WSGIEnvironment) -> None:
    """Declare the length of a chunked body, which the app would read as empty."""
    if "CONTENT_LENGTH" not in environ:
        spooled_body = environ["wsgi.input"]
        environ["CONTENT_LENGTH"] = str(spooled_body.seek(0, SEEK_END))
        spooled_body.seek(0)
        environ.pop("HTTP_TRANSFER_ENCODING", None)
