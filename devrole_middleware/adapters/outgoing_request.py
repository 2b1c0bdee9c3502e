"""Converts between an httpx2 or httpx request and what the pipeline works with."""

from types import ModuleType
from typing import Any

from ..conversion import CONVERTERS
from ..core.dialects import Dialect
from ..core.records import encode_json
from ..errors import RequestError
from ..fitting.backend import Backend, Sender
from ..request.headers import BODY_HEADERS
from .raw_headers import RawHeaders

_STALE_HEADER_NAMES = {name.encode() for name in BODY_HEADERS} - {b"content-length"}


class OutgoingRequest:
    """A request on one of our routes.

    Attributes:
        encoding: Its Content-Encoding.
        is_signed: It has an AWS signature, which covers the body.
    """

    def __init__(self, library: ModuleType, request: Any, dialect: Dialect) -> None:
        self.dialect = dialect
        self.is_signed = False
        self._library = library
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

    def create_backend(self, sender: Sender | None) -> Backend:
        """Describe the destination, to be probed with this request's credentials."""
        url = self._request.url
        path, _, query = url.raw_path.decode().partition("?")
        endpoint_url = f"{url.scheme}://{url.netloc.decode()}{path}"
        headers = RawHeaders(self._raw_headers)
        timeout_seconds = self._request.extensions.get("timeout", {}).get("read")
        return Backend(endpoint_url, sender, headers, query, timeout_seconds)

    def build_request(self, body: bytes | None) -> Any:
        """Return a copy of the request with `body`, or the original if it is None."""
        original = self._request
        if body is None:
            return original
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
            content=encode_json(CONVERTERS[self.dialect.api].build_error_body(error)),
        )
