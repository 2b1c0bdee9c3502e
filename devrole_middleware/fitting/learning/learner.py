"""Decides whether a rejected request is sent again, and under which policy.

After a rejection, a `RetryHandler` takes the first of these steps that applies:

    the current policy gives a body that was not sent      retry under it
    a search is due for this client and structure          run or join it, start over
    the model's name changed the request                   retry without those changes
    the rewrite may have caused the rejection              retry with the original
    otherwise                                              pass the rejection on
"""

from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from enum import StrEnum, auto
from functools import cached_property, partial
from math import inf
from typing import NamedTuple

from msgspec import json

from ...apis import Completion, Json
from ...errors import RequestError
from ...policy import Policy
from ...request import ParsedRequest, rewrite_request
from ..backend import Backend, HTTPResponse, ProbeError, Sender, Task
from ..credentials import ProbeCredentials, get_load_options
from ..probes import Rejection
from ..resolution import Resolution
from ..resolver import PolicyResolver, describe_model
from ..store import Backoff, Topic
from .advice import format_policy_flags
from .search import NoPolicy, PolicySearch, list_strictest_policies
from .synthetic import SyntheticRequest, build_synthetic_request
from .token_counts import parse_generation_response

LEARNED_POLICY_TTL_SECONDS = 24 * 3600.0
# A rejection is held until the backend has left the search unanswered for this long.
MAX_SILENCE_SECONDS = 20.0

_REQUEST_TIMEOUT_SECONDS = 60.0
# Those of the same model and client: one that is already running, and the next.
_MAX_SEARCHES_PER_REJECTION = 2
_SEARCH_BACKOFF = Backoff(5, 600)
_ACCEPTED_STRUCTURE_BACKOFF = Backoff(30, 30)
_MAX_FRUITLESS_REQUESTS_PER_MINUTE = 100

# Extracting a structure costs more than a rewrite, so accepted requests are sampled.
# The structure of a long conversation is never repeated.
_ACCEPTANCE_SAMPLE_INTERVAL_SECONDS = 1.0
_MAX_SAMPLED_BODY_BYTES = 16 << 10
_ACCEPTANCE_TTL_SECONDS = 600.0
_EXTRA_TRIAL_COUNT_AFTER_ACCEPTANCE = 4

_ORIGINAL_POLICY = Policy("off")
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


class Retry(NamedTuple):
    """The next attempt of a rejected request.

    Attributes:
        is_fallback: No evidence supports `policy`, so unless the attempt is accepted,
            the client must get the previous response.
    """

    policy: Policy
    is_fallback: bool = False


class PolicyLearner:
    """Learns policies from rejections, and stores them for `resolver`.

    All its state is in the resolver's store, so threads may share or duplicate it.

    Args:
        log: Gets one line for each search that ends in a policy or in a failure.
        on_event: Called for each `LearningEvent`.
    """

    def __init__(
        self,
        resolver: PolicyResolver,
        log: Callable[[str], object],
        on_event: Callable[[LearningEvent], object] | None = None,
    ) -> None:
        self.resolver = resolver
        self.log = log
        self.emit_event = on_event or (lambda _: None)

    def can_learn(self, resolution: Resolution, backend: Backend) -> bool:
        """Return whether a rejection of this request could correct `resolution`."""
        url = backend.endpoint_url or backend.url
        return (
            resolution.learning_key is not None
            and backend.sender is not None
            and not url.rstrip("/").endswith(_EXCLUDED_ROUTE_SUFFIXES)
        )

    def create_retry_handler(
        self, request: ParsedRequest, resolution: Resolution, backend: Backend
    ) -> RetryHandler:
        """Return the handler for `request`, which `backend` has just rejected."""
        return RetryHandler(self, request, resolution, backend)

    def record_acceptance(self, request: ParsedRequest, resolution: Resolution) -> None:
        """Remember the structure of `request` as evidence against a later change."""
        store = self.resolver.store
        if store.get_value(Topic.ACCEPTED, resolution.key):
            return
        interval_seconds = _ACCEPTANCE_SAMPLE_INTERVAL_SECONDS
        store.set_value(Topic.ACCEPTED, resolution.key, True, interval_seconds)
        if len(request.data) > _MAX_SAMPLED_BODY_BYTES:
            return
        synthetic_request = build_synthetic_request(request)
        if synthetic_request:
            structure = _identify_structure(synthetic_request, resolution)
            store.set_value(Topic.ACCEPTED, structure, True, _ACCEPTANCE_TTL_SECONDS)


class RetryHandler:
    """Handles the rejections of one client request.

    Args:
        resolution: The policy under which `request` was first sent to `backend`.
    """

    def __init__(
        self,
        learner: PolicyLearner,
        request: ParsedRequest,
        resolution: Resolution,
        backend: Backend,
    ) -> None:
        assert backend.sender
        self._learner = learner
        self._store = learner.resolver.store
        self._request = request
        self._resolution = resolution
        self._backend = backend
        self._sender: Sender = backend.sender
        self._load_options = get_load_options(request)
        self._credentials = ProbeCredentials.from_backend(backend)
        scope = self._credentials.scope
        self._client_key = resolution.key, scope
        self._credential_key = resolution.key.upstream, scope.credential
        self._sent_policies = [resolution.policy]
        self._body_hashes: dict[Policy, int] = {}
        self._remaining_search_count = _MAX_SEARCHES_PER_REJECTION
        self._has_timed_out = False
        self._request_times: list[float] = []

    async def select_retry(self) -> Retry | None:
        """Return the next attempt after a rejection; None to pass the rejection on."""
        policy = await self.learn_policy()
        retry = Retry(policy) if policy else None
        if retry is None and not self._has_timed_out:
            retry = await self._sender.run_computation(self._find_fallback)
        if retry:
            self._sent_policies.append(retry.policy)
            self._learner.emit_event(LearningEvent.RETRY)
        return retry

    async def learn_policy(self) -> Policy | None:
        """Return a policy that gives a new body, after a search if one is due."""
        sender = self._sender
        start_time = self._store.clock()
        while True:
            resolution = await self._update_resolution()
            # Rewriting a large body several times would block an event loop.
            is_new_body = partial(self._gives_new_body, resolution.policy)
            if await sender.run_computation(is_new_body):
                return resolution.policy
            if not self._remaining_search_count:
                return None
            if not await sender.run_computation(self._is_search_due):
                self._remaining_search_count = 0
                return None
            # One search runs at a time for each credential. Concurrent ones would
            # reach the request limit before any had a result.
            task = self._store.searches.start_task(
                sender, self._credential_key, self._run_search_if_due
            )
            try:
                client_key = await self._wait_for_search(task, start_time)
            except TimeoutError:
                self._has_timed_out = True
                return None
            if client_key == self._client_key and self._remaining_search_count:
                self._remaining_search_count -= 1

    async def _update_resolution(self) -> Resolution:
        """Resolve the request's policy, which a search or a probe may have changed."""
        self._resolution = await self._learner.resolver.resolve_policy(
            self._request.model,
            self._resolution.key.api,
            self._resolution.policy_config,
            self._backend,
            load_options=self._load_options,
        )
        return self._resolution

    def _find_fallback(self) -> Retry | None:
        unnamed_policy = self._resolution.unnamed_policy
        if unnamed_policy and self._gives_new_body(unnamed_policy):
            return Retry(unnamed_policy, is_fallback=True)
        is_configured = self._resolution.policy_config.explicit_fields - {"note"}
        if is_configured or not self._gives_new_body(_ORIGINAL_POLICY):
            return None
        # If the rewritten structure is accepted, the content was the cause. The
        # original could then succeed only by losing text.
        failure = self._store.get_value(
            Topic.SEARCH_FAILURE, self._find_structure_key()
        )
        if failure is NoPolicy.STRUCTURE_ACCEPTED:
            return None
        return Retry(_ORIGINAL_POLICY, is_fallback=True)

    def _gives_new_body(self, policy: Policy) -> bool:
        """Return whether `policy` gives a body that has not been sent."""
        if policy in self._sent_policies:
            return False
        try:
            sent_hashes = [self._hash_body(sent) for sent in self._sent_policies]
            return self._hash_body(policy) not in sent_hashes
        except RequestError:
            return False

    def _hash_body(self, policy: Policy) -> int:
        """Return the hash of the request's body under `policy`, rewriting it once."""
        if policy not in self._body_hashes:
            result = rewrite_request(self._request, policy)
            self._body_hashes[policy] = hash(result.body if result else None)
        return self._body_hashes[policy]

    def _is_search_due(self) -> bool:
        """Return whether to search. The checks that read the body come last."""
        if self._resolution.learning_key is None or self._is_over_request_limit():
            return False
        if self._store.get_value(Topic.SEARCH_FAILURE, self._client_key):
            return False
        key = self._find_structure_key()
        return bool(key) and not self._store.get_value(Topic.SEARCH_FAILURE, key)

    def _find_structure_key(self) -> Hashable:
        """Return the key of this client's backoff for the request's structure.

        It is None if a search cannot reproduce the request, or could not change it.
        """
        if not (self._can_change_body() and self._synthetic_request):
            return None
        structure = _identify_structure(self._synthetic_request, self._resolution)
        return self._client_key, structure

    def _can_change_body(self) -> bool:
        """Return whether a policy that a search can find gives a new body."""
        if self._gives_new_body(_ORIGINAL_POLICY):
            return True
        fixed_fields = self._resolution.policy_config.explicit_fields
        policies = list_strictest_policies(self._resolution.policy, fixed_fields)
        return any(self._gives_new_body(policy) for policy in policies)

    @cached_property
    def _synthetic_request(self) -> SyntheticRequest | None:
        return build_synthetic_request(self._request)

    async def _wait_for_search(
        self, task: Task[Hashable], start_time: float
    ) -> Hashable:
        """Return the result of `task`, for a wait that began at `start_time`.

        Raises:
            TimeoutError: The client's timeout has passed, or the backend is silent.
        """
        store = self._store
        client_deadline = start_time + (self._backend.timeout_seconds or inf)
        while True:
            deadline = start_time + MAX_SILENCE_SECONDS
            progress = store.get_entry(Topic.SEARCH_PROGRESS, self._credential_key)
            if progress:
                deadline = max(deadline, progress.expiry_time)
            remaining_seconds = min(deadline, client_deadline) - store.clock()
            if remaining_seconds <= 0:
                raise TimeoutError
            with suppress(TimeoutError):
                return await self._sender.wait_for_task(task, remaining_seconds)

    async def _run_search_if_due(self) -> Hashable:
        """Search, unless another search has since stored a policy or a backoff.

        Returns:
            The client's key, which shows other requests whose search they awaited.
        """
        learned_key = self._resolution.learning_key, self._credentials.scope
        learned_resolution = self._store.get_value(Topic.LEARNED, learned_key)
        is_current = learned_resolution in (None, self._resolution)
        if is_current and await self._sender.run_computation(self._is_search_due):
            self._remaining_search_count = 0
            await self._run_search()
        return self._client_key

    async def _run_search(self) -> None:
        """Search, and store the learned policy or start a backoff."""
        store, resolution = self._store, self._resolution
        synthetic_request = await self._sender.run_computation(
            lambda: self._synthetic_request
        )
        assert synthetic_request
        structure = _identify_structure(synthetic_request, resolution)
        structure_key = self._client_key, structure
        was_accepted = store.get_value(Topic.ACCEPTED, structure)
        search = PolicySearch(
            self._generate_completion,
            synthetic_request,
            resolution.policy,
            resolution.policy_config.explicit_fields,
            _EXTRA_TRIAL_COUNT_AFTER_ACCEPTANCE if was_accepted else 0,
        )
        model = describe_model(resolution.key)
        topic = Topic.SEARCH_FAILURE
        try:
            result = await search.find_policy(resolution.unnamed_policy)
        except ProbeError as error:
            store.start_backoff(topic, self._client_key, str(error), _SEARCH_BACKOFF)
            self._learner.log(f"No policy learned for {model}: {error}")
            return

        store.remove_entry(topic, self._client_key)
        if result is NoPolicy.STRUCTURE_ACCEPTED:
            backoff = _ACCEPTED_STRUCTURE_BACKOFF
            store.start_backoff(topic, structure_key, result, backoff)
            store.set_value(Topic.ACCEPTED, structure, True, _ACCEPTANCE_TTL_SECONDS)
        elif isinstance(result, NoPolicy):
            store.start_backoff(topic, structure_key, result, _SEARCH_BACKOFF)
            self._learner.log(f"No policy learned for {model}: {result.value}")
        else:
            self._store_policy(resolution, result)

    def _store_policy(self, resolution: Resolution, policy: Policy) -> None:
        self._store.set_value(
            Topic.LEARNED,
            (resolution.learning_key, self._credentials.scope),
            resolution.with_learned_policy(policy),
            LEARNED_POLICY_TTL_SECONDS,
        )
        fruitless_request_times = self._get_fruitless_request_times()
        for request_time in self._request_times:
            with suppress(ValueError):  # a long search outlasts its first entries
                fruitless_request_times.remove(request_time)
        self._learner.emit_event(LearningEvent.POLICY_LEARNED)
        flags = " ".join(format_policy_flags(policy))
        self._learner.log(
            f"Learned a policy for {describe_model(resolution.key)}: {policy}. "
            f"To make it permanent: {flags}"
        )

    def _get_fruitless_request_times(self) -> deque[float]:
        """Return the times of this credential's latest requests that taught nothing.

        A request counts until its search has found a policy.
        """
        key = self._credential_key
        times: deque[float] | None = self._store.get_value(Topic.SEARCH_COST, key)
        if times is None:
            times = deque(maxlen=_MAX_FRUITLESS_REQUESTS_PER_MINUTE)
            self._store.set_value(Topic.SEARCH_COST, key, times)
        return times

    def _is_over_request_limit(self) -> bool:
        times = self._store.get_value(Topic.SEARCH_COST, self._credential_key)
        if times is None or len(times) < _MAX_FRUITLESS_REQUESTS_PER_MINUTE:
            return False
        oldest_time: float = times[0]
        return self._store.clock() < oldest_time + 60

    async def _generate_completion(self, body: Json) -> Completion | Rejection:
        """Send the synthetic `body` to the endpoint of the rejected request."""
        payload = body | {"model": self._request.model}
        if self._load_options:  # or else Ollama would load the model again
            options = self._load_options["options"] | body["options"]
            payload |= self._load_options | {"options": options}
        request = self._credentials.build_request(
            self._backend.endpoint_url or self._backend.url,
            payload,
            timeout_seconds=_REQUEST_TIMEOUT_SECONDS,
        )
        # After an unhandled exception, such as a template's, uvicorn closes the
        # connection without notice, and the next request on it fails.
        request = request._replace(headers=(*request.headers, ("connection", "close")))
        while True:
            self._count_synthetic_request()
            response = await self._sender.send_request(request)
            if isinstance(response, HTTPResponse):
                break
            # Only the first request can get the rejected request's connection.
            if response.is_timeout or len(self._request_times) > 1:
                raise ProbeError(response.reason)
        self._store.set_value(
            Topic.SEARCH_PROGRESS, self._credential_key, True, MAX_SILENCE_SECONDS
        )
        api = self._resolution.key.api
        return parse_generation_response(api, response.status, response.body)

    def _count_synthetic_request(self) -> None:
        if self._is_over_request_limit():
            raise ProbeError("too many synthetic requests have taught nothing")
        request_time = self._store.clock()
        self._request_times.append(request_time)
        self._get_fruitless_request_times().append(request_time)
        self._learner.emit_event(LearningEvent.SYNTHETIC_REQUEST)


def _identify_structure(request: SyntheticRequest, resolution: Resolution) -> Hashable:
    return resolution.key, resolution.policy, hash(json.encode(request.body))
