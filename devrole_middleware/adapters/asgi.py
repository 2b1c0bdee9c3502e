"""The ASGI middleware. It replaces request bodies, and never reads a response."""

from io import BytesIO
from typing import Unpack

from ..apis import Dialect
from ..body.headers import BODY_HEADERS, parse_content_length
from ..body.records import encode_json
from ..errors import BodyTooLargeError, ConfigError, RequestError
from ..pipeline import BackendSource, Pipeline
from ..settings import Options, load_settings
from .hosts import (
    ASGIApp,
    InProcessProbeClient,
    Message,
    Receive,
    Scope,
    Send,
    detect_inference_server,
    is_built_on_first_call,
    reject_django_setting,
)

POLICY_STATE_KEY = "devrole_policy"
REPORT_STATE_KEY = "devrole_report"

_BODY_HEADER_NAMES = frozenset(name.encode() for name in BODY_HEADERS)


class DevRoleMiddleware:
    """ASGI middleware that rewrites chat, Responses, Messages and Ollama requests.

    An outer layer may set `scope["state"]["devrole_policy"]` to override the policy.
    The app finds the `Report`, or None, in `scope["state"]["devrole_report"]`.

    Args:
        app: The ASGI application to wrap.
        options: See `Options`.
    """

    def __init__(self, app: ASGIApp, **options: Unpack[Options]) -> None:
        reject_django_setting(
            "write in asgi.py: application = DevRoleMiddleware(get_asgi_application())"
        )
        self.app = app
        self._select_backend: BackendSource = None
        self._probe_client: InProcessProbeClient | None = None
        self._is_host_detected = False
        self._config_error: Exception | None = None
        try:
            self._configure_pipeline(options)
        except (ConfigError, ModuleNotFoundError) as error:
            if not is_built_on_first_call():
                raise
            self._config_error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._config_error:
            return await _fail_startup(scope, receive, send, self._config_error)
        is_post = scope.get("method") == "POST"
        if not is_post and scope["type"] != "websocket":
            return await self.app(scope, receive, send)
        # Some servers include `root_path` in `path`. A duplicated prefix is harmless,
        # because routes match by suffix.
        path = scope.get("root_path", "") + scope["path"]
        dialect = self._settings.routes.match(path)
        if dialect is None:
            return await self.app(scope, receive, send)
        if not self._is_host_detected:
            self._detect_host(scope)
        state = scope.setdefault("state", {})
        state[REPORT_STATE_KEY] = None
        if not is_post:
            if dialect.supports_websocket:
                receive = self._wrap_websocket_receive(scope, dialect, receive, send)
            return await self.app(scope, receive, send)

        message = None
        try:
            other_headers, encoding = self._parse_headers(scope)
            message = await receive()
            if message.get("more_body"):
                message = await self._read_body(message, receive)
                if message.get("more_body"):
                    raise BodyTooLargeError(self._settings.max_body_size)
            if message["type"] != "http.request":
                return  # the client disconnected during the upload
            processed = await self._pipeline.process_request(
                message.get("body", b""),
                dialect,
                encoding=encoding,
                backend=self._get_backend(scope),
                policy=state.get(POLICY_STATE_KEY),
            )
        except RequestError as error:
            if self._pipeline.should_reject(error):
                return await _send_error(send, dialect, error)
            processed = None

        if processed is not None and processed.result is not None:
            state[REPORT_STATE_KEY] = processed.result.report
            if processed.body:
                message = {
                    "type": "http.request",
                    "body": processed.body,
                    "more_body": False,
                }
                length = str(len(processed.body)).encode()
                other_headers.append((b"content-length", length))
                # The scope is not copied: outer tracing layers read the route that the
                # router will write into it.
                scope["headers"] = other_headers
        unread_messages = [message] if message else []
        del message, processed  # a long response must not keep a large body in memory

        async def replay_body() -> Message:
            return unread_messages.pop() if unread_messages else await receive()

        await self.app(scope, replay_body, send)

    def _configure_pipeline(self, options: Options) -> None:
        self._settings = load_settings(options)
        self._pipeline = Pipeline(self._settings)
        if self._settings.upstream:
            from ..fitting.http_client import send_probe_async
            from ..fitting.senders import AsyncSender
            from .upstreams import create_backend_selector

            self._select_backend = create_backend_selector(
                self._settings, AsyncSender(send_probe_async)
            )

    def _detect_host(self, scope: Scope) -> None:
        """Probe the app itself if it is vLLM or SGLang, which only a request shows."""
        self._is_host_detected = True
        server_name = detect_inference_server(scope.get("app", self.app))
        if server_name is None:
            return
        import logging

        # vLLM prints only the records of its own loggers.
        logger = logging.getLogger(f"{server_name}.devrole_middleware")
        self._pipeline = Pipeline(self._settings, log=logger.info, warn=logger.warning)
        self._probe_client = InProcessProbeClient(self.app)
        for line in self._settings.describe_final_policies():
            logger.info(line)

    def _parse_headers(self, scope: Scope) -> tuple[list[tuple[bytes, bytes]], str]:
        """Return the headers that hold for a rewritten body, and Content-Encoding."""
        if type(scope["headers"]) is not list:  # ASGI allows a one-shot iterable
            scope["headers"] = list(scope["headers"])
        other_headers = []
        encoding = ""
        for header in scope["headers"]:
            name = header[0].lower()
            if name not in _BODY_HEADER_NAMES:
                other_headers.append(header)
            elif name == b"content-length":
                parse_content_length(header[1], self._settings.max_body_size)
            elif name == b"content-encoding":
                encoding += ("," if encoding else "") + header[1].decode("latin-1")
        return other_headers, encoding

    async def _read_body(self, message: Message, receive: Receive) -> Message:
        """Join `message` with its successors, until the end or `max_body_size`.

        Returns:
            The joined message, or the disconnect that interrupted the upload.
        """
        body = BytesIO()
        while message["type"] == "http.request":
            body.write(message.get("body", b""))
            more_body = message.get("more_body", False)
            if not more_body or body.tell() > self._settings.max_body_size:
                return {**message, "body": body.getvalue(), "more_body": more_body}
            message = await receive()
        return message

    def _get_backend(self, scope: Scope) -> BackendSource:
        if self._probe_client:
            return self._probe_client.create_backend(scope)
        return self._select_backend

    def _wrap_websocket_receive(
        self, scope: Scope, dialect: Dialect, receive: Receive, send: Send
    ) -> Receive:
        async def receive_frame() -> Message:
            while (message := await receive())["type"] == "websocket.receive":
                try:
                    return await self._rewrite_frame(scope, message, dialect)
                except RequestError as error:
                    await _send_error_frame(send, dialect, error)
            return message

        return receive_frame

    async def _rewrite_frame(
        self, scope: Scope, message: Message, dialect: Dialect
    ) -> Message:
        text = message.get("text")
        frame = (message.get("bytes") or b"") if text is None else text.encode()
        state = scope["state"]
        processed = await self._pipeline.process_request(
            frame,
            dialect,
            backend=self._get_backend(scope),
            policy=state.get(POLICY_STATE_KEY),
            is_frame=True,
        )
        result = processed.result if processed else None
        state[REPORT_STATE_KEY] = result.report if result else None
        if processed is None or processed.body is None:
            return message
        if text is None:
            return {**message, "bytes": processed.body}
        return {**message, "text": processed.body.decode()}


async def _fail_startup(
    scope: Scope, receive: Receive, send: Send, error: Exception
) -> None:
    if scope["type"] == "lifespan":
        await receive()
        text = f"DevRoleMiddleware: {error}"
        await send({"type": "lifespan.startup.failed", "message": text})
    raise error.with_traceback(None)


async def _send_error(send: Send, dialect: Dialect, error: RequestError) -> None:
    body = encode_json(dialect.build_error_body(error))
    headers = [
        (b"content-type", b"application/json"),
        (b"content-length", b"%d" % len(body)),
    ]
    await send(
        {"type": "http.response.start", "status": error.status, "headers": headers}
    )
    await send({"type": "http.response.body", "body": body})


async def _send_error_frame(send: Send, dialect: Dialect, error: RequestError) -> None:
    error_body = dialect.build_error_body(error)
    event = {"type": "error", "status": error.status, **error_body}
    await send({"type": "websocket.send", "text": encode_json(event).decode()})
