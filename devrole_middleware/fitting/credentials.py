"""The parts of a client's request that its probes repeat."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, Self

from msgspec import Raw, json

from ..core.records import ABSENT, DECODE_ERRORS, decode_fields
from ..request.headers import BODY_HEADERS
from ..request.parsing import ParsedRequest
from .backend import PROBE_TIMEOUT_SECONDS, Backend, Headers, HTTPRequest

_CREDENTIAL_HEADER = "auth|key|token|secret|cookie|signature|^host$"
# They describe one request's body, connection or trace.
_PER_REQUEST_HEADER = (
    "|".join(BODY_HEADERS)
    + "|content-.*|accept.*|expect|upgrade|connection|sec-websocket-.*"
    + "|.*idempotency-key|.*(request|correlation|trace)-id|trace(parent|state)"
    + "|baggage|sentry-trace|b3|x-(b3|datadog|stainless)-.*|x-codex-turn-metadata"
)
# The fields of Ollama's `api.Runner`. A change to one of them reloads the model.
_OLLAMA_RUNNER_OPTIONS = (
    "num_ctx",
    "num_batch",
    "num_gpu",
    "main_gpu",
    "use_mmap",
    "num_thread",
    "draft_num_predict",
)
_MAX_OPTION_BYTES = 100


class ProbeCredentials(NamedTuple):
    """Everything that a client contributes to a probe, besides the model name.

    Its hash therefore identifies the clients that a failed probe may affect.

    Attributes:
        headers: Any header may carry a credential, so most are repeated.
        load_options: A JSON object of the request fields that decide how the model is
            loaded. A probe with other values would make the server reload it.
    """

    headers: Headers
    query: str = ""
    load_options: bytes = b"{}"

    @classmethod
    def from_backend(
        cls, backend: Backend, load_options: Mapping[str, Any] | None = None
    ) -> Self:
        headers = [each for each in backend.headers if _should_forward_header(each[0])]
        options = json.encode(load_options) if load_options else b"{}"
        return cls(tuple(headers), backend.query, options)

    def remove_optional_headers(self) -> Self:
        """Return a copy with only the headers whose names suggest a credential."""
        headers = [each for each in self.headers if _is_credential_header(each[0])]
        return self._replace(headers=tuple(headers))

    def build_request(
        self,
        url: str,
        payload: Mapping[str, Any] | None = None,
        *,
        timeout_seconds: float = PROBE_TIMEOUT_SECONDS,
    ) -> HTTPRequest:
        """Build a POST of `payload` to `url`, or a GET if `payload` is None."""
        if self.query:
            url += ("&" if "?" in url else "?") + self.query
        if payload is None:
            return HTTPRequest("GET", url, None, self.headers, timeout_seconds)
        headers = (*self.headers, ("content-type", "application/json"))
        return HTTPRequest("POST", url, json.encode(payload), headers, timeout_seconds)


def get_load_options(request: ParsedRequest) -> dict[str, Any] | None:
    """Return the fields of `request` that decide how Ollama loads the model."""
    if request.dialect.api != "ollama":
        return None
    body = request.body
    options = decode_fields(getattr(body, "options", ABSENT))
    runner_options = {
        name: options.get(name, ABSENT) for name in _OLLAMA_RUNNER_OPTIONS
    }
    fields = {name: getattr(body, name, ABSENT) for name in ("runner", "shift")}
    return _decode_scalars(fields) | {"options": _decode_scalars(runner_options)}


def _decode_scalars(fields: Mapping[str, Raw]) -> dict[str, Any]:
    """Decode `fields`, less those that are absent or that Ollama would reject."""
    values = {}
    for name, raw_value in fields.items():
        if raw_value and len(raw_value) <= _MAX_OPTION_BYTES:
            with suppress(*DECODE_ERRORS):
                values[name] = json.decode(raw_value, type=bool | int | float | str)
    return values


@lru_cache(maxsize=256)
def _should_forward_header(name: str) -> bool:
    return not re.fullmatch(_PER_REQUEST_HEADER, name.lower())


@lru_cache(maxsize=256)
def _is_credential_header(name: str) -> bool:
    return bool(re.search(_CREDENTIAL_HEADER, name.lower()))
