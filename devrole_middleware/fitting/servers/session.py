"""Builds the HTTP requests for one model's probes, and classifies their responses."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

from msgspec import DecodeError, json

from ...apis import Json
from ..backend import (
    PROBE_TIMEOUT_SECONDS,
    UNAVAILABLE_STATUSES,
    FailureKind,
    HTTPResponse,
    HTTPResult,
    ProbeError,
    Sender,
    TransportFailure,
)
from ..credentials import ProbeCredentials
from ..probes import Rejection

MODEL_LOAD_TIMEOUT_SECONDS = 300.0

_JSON_ERRORS = (DecodeError, UnicodeDecodeError, RecursionError)
_REJECTION_STATUSES = (400, 422, 500)
_MISSING_ENDPOINT_STATUSES = (404, 405, 501)
_MODEL_NOT_FOUND = re.compile(
    r"^(the )?model\b.{0,400}(not found|not exist|not loaded|missing|required)",
    re.IGNORECASE,
)
_MAX_MESSAGE_LENGTH = 1000


class ServerErrorRejection(Rejection):
    """An HTTP 500: how some servers report a template's error, and any other fault."""


class EndpointNotFoundError(ProbeError):
    """The upstream is not, or is no longer, the expected type of server."""

    def __init__(self, message: str = "it has no render endpoint") -> None:
        super().__init__(message, FailureKind.NO_ENDPOINT)


@dataclass(frozen=True)
class ProbeSession:
    """The target of a series of probes, and the credentials that they carry."""

    sender: Sender
    root_url: str
    model: str
    api: str
    credentials: ProbeCredentials
    timeout_seconds: float = PROBE_TIMEOUT_SECONDS

    def bind_to_llama_swap(self, path_prefix: str, served_model: str = "") -> Self:
        """Return a copy for the server that llama-swap has at `path_prefix`."""
        # llama-swap may have to start the server again for any request.
        return replace(
            self,
            root_url=self.root_url + path_prefix,
            model=served_model or self.model,
            timeout_seconds=MODEL_LOAD_TIMEOUT_SECONDS,
        )

    async def send_unchecked(
        self, path: str, payload: Json | None = None
    ) -> HTTPResult:
        """POST `payload` with the model's name to `path`, or GET it if None."""
        request = self.credentials.build_request(
            self.root_url + path,
            None if payload is None else payload | {"model": self.model},
            timeout_seconds=self.timeout_seconds,
        )
        return await self.sender.send_request(request)

    async def send_request(
        self, path: str, payload: Json | None = None
    ) -> HTTPResponse:
        """Return a 200 or a possible rejection. Raise ProbeError for anything else."""
        return check_response(await self.send_unchecked(path, payload))

    async def has_route(self, path: str) -> bool:
        """Return whether `path` rejects an empty body, which costs no render."""
        result = await self.send_unchecked(path, {})
        raise_if_transient(result)
        return isinstance(result, HTTPResponse) and result.status in _REJECTION_STATUSES

    async def fetch_field(
        self, path: str, payload: Json | None, *field_path: str
    ) -> Any:
        """Return the field of the response at `field_path`, or else a Rejection."""
        response = await self.send_request(path, payload)
        if response.status == 200:
            return get_field(response, *field_path)
        message = parse_error_message(response)
        if response.status == 500:
            return ServerErrorRejection(message)
        return Rejection(message)


def check_response(result: HTTPResult) -> HTTPResponse:
    """Return `result` if it is a 200, or a status that a conversation can cause."""
    if isinstance(result, TransportFailure):
        kind = FailureKind.TIMEOUT if result.is_timeout else FailureKind.UNAVAILABLE
        raise ProbeError(result.reason, kind)
    status = result.status
    if status in (400, 404) and _MODEL_NOT_FOUND.search(parse_error_message(result)):
        raise ProbeError("the server has no such model")
    if status in _MISSING_ENDPOINT_STATUSES:
        raise EndpointNotFoundError
    if status in UNAVAILABLE_STATUSES:
        raise ProbeError(f"HTTP {status}", FailureKind.UNAVAILABLE)
    if status != 200 and status not in _REJECTION_STATUSES:
        raise ProbeError(f"HTTP {status}")
    return result


def raise_if_transient(result: HTTPResult) -> None:
    """Raise ProbeError unless `result` shows whether its route is available."""
    if not isinstance(result, HTTPResponse) or result.status in (429, 502, 503, 504):
        check_response(result)


def get_field(result: HTTPResult, *field_path: str) -> Any:
    """Return the JSON value at `field_path`; None unless `result` is a 200 with one."""
    if isinstance(result, TransportFailure) or result.status != 200:
        return None
    try:
        value = json.decode(result.body)
        for name in field_path:
            value = value[name]
    except (*_JSON_ERRORS, LookupError, TypeError):
        return None
    return value


def require_prompt(value: object) -> str | Rejection:
    """Return `value`, a result of `fetch_field`, if it is a prompt or a rejection."""
    if not isinstance(value, str | Rejection):
        raise EndpointNotFoundError("the response contains no prompt")
    return value


def parse_error_message(response: HTTPResponse) -> str:
    """Extract the message from an error body in any server's format."""
    try:
        value = json.decode(response.body)
        while isinstance(value, dict):
            nested = value.get("error") or value.get("message") or value.get("detail")
            if not nested:
                break
            value = nested
        message = str(value)
    except RecursionError:
        raise ProbeError("the response is nested too deeply") from None
    except _JSON_ERRORS:
        message = response.body.decode(errors="replace")
    # llama.cpp puts the template's message after an excerpt of its source.
    return message.rpartition("\nError: ")[2].strip()[:_MAX_MESSAGE_LENGTH]
