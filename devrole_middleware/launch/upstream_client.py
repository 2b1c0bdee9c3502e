"""Sends the launcher's own JSON requests to the upstream."""

from http import HTTPStatus

import aiohttp
from msgspec import DecodeError, json

from ..errors import ConfigError
from ..proxy.upstream import Upstream

MODEL_LOAD_TIMEOUT_SECONDS = 300.0
_REQUEST_TIMEOUT_SECONDS = 15.0


class UpstreamClient:
    """A JSON client for `upstream`. An empty `api_key` sends no credentials."""

    def __init__(
        self, session: aiohttp.ClientSession, upstream: Upstream, api_key: str
    ) -> None:
        self.base_url = upstream.base_url
        self._session = session
        self._upstream = upstream
        self._api_key = api_key

    async def fetch_json[T](
        self,
        path: str,
        response_type: type[T],
        *,
        query: str = "",
        body: object = None,
        timeout_seconds: float = _REQUEST_TIMEOUT_SECONDS,
        is_required: bool = False,
    ) -> T | None:
        """Return the response to `path`, or None if it is not a `response_type`.

        Args:
            body: The JSON body of a POST, or None for a GET.
            is_required: Raise ConfigError if the response shows that the agent's
                requests would fail too: none at all, 401, 502, 503 or 504.
        """
        headers = {"Content-Type": "application/json"}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self._upstream.build_url(path, query),
                data=None if body is None else json.encode(body),
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout_seconds),
            ) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            if not is_required:
                return None
            # The exception's text may quote the URL, whose query may hold a key.
            raise ConfigError(
                f"no response from {self.base_url} ({type(error).__name__}). Start "
                "the server, or correct --upstream. The default ports are 8080 for "
                "llama.cpp, 11434 for Ollama, 8000 for vLLM and 1234 for LM Studio."
            ) from None

        if is_required:
            self._check_status(response.status)
        if response.status != HTTPStatus.OK:
            return None
        try:
            return json.decode(content, type=response_type)
        except DecodeError, UnicodeDecodeError, RecursionError:
            return None

    async def load_model(self, path: str, body: object) -> None:
        """POST `body` to `path`, and wait while the server loads the model for it."""
        await self.fetch_json(
            path, object, body=body, timeout_seconds=MODEL_LOAD_TIMEOUT_SECONDS
        )

    def _check_status(self, status: int) -> None:
        if status == HTTPStatus.UNAUTHORIZED:
            problem = "rejected the API key" if self._api_key else "needs an API key"
            raise ConfigError(
                f"{self.base_url} {problem} (HTTP 401). Set DEVROLE_API_KEY to the "
                "upstream's key."
            )
        if HTTPStatus.BAD_GATEWAY <= status <= HTTPStatus.GATEWAY_TIMEOUT:
            raise ConfigError(
                f"{self.base_url} is unavailable (HTTP {status}). If it is still "
                "loading the model, try again when it has finished."
            )
