"""Sends one request through the ASGI or WSGI middleware, with no server."""

import asyncio
import io
import json
from dataclasses import dataclass, field
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

from devrole_middleware import DevRoleMiddleware, DevRoleWSGIMiddleware

CHAT = "/v1/chat/completions"


@dataclass
class AdapterResult:
    """What the app received, and what the client received.

    Attributes:
        body: The request body that the app read; None if the app was not called.
        report: The report that the app found in its scope or environ.
    """

    body: bytes | None = None
    headers: dict = field(default_factory=dict)
    report: object = None
    status: int = 0
    response_body: bytes = b""

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return json.loads(self.response_body)["error"]


def create_message_queue(*messages):
    queue = asyncio.Queue()
    for message in messages:
        queue.put_nowait(message)
    return queue


def send_asgi_request(
    body,
    path=CHAT,
    headers=None,
    step=None,
    method="POST",
    *,
    request_policy=None,
    **options,
):
    """Send `body` in chunks of `step` bytes through `DevRoleMiddleware(**options)`.

    Args:
        headers: Added to Content-Length. A value of None removes the header.
        request_policy: The override that an outer layer sets.
    """
    result = AdapterResult()
    step = step or len(body) or 1
    messages = (
        {
            "type": "http.request",
            "body": body[start : start + step],
            "more_body": start + step < len(body),
        }
        for start in range(0, len(body) or 1, step)
    )

    async def receive():
        return next(messages)

    async def send(message):
        result.status = message.get("status", result.status)
        result.response_body += message.get("body", b"")

    async def record_request(scope, receive, send):
        result.headers = {
            name.decode(): value.decode() for name, value in scope["headers"]
        }
        assert len(result.headers) == len(scope["headers"])
        result.report = scope.get("state", {}).get("devrole_report")
        chunks = [await receive()]
        while chunks[-1]["more_body"]:
            chunks.append(await receive())
        result.body = b"".join(chunk["body"] for chunk in chunks)
        await send({"type": "http.response.start", "status": 200})

    raw_headers = [
        (name.encode(), value.encode())
        for name, value in _build_headers(body, headers).items()
    ]
    scope = {"type": "http", "method": method, "path": path, "headers": raw_headers}
    if request_policy:
        scope["state"] = {"devrole_policy": request_policy}
    asyncio.run(DevRoleMiddleware(record_request, **options)(scope, receive, send))
    return result


def send_wsgi_request(
    body,
    path=CHAT,
    headers=None,
    step=None,
    method="POST",
    *,
    request_policy=None,
    **options,
):
    """Do as `send_asgi_request` does, through `DevRoleWSGIMiddleware`."""
    result = AdapterResult()

    class ChunkedInput(io.BytesIO):
        def read(self, size):
            return super().read(min(size, step or size))

    def record_request(environ, start_response):
        result.headers = {
            key.removeprefix("HTTP_").lower().replace("_", "-"): value
            for key, value in environ.items()
            if key.startswith(("HTTP_", "CONTENT_")) and key != "HTTP_HOST"
        }
        result.report = environ.get("devrole.report")
        result.body = b"".join(iter(lambda: environ["wsgi.input"].read(1 << 20), b""))
        start_response("200 OK", [("Content-Type", "text/plain")])
        return []

    def start_response(status, headers):
        result.status = int(status[:3])

    environ = {
        "REQUEST_METHOD": method,
        "SCRIPT_NAME": "",
        "PATH_INFO": path,
        "QUERY_STRING": "",
        "wsgi.input": ChunkedInput(body),
        "wsgi.input_terminated": True,
    }
    if request_policy:
        environ["devrole.policy"] = request_policy
    for name, value in _build_headers(body, headers).items():
        prefix = "" if name == "content-length" else "HTTP_"
        environ[prefix + name.upper().replace("-", "_")] = value
    setup_testing_defaults(environ)
    middleware = DevRoleWSGIMiddleware(_add_pep_3333_checks(record_request), **options)
    result.response_body = b"".join(middleware(environ, start_response))
    return result


def _add_pep_3333_checks(app):
    def run_validated_app(environ, start_response):
        response = validator(app)(environ, start_response)
        yield from response
        response.close()

    return run_validated_app


def _build_headers(body, overrides):
    headers = {"content-length": str(len(body)), **(overrides or {})}
    return {name: value for name, value in headers.items() if value is not None}


ADAPTERS = (send_asgi_request, send_wsgi_request)
