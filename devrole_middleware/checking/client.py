"""Sends generation requests to a provider, and retries transient failures."""

import asyncio
import os
import time
from email.utils import mktime_tz, parsedate_tz

import aiohttp
from aiohttp import hdrs
from msgspec import json

from ..apis import DIALECTS, Completion, Dialect, Json
from ..fitting.backend import Backend, ProbeError
from ..fitting.learning.rejections import get_effective_status
from ..fitting.learning.token_counts import (
    UnexpectedStatusError,
    parse_generation_response,
    set_output_limit,
)
from ..fitting.probes import Rejection
from ..network import get_hostname, is_http_url, split_url
from ..proxy.client import create_probe_sender
from ..proxy.upstream import Upstream

_RETRYABLE_STATUSES = (429, 502, 503, 504, 529)
_MAX_ATTEMPT_COUNT = 5
_MAX_RETRY_DELAY_SECONDS = 120
_SERVER_ERROR_DELAY_SECONDS = 0.1
_REQUEST_TIMEOUT_SECONDS = 600
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class CheckError(Exception):
    """A failure that prevents a verdict. The message may quote the provider."""


def find_key_variable(upstream: Upstream, dialect: Dialect) -> str | None:
    """Return the name of the environment variable with the key for `upstream`.

    A vendor's key is sent only to that vendor's host or to this machine.
    """
    vendor = dialect.vendor
    vendor_url = os.environ.get(f"{vendor}_BASE_URL", "").strip()
    if not is_http_url(vendor_url):
        vendor_url = f"https://api.{vendor.lower()}.com"
    vendor_hostname = get_hostname(split_url(vendor_url))
    hostname = get_hostname(split_url(upstream.base_url))
    names = ["DEVROLE_API_KEY"]
    if hostname in (vendor_hostname, *_LOOPBACK_HOSTS):
        names.append(f"{vendor}_API_KEY")
    for name in names:
        if os.environ.get(name, "").strip():
            return name
    return None


class ProviderClient:
    """A client for one model and API, with the key from the environment.

    Raises:
        CheckError: The key is not a valid header value.
    """

    def __init__(
        self,
        session: aiohttp.ClientSession,
        upstream: Upstream,
        dialect: Dialect,
        model: str,
    ) -> None:
        variable_name = find_key_variable(upstream, dialect)
        self._api_key = ""
        if variable_name:
            self._api_key = os.environ[variable_name].strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise CheckError(
                f"{variable_name} must contain only printable ASCII characters"
            )
        self.upstream = upstream
        self.api = dialect.api
        self.model = model
        self._session = session
        self._headers = DIALECTS[self.api].build_auth_headers(self._api_key)
        self._requires_max_completion_tokens = False

    def create_backend(self) -> Backend:
        """Describe this provider to the resolver."""
        url = self.upstream.get_endpoint_url(self.api)
        sender = create_probe_sender(self._session, self.upstream)
        return Backend(url, sender, self._headers.items())

    def redact_key(self, text: str) -> str:
        """Replace the API key in `text`, which may quote the provider."""
        if not self._api_key:
            return text
        return text.replace(self._api_key, "<key>")

    async def send_request(
        self, request: Json, max_tokens: int
    ) -> Completion | Rejection:
        """Send `request`, a body with no `model`, with the output limit `max_tokens`.

        Raises:
            CheckError: The response is neither a completion nor a rejection.
        """
        body = {"model": self.model} | set_output_limit(request, self.api, max_tokens)
        if self._requires_max_completion_tokens:
            body["max_completion_tokens"] = body.pop("max_tokens")
        status, response_body = await self._post_with_retries(body)
        response = self._parse_response(status, response_body)
        if isinstance(response, Completion):
            return response
        if "max_tokens" in body and "max_completion_tokens" in response.message:
            # OpenAI's reasoning models accept only that name.
            self._requires_max_completion_tokens = True
            return await self.send_request(request, max_tokens)
        return Rejection(self.redact_key(response.message))

    def _parse_response(self, status: int, body: bytes) -> Completion | Rejection:
        try:
            return parse_generation_response(self.api, status, body)
        except UnexpectedStatusError as error:
            hint = ""
            if error.status in (401, 403):
                hint = "; set DEVROLE_API_KEY to this provider's key"
            message = self.redact_key(error.backend_message)
            raise CheckError(f"{error}{hint}: {message}") from None
        except ProbeError as error:
            raise CheckError(str(error)) from None

    async def _post_with_retries(self, request: Json) -> tuple[int, bytes]:
        """Post `request`; return the status and body. A single 500 is retried."""
        had_server_error = False
        for attempt in range(1, _MAX_ATTEMPT_COUNT + 1):
            status, body, retry_after = await self._post_request(request)
            effective_status = get_effective_status(status, body)
            if effective_status == 500 and not had_server_error:
                had_server_error = True
                delay = _SERVER_ERROR_DELAY_SECONDS
            elif effective_status in _RETRYABLE_STATUSES:
                delay = _parse_retry_after(retry_after, default=2.0**attempt / 4)
            else:
                break
            if delay > _MAX_RETRY_DELAY_SECONDS or attempt == _MAX_ATTEMPT_COUNT:
                break
            await asyncio.sleep(delay)
        return status, body

    async def _post_request(self, request: Json) -> tuple[int, bytes, str]:
        """Return the response's status, body and Retry-After header."""
        url = self.upstream.build_url(DIALECTS[self.api].endpoint)
        headers = self._headers | {hdrs.CONTENT_TYPE: "application/json"}
        try:
            async with (
                asyncio.timeout(_REQUEST_TIMEOUT_SECONDS),
                self._session.post(
                    url,
                    data=json.encode(request),
                    headers=headers,
                    allow_redirects=False,
                ) as response,
            ):
                retry_after = response.headers.get(hdrs.RETRY_AFTER, "")
                return response.status, await response.read(), retry_after
        except (aiohttp.ClientError, TimeoutError) as error:
            # The error's text may quote the URL, and with it a key.
            raise CheckError(
                f"no response from {self.upstream.base_url} ({type(error).__name__})"
            ) from None


def _parse_retry_after(value: str, *, default: float) -> float:
    """Return the delay in seconds that the Retry-After header `value` requests."""
    if value.replace(".", "", 1).isdecimal():
        return float(value)
    date = parsedate_tz(value)
    if date is None:
        return default
    return max(0.0, mktime_tz(date) - time.time())
