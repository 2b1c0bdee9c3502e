"""Decides whether a rejected request is sent again, and under which policy.

After a rejection, a `RetryHandler` takes the first of these steps that applies:

    a policy learned meanwhile changes the request       retry under it
    no stricter policy would change the request          pass the response on
    this client or this structure is in backoff          pass the response on
    it has led a search, or two have ended since         pass the response on
    a search for the model is running                    wait for it, start over
    otherwise                                            search, start over
"""

import logging
from collections.abc import Callable, Coroutine, Hashable
from contextlib import suppress
from enum import StrEnum, auto
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from msgspec import json

from ...conversion import Completion, Json
from ...errors import RequestError
from ...policy import Policy
from ...request.parsing import ParsedRequest
from ...request.rewriting import rewrite_request
from ..backend import Backend, HTTPRequest, HTTPResponse, ModelKey, ProbeError
from ..bounded_cache import BoundedCache
from ..credentials import ProbeCredentials
from ..policy_search import list_strictest_policies
from ..probes import Rejection
from ..resolution import Resolution
from ..resolver import PolicyResolver
from ..senders import SingleFlight
from .advice import format_policy_flags
from .search import NoPolicy, search_stricter_policy
from .synthetic import build_synthetic_request
from .token_counts import parse_generation_response, set_output_limit

LEARNED_POLICY_TTL_SECONDS = 24 * 3600.0

_REQUEST_TIMEOUT_SECONDS = 60.0
_MAX_SEARCHES_PER_REJECTION = 2  # one that is already running, and the next
_INITIAL_CLIENT_BACKOFF_SECONDS = 5.0
_MAX_CLIENT_BACKOFF_SECONDS = 600.0
_BACKOFF_SECONDS_BY_REASON = {
    NoPolicy.STRUCTURE_ACCEPTED: 30.0,
    NoPolicy.NOTHING_FITS: 600.0,
    NoPolicy.NO_TOKEN_COUNTS: 600.0,
}
_MAX_LOGGED_NAME_LENGTH = 100
_MIN_OUTPUT_TOKENS_BY_API = {"responses": 16}
# These routes generate nothing, or take another kind of body.
_EXCLUDED_ROUTE_SUFFIXES = (
    *("/input_tokens", "/count_tokens", "/tokenize", "/apply-template"),
    *("/render", "/compact", "/batch"),
)


class LearningEvent(StrEnum):
    """An event that metrics count."""

    SYNTHETIC_REQUEST = auto()
    RETRY = auto()
    POLICY_LEARNED = auto()


class _Backoff(NamedTuple):
    deadline: float
    seconds: float


class PolicyLearner:
    """Learns policies from rejections, and stores them in `resolver`. Thread-safe.

    Args:
        log: Gets one line for each search that ends in a policy or in a failure. By
            default it is the `devrole_middleware` logger, at level INFO.
        on_event: Called for each `LearningEvent`.
        clock: Returns monotonic seconds.
    """

    def __init__(
        self,
        resolver: PolicyResolver,
        *,
        log: Callable[[str], object] | None = None,
        on_event: Callable[[LearningEvent], object] | None = None,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self.resolver = resolver
        self.log = log or logging.getLogger("devrole_middleware").info
        self.emit_event = on_event or (lambda _: None)
        self.searches = SingleFlight[None]()
        self._clock = clock
        self._search_counts = BoundedCache[ModelKey, int]()
        self._backoffs = BoundedCache[Hashable, _Backoff]()

    def create_retry_handler(
        self, request: ParsedRequest, resolution: Resolution, backend: Backend
    ) -> RetryHandler | None:
        """Return the handler for a rejection of `request`; None if none can teach.

        Args:
            resolution: The policy under which `request` is sent.
            backend: Its `url` is the endpoint to which `request` is sent.
        """
        if (
            not resolution.can_learn
            or resolution.policy.placement == "off"
            or backend.url.rstrip("/").endswith(_EXCLUDED_ROUTE_SUFFIXES)
        ):
            return None
        return RetryHandler(self, request, resolution, backend)

    def get_search_count(self, key: ModelKey) -> int:
        """Return the number of searches for `key` that have ended."""
        return self._search_counts.get(key) or 0

    def count_search(self, key: ModelKey) -> None:
        self._search_counts.set_entry(key, self.get_search_count(key) + 1)

    def is_in_backoff(self, key: Hashable) -> bool:
        backoff = self._backoffs.get(key)
        return backoff is not None and self._clock() < backoff.deadline

    def start_backoff(self, key: Hashable, seconds: float) -> None:
        self._backoffs.set_entry(key, _Backoff(self._clock() + seconds, seconds))

    def extend_backoff(self, key: Hashable) -> None:
        """Start a backoff for `key` that is twice as long as its previous one."""
        previous = self._backoffs.get(key)
        seconds = 2 * previous.seconds if previous else _INITIAL_CLIENT_BACKOFF_SECONDS
        self.start_backoff(key, min(seconds, _MAX_CLIENT_BACKOFF_SECONDS))

    def reset_backoff(self, key: Hashable) -> None:
        self._backoffs.pop(key)


class RetryHandler:
    """Handles the rejections of one client request."""

    def __init__(
        self,
        learner: PolicyLearner,
        request: ParsedRequest,
        resolution: Resolution,
        backend: Backend,
    ) -> None:
        self._learner = learner
        self._request = request
        self._resolution = resolution
        self._backend = backend
        assert backend.sender
        self._sender = backend.sender
        self._may_resend = True
        self._sent_policy = resolution.policy
        self._body_hashes: dict[Policy, int] = {}
        self._max_search_count = 0
        self._has_led_search = False

    async def learn_policy(self) -> Policy | None:
        """Return the policy for a retry; None to pass the rejection on."""
        self._reset_search_limit()
        sender = self._sender
        with suppress(TimeoutError):
            # Rewriting a large body several times would block the event loop.
            while search := await sender.run_computation(self._create_search):
                searches = self._learner.searches
                task = searches.start_task(sender, self._resolution.key, search)
                await sender.wait_for_task(task, self._backend.timeout_seconds)
        return await sender.run_computation(self._select_retry_policy)

    def _reset_search_limit(self) -> None:
        search_count = self._learner.get_search_count(self._resolution.key)
        self._max_search_count = search_count + _MAX_SEARCHES_PER_REJECTION

    def _can_search(self) -> bool:
        search_count = self._learner.get_search_count(self._resolution.key)
        return not self._has_led_search and search_count < self._max_search_count

    def _select_retry_policy(self) -> Policy | None:
        policy = self._get_current_policy()
        if not self._is_request_changed_by(policy):
            return None
        self._sent_policy = policy
        self._learner.emit_event(LearningEvent.RETRY)
        return policy

    def _get_current_policy(self) -> Policy:
        learned_policy = self._learner.resolver.get_learned_policy(self._resolution)
        return learned_policy or self._sent_policy

    def _is_request_changed_by(self, policy: Policy) -> bool:
        """Return whether `policy` gives another body than the one that was sent."""
        if policy == self._sent_policy:
            return False
        with suppress(RequestError):
            return self._hash_body(policy) != self._hash_body(self._sent_policy)
        return False

    def _hash_body(self, policy: Policy) -> int:
        """Return the hash of the request's body under `policy`, rewriting it once."""
        if policy not in self._body_hashes:
            result = rewrite_request(self._request, policy)
            self._body_hashes[policy] = hash(result.body if result else None)
        return self._body_hashes[policy]

    def _create_search(self) -> Callable[[], Coroutine[Any, Any, None]] | None:
        """Return the function that searches; None if no search is needed."""
        if not self._can_search():
            return None
        policy = self._get_current_policy()
        if self._is_request_changed_by(policy):
            return None
        credentials = ProbeCredentials.from_backend(self._backend)
        client_key = self._resolution.key, hash(credentials)
        if self._learner.is_in_backoff(client_key):
            return None
        strictest_policies = list_strictest_policies(
            policy,
            allow_lossy=False,
            fixed_fields=self._resolution.policy_config.explicit_fields,
        )
        if not any(map(self._is_request_changed_by, strictest_policies)):
            return None
        synthetic_request = build_synthetic_request(self._request)
        structure_key = client_key, policy, hash(json.encode(synthetic_request))
        if synthetic_request is None or self._learner.is_in_backoff(structure_key):
            return None
        return partial(
            self._run_search, synthetic_request, policy, client_key, structure_key
        )

    async def _run_search(
        self,
        synthetic_request: Json,
        policy: Policy,
        client_key: Hashable,
        structure_key: Hashable,
    ) -> None:
        """Search, and record the result. Only the leader of a flight starts this."""
        learner = self._learner
        resolution = self._resolution
        if self._get_current_policy() != policy or not self._can_search():
            return  # another search has ended meanwhile
        self._has_led_search = True
        search = search_stricter_policy(
            self._generate_completion,
            synthetic_request,
            resolution.key.api,
            policy,
            resolution.policy_config.explicit_fields,
        )
        try:
            result = await search
        except ProbeError as error:
            learner.extend_backoff(client_key)
            learner.log(f"No policy learned for {self._target}: {error}")
        else:
            learner.reset_backoff(client_key)
            self._record_result(result, structure_key)
        learner.count_search(resolution.key)

    def _record_result(
        self, result: Policy | NoPolicy, structure_key: Hashable
    ) -> None:
        learner = self._learner
        if isinstance(result, NoPolicy):
            learner.start_backoff(structure_key, _BACKOFF_SECONDS_BY_REASON[result])
            if result is not NoPolicy.STRUCTURE_ACCEPTED:
                learner.log(f"No policy learned for {self._target}: {result.value}")
            return
        learner.resolver.store_learned_policy(
            self._resolution, result, LEARNED_POLICY_TTL_SECONDS
        )
        learner.emit_event(LearningEvent.POLICY_LEARNED)
        flags = " ".join(format_policy_flags(result))
        learner.log(
            f"Learned a policy for {self._target}: {result}. "
            f"To make it permanent: {flags}"
        )

    @property
    def _target(self) -> str:
        key = self._resolution.key
        return f"{key.model[:_MAX_LOGGED_NAME_LENGTH]!a} on {key.api}"

    async def _generate_completion(self, body: Json) -> Completion | Rejection:
        while True:
            self._learner.emit_event(LearningEvent.SYNTHETIC_REQUEST)
            response = await self._sender.send_request(self._build_request(body))
            # Only the first request can get the rejected request's connection.
            may_resend, self._may_resend = self._may_resend, False
            if isinstance(response, HTTPResponse):
                api = self._resolution.key.api
                return parse_generation_response(api, *response[:2])
            if response.is_timeout or not may_resend:
                raise ProbeError(response.reason)

    def _build_request(self, body: Json) -> HTTPRequest:
        api = self._resolution.key.api
        body = set_output_limit(body, api, _MIN_OUTPUT_TOKENS_BY_API.get(api, 1))
        request = ProbeCredentials.from_backend(self._backend).build_request(
            self._backend.url,
            {"model": self._request.model} | body,
            timeout_seconds=_REQUEST_TIMEOUT_SECONDS,
        )
        # After an unhandled exception, such as a template's, uvicorn closes the
        # connection without notice, and the next request on it fails.
        return request._replace(headers=(*request.headers, ("connection", "close")))
