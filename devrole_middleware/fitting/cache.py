"""The outcomes of probing: profiles, which all clients share, and failures.

A profile is a fact about a model. Its state depends on the time since its fingerprint
was last checked:

    state      age                    a request
    FRESH      under 1.5 s            uses it
    EXPIRING   under 2 s              uses it, and starts a check in the background
    STALE      older, or invalidated  waits for a check, and uses it if that fails
    MISSING                           waits for a search

A failure may have been caused by one client, so it is stored under that client's model
name and the hash of its credentials. For that client alone, the entry is BACKING_OFF
instead of any state but FRESH, and no probe is sent until the backoff ends.
"""

from collections.abc import Callable, Hashable
from enum import Enum, auto
from math import inf
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

from ..policy import Placement
from .backend import FailureKind, ModelKey
from .bounded_cache import BoundedCache
from .credentials import ProbeCredentials

if TYPE_CHECKING:
    from .probing import ModelProfile, ProbeFailure

# A local server can be restarted with another model between two requests.
CACHE_TTL_SECONDS = 2.0
_REFRESH_AFTER_SECONDS = 1.5

# The first and the longest backoff, in seconds. It doubles from 1 s after a first 0:
# a single failure, such as one failed model load, must not affect the next request.
_BACKOFF_RANGES = {
    FailureKind.UNAVAILABLE: (0.0, 4.0),
    FailureKind.TIMEOUT: (5.0, 300.0),
    FailureKind.UNEXPECTED_RESPONSE: (0.0, 60.0),
    FailureKind.NO_ENDPOINT: (30.0, 3600.0),
}

# A header whose value changes with each request would defeat the backoff. After this
# many variants of one credential have failed, probes omit the optional headers.
_MAX_HEADER_VARIANTS = 3
_HEADER_VARIANT_TTL_SECONDS = 60.0


class EntryState(Enum):
    FRESH = auto()
    EXPIRING = auto()
    STALE = auto()
    MISSING = auto()
    BACKING_OFF = auto()

    @property
    def needs_probe(self) -> bool:
        return self not in (EntryState.FRESH, EntryState.BACKING_OFF)


class SearchKey(NamedTuple):
    """The inputs of a search."""

    model_key: ModelKey
    placement: Placement


class CacheEntry(NamedTuple):
    """What one client may use for one `SearchKey`.

    Attributes:
        failure: The client's last failure, unless a check has succeeded since.
        expiry_time: The time until which `state` holds with no further probe.
        credentials: Those to send with a probe.
    """

    state: EntryState
    profile: ModelProfile | None
    failure: ProbeFailure | None
    expiry_time: float
    credentials: ProbeCredentials


class _CheckedProfile(NamedTuple):
    profile: ModelProfile
    check_time: float


class _Backoff(NamedTuple):
    failure: ProbeFailure
    delay_seconds: float
    failure_time: float


type _FailureKey = tuple[SearchKey, int]  # with the hash of the credentials


class PolicyCache:
    """Bounded and thread-safe. It stores no credentials, only their salted hashes."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = Lock()
        self._profiles = BoundedCache[SearchKey, _CheckedProfile]()
        self._profiles_by_fingerprint = BoundedCache[Hashable, "ModelProfile"]()
        self._backoffs = BoundedCache[_FailureKey, _Backoff]()
        self._header_variants = BoundedCache[_FailureKey, tuple[int, float]]()

    def get_entry(self, key: SearchKey, credentials: ProbeCredentials) -> CacheEntry:
        now = self._clock()
        with self._lock:
            profile, check_time = self._profiles.get(key) or (None, -inf)
            refresh_time = check_time + _REFRESH_AFTER_SECONDS
            if now < refresh_time:
                state = EntryState.FRESH
                return CacheEntry(state, profile, None, refresh_time, credentials)
            backoff = self._backoffs.get((key, hash(credentials)))
            if backoff is None and (
                self._get_variant_count(key, credentials) >= _MAX_HEADER_VARIANTS
            ):
                credentials = credentials.remove_optional_headers()
                backoff = self._backoffs.get((key, hash(credentials)))

        failure = None
        if backoff and backoff.failure_time >= check_time:
            failure = backoff.failure
        if backoff and now < (end_time := backoff.failure_time + backoff.delay_seconds):
            state = EntryState.BACKING_OFF
            return CacheEntry(state, profile, failure, end_time, credentials)
        if profile is None:
            state = EntryState.MISSING
        elif now < check_time + CACHE_TTL_SECONDS:
            state = EntryState.EXPIRING
        else:
            state = EntryState.STALE
        return CacheEntry(state, profile, failure, now, credentials)

    def find_profile(
        self, key: SearchKey, fingerprint: Hashable
    ) -> ModelProfile | None:
        """Return the profile of any model on the upstream with `fingerprint`."""
        return self._profiles_by_fingerprint.get(_build_shared_key(key, fingerprint))

    def store_profile(
        self, key: SearchKey, credentials: ProbeCredentials, profile: ModelProfile
    ) -> None:
        with self._lock:
            # A server in this process cannot be restarted without the cache.
            check_time = self._clock() if key.model_key.upstream else inf
            self._profiles.set_entry(key, _CheckedProfile(profile, check_time))
            shared_key = _build_shared_key(key, profile.fingerprint)
            self._profiles_by_fingerprint.set_entry(shared_key, profile)
            self._backoffs.pop((key, hash(credentials)))

    def store_failure(
        self, key: SearchKey, credentials: ProbeCredentials, failure: ProbeFailure
    ) -> None:
        """Start or double the backoff of `credentials`. The profile, if any, stays."""
        now = self._clock()
        with self._lock:
            delay_seconds, max_delay_seconds = _BACKOFF_RANGES[failure.kind]
            if failure.kind is FailureKind.NO_ENDPOINT and (
                failure.server or self._profiles.get(key)
            ):
                delay_seconds = 0.0  # it may only be restarting behind a reverse proxy
            failure_key = key, hash(credentials)
            if previous := self._backoffs.get(failure_key):
                delay_seconds = max(delay_seconds, 1.0, 2 * previous.delay_seconds)
            else:
                variant_count = self._get_variant_count(key, credentials) + 1
                expiry_time = now + _HEADER_VARIANT_TTL_SECONDS
                variant_key = _build_variant_key(key, credentials)
                self._header_variants.set_entry(
                    variant_key, (variant_count, expiry_time)
                )
            backoff = _Backoff(failure, min(delay_seconds, max_delay_seconds), now)
            self._backoffs.set_entry(failure_key, backoff)

    def invalidate_upstream(self, upstream: str) -> None:
        """Mark the profiles of `upstream` stale, and end its backoffs."""
        with self._lock:
            for key, (profile, _) in self._profiles.list_entries():
                if key.model_key.upstream == upstream:
                    self._profiles.set_entry(key, _CheckedProfile(profile, -inf))
            for cache in (self._backoffs, self._header_variants):
                for failure_key, _ in cache.list_entries():
                    if failure_key[0].model_key.upstream == upstream:
                        cache.pop(failure_key)

    def _get_variant_count(self, key: SearchKey, credentials: ProbeCredentials) -> int:
        """Count the header variants of `credentials` that have failed recently."""
        entry = self._header_variants.get(_build_variant_key(key, credentials))
        variant_count, expiry_time = entry or (0, inf)
        return variant_count if self._clock() < expiry_time else 0


def _build_variant_key(key: SearchKey, credentials: ProbeCredentials) -> _FailureKey:
    return key, hash(credentials.remove_optional_headers())


def _build_shared_key(key: SearchKey, fingerprint: Hashable) -> Hashable:
    return key.model_key.upstream, key.model_key.api, key.placement, fingerprint
