"""The parts of a client's request that its probes repeat, and the client's scope."""

import re
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple, Self

from msgspec import Raw, json

from ..body.headers import BODY_HEADERS
from ..body.values import ABSENT, DECODE_ERRORS, decode_fields
from ..request import ParsedRequest
from .backend import PROBE_TIMEOUT_SECONDS, Backend, ClientScope, Headers, HTTPRequest

_CREDENTIAL_NAME = "auth|key|token|secret"
# Portkey, LiteLLM and Helicone choose the provider by these.
_ROUTING_HEADER = (
    "host|x-portkey-(provider|config|custom-host)|x-litellm-tags"
    "|helicone-(target-url|target-provider|openai-api-base)"
)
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


class _HeaderKind(Enum):
    PER_REQUEST = auto()
    CREDENTIAL = auto()
    COOKIE = auto()
    ROUTING = auto()
    OPTIONAL = auto()


class ProbeCredentials(NamedTuple):
    """Everything that a client contributes to a probe, besides the model name.

    Attributes:
        headers: Any header may be required, so most are repeated.
        load_options: A JSON object of the request fields that decide how the model is
            loaded. A probe with other values would make the server reload it.
    """

    headers: Headers
    query: str = ""
    load_options: bytes = b"{}"
    scope: ClientScope = ClientScope()

    @classmethod
    def from_backend(
        cls, backend: Backend, load_options: Mapping[str, Any] | None = None
    ) -> Self:
        headers = []
        secrets = []
        cookies = []
        routes = []
        for name, value in backend.headers:
            kind = _classify_header(name)
            if kind is _HeaderKind.PER_REQUEST:
                continue
            headers.append((name, value))
            header = name.lower(), value
            if kind is _HeaderKind.CREDENTIAL:
                secrets.append(header)
            elif kind is _HeaderKind.COOKIE:
                cookies.append(header)
            elif kind is _HeaderKind.ROUTING:
                routes.append(header)
        if backend.query:
            for parameter in backend.query.split("&"):
                name, _, value = parameter.partition("=")
                if re.search(_CREDENTIAL_NAME, name.lower()):
                    secrets.append((name, value))
        # A CDN's cookies change often, so they count only where they must be the key.
        scope = ClientScope(
            hash(frozenset(secrets or cookies)), hash(frozenset(routes))
        )
        options = json.encode(load_options) if load_options else b"{}"
        return cls(tuple(headers), backend.query, options, backend.scope or scope)

    def remove_optional_headers(self) -> Self:
        """Return a copy with only the headers that may determine its scope."""
        headers = [
            (name, value)
            for name, value in self.headers
            if _classify_header(name) is not _HeaderKind.OPTIONAL
        ]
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
def _classify_header(name: str) -> _HeaderKind:
    name = name.lower()
    if re.fullmatch(_PER_REQUEST_HEADER, name):
        return _HeaderKind.PER_REQUEST
    if re.search(_CREDENTIAL_NAME, name):
        return _HeaderKind.CREDENTIAL
    if re.fullmatch(_ROUTING_HEADER, name):
        return _HeaderKind.ROUTING
    return _HeaderKind.COOKIE if name == "cookie" else _HeaderKind.OPTIONAL
