"""The WSGI middleware. It replaces request bodies, and never reads a response."""

from collections.abc import Iterable
from http import HTTPStatus
from io import BufferedReader, BytesIO, RawIOBase
from typing import Any, Unpack
from wsgiref.types import InputStream, StartResponse, WSGIApplication, WSGIEnvironment

from ..apis import Dialect
from ..body.headers import BODY_HEADERS, parse_content_length
from ..body.records import encode_json
from ..errors import BodyTooLargeError, RequestError
from ..fitting.blocking import run_blocking
from ..pipeline import BackendSource, Pipeline
from ..settings import Options, load_settings
from .hosts import reject_django_setting

POLICY_ENVIRON_KEY = "devrole.policy"
REPORT_ENVIRON_KEY = "devrole.report"

_BODY_HEADER_KEYS = frozenset(
    "HTTP_" + name.upper().replace("-", "_") for name in BODY_HEADERS
)
_CHUNK_BYTES = 1 << 20


class DevRoleWSGIMiddleware:
    """WSGI middleware that rewrites chat, Responses, Messages and Ollama requests.

    An outer layer may set `environ["devrole.policy"]` to override the policy. The app
    finds the `Report`, or None, in `environ["devrole.report"]`.

    Args:
        app: The WSGI application to wrap.
        options: See `Options`.
    """

    def __init__(self, app: WSGIApplication, **options: Unpack[Options]) -> None:
        reject_django_setting(
            "write in wsgi.py: "
            "application = DevRoleWSGIMiddleware(get_wsgi_application())"
        )
        self.app = app
        self._settings = load_settings(options)
        self._pipeline = Pipeline(self._settings)
        self._select_backend: BackendSource = None
        if self._settings.upstream:
            from ..fitting.http_client import send_probe
            from ..fitting.senders import BlockingSender
            from .upstreams import create_backend_selector

            self._select_backend = create_backend_selector(
                self._settings, BlockingSender(send_probe)
            )

    def __call__(
        self, environ: WSGIEnvironment, start_response: StartResponse
    ) -> Iterable[bytes]:
        if environ["REQUEST_METHOD"] != "POST":
            return self.app(environ, start_response)
        path = environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", "")
        dialect = self._settings.routes.match(path)
        if dialect is None:
            return self.app(environ, start_response)

        environ[REPORT_ENVIRON_KEY] = None
        try:
            # With neither key, the end of the body is unknown and a read could block.
            if environ.get("CONTENT_LENGTH") or environ.get("wsgi.input_terminated"):
                self._rewrite_body(environ, dialect)
        except RequestError as error:
            if self._pipeline.should_reject(error):
                return _send_error(start_response, dialect, error)
        return self.app(environ, start_response)

    def _rewrite_body(self, environ: WSGIEnvironment, dialect: Dialect) -> None:
        """Replace the body in `environ`, with its headers, and store the report."""
        processed = run_blocking(
            self._pipeline.process_request(
                _buffer_body(environ, self._settings.max_body_size),
                dialect,
                encoding=environ.get("HTTP_CONTENT_ENCODING", ""),
                backend=self._select_backend,
                policy=environ.get(POLICY_ENVIRON_KEY),
            )
        )
        if processed is None:
            return
        if processed.result:
            environ[REPORT_ENVIRON_KEY] = processed.result.report
        if processed.body is not None:
            for key in _BODY_HEADER_KEYS & environ.keys():
                del environ[key]
            environ["CONTENT_LENGTH"] = str(len(processed.body))
            environ["wsgi.input"] = BytesIO(processed.body)


def _buffer_body(environ: WSGIEnvironment, max_body_size: int) -> bytes:
    """Read the body. `wsgi.input` yields it again afterwards, even after an error."""
    content_length = environ.get("CONTENT_LENGTH")
    if content_length:
        remaining_bytes = parse_content_length(content_length.encode(), max_body_size)
        chunk_size = remaining_bytes
    else:
        remaining_bytes = max_body_size + 1
        chunk_size = _CHUNK_BYTES

    stream = environ["wsgi.input"]
    chunks = []
    has_read_failed = False
    try:
        while remaining_bytes > 0:
            chunk = stream.read(min(remaining_bytes, chunk_size))
            if not chunk:
                break
            chunks.append(chunk)
            remaining_bytes -= len(chunk)
    except OSError:
        has_read_failed = True
    body = b"".join(chunks)

    is_incomplete = has_read_failed or (content_length and remaining_bytes > 0)
    if not is_incomplete and len(body) <= max_body_size:
        environ["wsgi.input"] = BytesIO(body)
        return body
    environ["wsgi.input"] = BufferedReader(_PrefixedInput(body, stream))
    if is_incomplete:
        message = "The request body ended before its stated length."
        raise RequestError(400, "incomplete_body", message)
    raise BodyTooLargeError(max_body_size)


class _PrefixedInput(RawIOBase):
    """The bytes that were already read from `stream`, followed by the remainder."""

    def __init__(self, prefix: bytes, stream: InputStream) -> None:
        self._prefix = BytesIO(prefix)
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._prefix.read(len(buffer)) or self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _send_error(
    start_response: StartResponse, dialect: Dialect, error: RequestError
) -> list[bytes]:
    body = encode_json(dialect.build_error_body(error))
    headers = [("Content-Type", "application/json"), ("Content-Length", str(len(body)))]
    start_response(f"{error.status} {HTTPStatus(error.status).phrase}", headers)
    return [body]
