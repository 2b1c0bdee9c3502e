"""A renderer for backends that report only the number of prompt tokens.

Each request is sent twice, the second time with padding in its texts. If the count
grows by less than the padding, a text did not reach the prompt. This needs neither a
render endpoint nor a capable model.
"""

from collections.abc import Awaitable, Callable, Set
from enum import StrEnum
from re import Match
from typing import NamedTuple

from msgspec import json

from ...apis import DIALECTS, Completion, Json
from ...conversation.model import INSTRUCTION_ROLES
from ..backend import HTTPResponse, ProbeError
from ..probes import (
    DEFINITION_CODE,
    MARKER_PATTERN,
    Rejection,
    RenderResult,
    build_probe_request,
    find_markers,
)
from ..servers.session import parse_error_message
from .rejections import (
    REJECTION_STATUSES,
    extract_first_payload,
    get_effective_status,
)

# Sends a request body that has no `model`, and returns the backend's response.
type GenerateCompletion = Callable[[Json], Awaitable[Completion | Rejection]]

# The padding goes between words, so its token count does not depend on its context.
_PADDING = ", and then again in the same short and plain way" * 2 + " too"
_MAX_PADDED_TEXT_COUNT = 16
# Markers would make a model reason at length, so words replace them.
_TEXT_BY_ROLE_CODE = {
    "u": "Name a colour",
    "a": "Green",
    "x": "Green",
    "t": "It is sunny",
    "o": "It is sunny",
}
_INSTRUCTION_TEXT = "Be brief"


class Outcome(StrEnum):
    """What a backend did with a request. `check --json` prints these values."""

    ACCEPTED = "accepted"
    REJECTED = "refused"
    DROPPED = "silently dropped"
    UNKNOWN = "unknown"


class Measurement(NamedTuple):
    """An outcome and its explanation, which may quote the backend."""

    outcome: Outcome
    detail: str = ""


class TokenCountRenderer:
    """Finds out which texts reach the prompt. Call `calibrate_padding` first."""

    def __init__(self, api: str, generate: GenerateCompletion) -> None:
        self.api = api
        self._generate = generate
        self._padding_token_count = 0
        self._measurements: dict[bytes, Measurement] = {}

    @property
    def has_token_counts(self) -> bool:
        return self._padding_token_count > 0

    async def send_request(
        self, request: Json, padded_markers: Set[str] = frozenset()
    ) -> Completion | Rejection:
        """Send `request` with words for its markers, and padding for some of them."""

        def replace_marker(match: Match[str]) -> str:
            marker = match[0]
            text = _TEXT_BY_ROLE_CODE.get(marker[-2], _INSTRUCTION_TEXT)
            return text + (_PADDING if marker in padded_markers else "") + "."

        body = MARKER_PATTERN.sub(replace_marker, json.encode(request).decode())
        return await self._generate(json.decode(body))

    async def calibrate_padding(self, request: Json | None = None) -> Rejection | None:
        """Count the padding's tokens in one user message, or return its rejection.

        Args:
            request: Replaces the default request for that message.
        """
        request = request or build_probe_request("U", self.api)
        growth = await self._measure_growth(request, set(find_markers(request)))
        if isinstance(growth, Rejection):
            return growth
        self._padding_token_count = growth
        if self.has_token_counts:
            self._measurements[json.encode(request)] = Measurement(Outcome.ACCEPTED)
        return None

    async def measure_request(self, request: Json) -> Measurement:
        """Return the result of `classify_request`, which is called once for a body."""
        body = json.encode(request)
        if body not in self._measurements:
            self._measurements[body] = await self.classify_request(request)
        return self._measurements[body]

    async def render_requests(self, requests: list[Json]) -> list[RenderResult]:
        """Measure `requests` one at a time, for `search_policy`."""
        return [await self._render_request(request) for request in requests]

    async def _render_request(self, request: Json) -> RenderResult:
        """Return a stand-in for the prompt: the markers that are known to be in it."""
        outcome, detail = await self.measure_request(request)
        if outcome is Outcome.REJECTED:
            return Rejection(detail)
        if outcome is Outcome.DROPPED:
            return ""
        markers = find_markers(request)
        if outcome is Outcome.UNKNOWN:
            # Assume the most common fault: a late instruction is dropped.
            messages, _ = DIALECTS[self.api].to_chat(request)
            late_markers = find_markers(
                [item for item in messages[1:] if item["role"] in INSTRUCTION_ROLES]
            )
            markers = [
                marker
                for marker in markers
                if marker not in late_markers or marker[-2] == DEFINITION_CODE
            ]
        return " ".join(markers)

    async def classify_request(self, request: Json) -> Measurement:
        """Find out whether the text of each marker in `request` reaches the prompt."""
        markers = find_markers(request)
        padded_markers = _select_padded_markers(markers)
        growth = await self._measure_growth(request, padded_markers)
        if isinstance(growth, Rejection):
            return Measurement(Outcome.REJECTED, growth.message)
        if not self.has_token_counts:
            return Measurement(Outcome.UNKNOWN, "the response reports no usage")
        # A repair copies a schema into a description, and one copy is enough.
        text_count = sum(
            1 if marker[-2] == DEFINITION_CODE else markers.count(marker)
            for marker in padded_markers
        )
        expected_growth = text_count * self._padding_token_count
        if growth > expected_growth - self._padding_token_count / 2:
            return Measurement(Outcome.ACCEPTED)
        detail = f"the prompt grew by {growth} tokens, not {expected_growth}"
        return Measurement(Outcome.DROPPED, detail)

    async def _measure_growth(
        self, request: Json, padded_markers: Set[str]
    ) -> int | Rejection:
        """Return the number of prompt tokens that the padding adds to `request`."""
        response = await self.send_request(request)
        if isinstance(response, Rejection):
            return response
        padded_response = await self.send_request(request, padded_markers)
        if isinstance(padded_response, Rejection):
            raise ProbeError("a request was accepted, but rejected with longer texts")
        return padded_response.prompt_tokens - response.prompt_tokens


class UnexpectedStatusError(ProbeError):
    """The response's `status`, such as 401 or 429, says nothing about the request.

    Attributes:
        backend_message: It may quote a key, so it is not part of the error's text.
    """

    def __init__(self, status: int, backend_message: str) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status
        self.backend_message = backend_message


def set_output_limit(request: Json, api: str, max_tokens: int) -> Json:
    """Return a copy of `request` whose output limit is `max_tokens`."""
    limit_fields = DIALECTS[api].from_chat([], [], max_tokens)
    del limit_fields[DIALECTS[api].items_field]
    return request | limit_fields


def parse_generation_response(
    api: str, status: int, body: bytes
) -> Completion | Rejection:
    """Parse the response to a request that is not streamed.

    Raises:
        ProbeError: The response is neither a completion nor a rejection.
    """
    status = get_effective_status(status, body)
    if status != 200:
        message = parse_error_message(HTTPResponse(status, extract_first_payload(body)))
        if status not in REJECTION_STATUSES:
            raise UnexpectedStatusError(status, message)
        return Rejection(message or f"HTTP {status}")
    try:
        completion = DIALECTS[api].parse_completion(json.decode(body))
        return completion._replace(prompt_tokens=int(completion.prompt_tokens))
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        raise ProbeError(f"the response is not in the {api} API's format") from None


def _select_padded_markers(markers: list[str]) -> set[str]:
    """Select the texts most often dropped: the instructions, then the latest turns."""
    instruction_markers = [
        marker for marker in markers if marker[-2] not in _TEXT_BY_ROLE_CODE
    ]
    half_count = _MAX_PADDED_TEXT_COUNT // 2
    candidates = dict.fromkeys([*instruction_markers[:half_count], *reversed(markers)])
    return set(list(candidates)[:_MAX_PADDED_TEXT_COUNT])
