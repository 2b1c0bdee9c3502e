"""Resolves each request's policy, probing the upstream when the cache requires it."""

import re
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from math import inf
from threading import RLock
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from ..core.dialects import DIALECTS
from ..policy import Policy
from .backend import Backend, ModelKey
from .bounded_cache import BoundedCache
from .cache import CacheEntry, EntryState, PolicyCache, SearchKey
from .credentials import ProbeCredentials
from .policy_config import PolicyConfig
from .precedence import choose_policy
from .providers import is_hosted_provider
from .resolution import PolicySource, Resolution

if TYPE_CHECKING:
    from .scheduler import ProbeScheduler

_MAX_MODEL_NAME_LENGTH = 300
_MAX_LOGGED_NAME_LENGTH = 100
_NO_CREDENTIALS = ProbeCredentials(())
_ROUTES = "|".join(route for dialect in DIALECTS.values() for route in dialect.routes)
_ENDPOINT_SUFFIX = rf"((/v1)?({_ROUTES})(/render)?|/v1|(?<=:11434)/api)?/*$"


class _Query(Struct):
    """The inputs of one resolution."""

    url: str
    model: str
    api: str
    policy_config: PolicyConfig
    has_sender: bool
    credentials: ProbeCredentials

    def get_shared_key(self) -> Hashable:
        return self.url, self.model, self.api, self.policy_config, self.has_sender

    def get_client_key(self) -> Hashable:
        return self.get_shared_key(), hash(self.credentials)

    def build_key(self) -> SearchKey:
        key = ModelKey(get_root_url(self.url), self.model, self.api)
        return SearchKey(key, self.policy_config.policy.placement)


class PolicyResolver:
    """Chooses policies for any number of upstreams. Thread-safe.

    Args:
        fit: False to use only the configuration and the URL.
        log: Called with one line for each new choice. The default logs at INFO.
        clock: Returns the time in seconds.
    """

    def __init__(
        self,
        *,
        fit: bool = True,
        log: Callable[[str], object] | None = None,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._fit = fit
        self._log = log or log_info
        self._clock = clock
        self._cache = PolicyCache(clock)
        # Keeps a resolution from being memoized after its inputs have changed.
        self._lock = RLock()
        # Each with its expiry time: by a query's shared key or client key.
        self._resolutions = BoundedCache[Hashable, tuple[Resolution, float]]()
        self._learned_policies = BoundedCache[Hashable, tuple[Policy, float]]()
        self._logged_lines = BoundedCache[Hashable, str]()

    def get_cached_resolution(
        self,
        model: str,
        api: str,
        policy_config: PolicyConfig,
        backend: Backend | None,
    ) -> Resolution | None:
        """Return the resolution that holds for every client, if one is memoized."""
        url = backend.url if backend else ""
        has_sender = backend is not None and backend.sender is not None
        memo = self._resolutions.get((url, model, api, policy_config, has_sender))
        return memo[0] if memo and self._clock() < memo[1] else None

    async def resolve_policy(
        self,
        model: str,
        api: str,
        policy_config: PolicyConfig,
        backend: Backend | None = None,
        *,
        load_options: Mapping[str, Any] | None = None,
    ) -> Resolution:
        """Return the policy for `model` on `api`, after probing `backend` if needed.

        Args:
            backend: None if the destination is unknown.
            load_options: The result of `get_load_options` for the request.
        """
        query = self._build_query(model, api, policy_config, backend, load_options)
        resolution = self._find_resolution(query)
        if resolution is None and backend:
            await self._scheduler.refresh_entry(
                query.build_key(), query.credentials, backend
            )
        return resolution or self._build_resolution(query)

    def invalidate_upstream(self, url: str) -> None:
        """Check every model of the upstream at `url` again before its next request.

        Call this when a request to it fails, because it may have been restarted with
        another server or model.
        """
        with self._lock:
            self._cache.invalidate_upstream(get_root_url(url))
            self._resolutions.clear()

    def store_learned_policy(
        self, resolution: Resolution, policy: Policy, ttl_seconds: float
    ) -> None:
        """Use `policy` in place of `resolution` while there is no render endpoint."""
        with self._lock:
            key = resolution.key, resolution.policy_config
            self._learned_policies.set_entry(key, (policy, self._clock() + ttl_seconds))
            self._resolutions.clear()

    def get_learned_policy(self, resolution: Resolution) -> Policy | None:
        """Return the unexpired learned policy for the scope of `resolution`."""
        return self._get_learned_entry(resolution.key, resolution.policy_config)[0]

    @cached_property
    def _scheduler(self) -> ProbeScheduler:
        from .scheduler import ProbeScheduler  # imports asyncio and the policy search

        return ProbeScheduler(self._cache, on_new_profile=self._clear_resolutions)

    def _clear_resolutions(self) -> None:
        with self._lock:
            self._resolutions.clear()

    def _build_query(
        self,
        model: str,
        api: str,
        policy_config: PolicyConfig,
        backend: Backend | None,
        load_options: Mapping[str, Any] | None,
    ) -> _Query:
        url = backend.url if backend else ""
        credentials = _NO_CREDENTIALS
        has_sender = False
        if backend and backend.sender:
            credentials = ProbeCredentials.from_backend(backend, load_options)
            has_sender = True
        model = model[:_MAX_MODEL_NAME_LENGTH]
        return _Query(url, model, api, policy_config, has_sender, credentials)

    def _find_resolution(self, query: _Query) -> Resolution | None:
        """Resolve `query` without I/O. Return None if it needs a probe."""
        for memo_key in (query.get_shared_key(), query.get_client_key()):
            memo = self._resolutions.get(memo_key)
            if memo and self._clock() < memo[1]:
                return memo[0]
        if self._get_cache_entry(query).state.needs_probe:
            return None
        return self._build_resolution(query)

    def _get_cache_entry(self, query: _Query) -> CacheEntry:
        is_probed = self._fit and query.has_sender and not query.policy_config.is_final
        if is_probed and not is_hosted_provider(query.url):
            return self._cache.get_entry(query.build_key(), query.credentials)
        return CacheEntry(EntryState.FRESH, None, None, inf, query.credentials)

    def _build_resolution(self, query: _Query) -> Resolution:
        """Resolve `query` from the cache as it is; memoize and log the result."""
        key = query.build_key().model_key
        with self._lock:
            entry = self._get_cache_entry(query)
            learned_policy, expiry_time = self._get_learned_entry(
                key, query.policy_config
            )
            resolution = choose_policy(
                key,
                query.url,
                query.policy_config,
                fit=self._fit,
                has_sender=query.has_sender,
                profile=entry.profile,
                failure=entry.failure,
                learned_policy=learned_policy,
            )
            memo = resolution, min(expiry_time, entry.expiry_time)
            if entry.state is EntryState.FRESH:
                self._resolutions.set_entry(query.get_shared_key(), memo)
            elif entry.state is EntryState.BACKING_OFF:
                self._resolutions.set_entry(query.get_client_key(), memo)
        if (
            query.url
            or query.has_sender
            or resolution.source is PolicySource.MODEL_NAME
        ):
            self._log_resolution(resolution)
        return resolution

    def _get_learned_entry(
        self, key: ModelKey, policy_config: PolicyConfig
    ) -> tuple[Policy | None, float]:
        entry = self._learned_policies.get((key, policy_config))
        return entry if entry and self._clock() < entry[1] else (None, inf)

    def _log_resolution(self, resolution: Resolution) -> None:
        """Log `resolution`, unless that repeats the last line for its source."""
        if resolution.source in (PolicySource.OPERATOR, PolicySource.LEARNED):
            return  # logged at start-up, and by the learner
        key = resolution.key
        line = (
            f"Policy for {key.model[:_MAX_LOGGED_NAME_LENGTH]!a} on {key.api}: "
            f"{resolution.policy} ({resolution.reason})"
        )
        if self._logged_lines.get((key, resolution.source)) != line:
            self._logged_lines.set_entry((key, resolution.source), line)
            self._log(line)


def get_root_url(url: str) -> str:
    """Return the server's root, given the URL of an endpoint or an API's base URL."""
    return re.sub(_ENDPOINT_SUFFIX, "", url, count=1)


def log_info(line: str) -> None:
    """Log `line` at INFO on the package's logger."""
    import logging  # a tenth of the package's import time

    logging.getLogger("devrole_middleware").info("%s", line)
