"""Resolves each request's policy, and probes the upstream when that is needed.

A profile is a fact about a model, so all clients share it. What a request does depends
on the time since the profile's fingerprint was last checked:

    under 1.5 s   it uses the profile
    under 2 s     it uses the profile, and starts a check in the background
    older         it waits for a check, and uses the profile if that fails
    no profile    it waits for a search

A failed probe may have been caused by its client, so its backoff is for that client's
scope alone.
"""

import re
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache, partial
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from ..apis import DIALECTS
from ..policy import Placement
from .backend import Backend, FailureKind, ModelKey, Sender
from .credentials import ProbeCredentials
from .policy_config import PolicyConfig
from .providers import is_hosted_provider
from .resolution import (
    PolicySource,
    Resolution,
    resolve_from_names,
    resolve_from_profile,
)
from .store import Backoff, Entry, Store, Topic

if TYPE_CHECKING:
    from .probing import ModelProfile, ProbeFailure

MAX_MODEL_NAME_LENGTH = 300
# A local server can be restarted with another model between two requests.
PROFILE_TTL_SECONDS = 2.0

_REFRESH_MARGIN_SECONDS = 0.5
_MAX_MEMOIZED_COUNT = 1024
_MAX_LOGGED_NAME_LENGTH = 100
# A first delay of 0 keeps a single failure, such as one failed model load, from
# affecting the next request.
_BACKOFF_BY_FAILURE_KIND = {
    FailureKind.UNAVAILABLE: Backoff(0, 60),
    FailureKind.TIMEOUT: Backoff(5, 300),
    FailureKind.UNEXPECTED_RESPONSE: Backoff(0, 60),
    FailureKind.NO_ENDPOINT: Backoff(30, 3600),
}
_ROUTES = "|".join(route for dialect in DIALECTS.values() for route in dialect.routes)
_ENDPOINT_SUFFIX = rf"((/v1)?({_ROUTES})(/render)?|/v1|(?<=:11434)/api)?/*$"


class _ProfileKey(NamedTuple):
    """The inputs of a search."""

    model_key: ModelKey
    placement: Placement


class _FailedProbe(NamedTuple):
    """The value of a `Topic.PROBE_FAILURE` entry.

    Attributes:
        credentials_hash: Identifies the headers of the probe, if it had some outside
            its scope, which may have caused the failure. None otherwise.
    """

    failure: ProbeFailure
    credentials_hash: int | None


class PolicyResolver:
    """Chooses policies for any number of upstreams. Thread-safe.

    Args:
        fit: False to use only the configuration and the URL.
        log: Called with one line for each new choice. The default logs at INFO.
        warn: Called once for each cause of a failed probe. The default is `log` if
            that is given, and otherwise logs at WARNING.
        clock: Returns monotonic seconds.
    """

    def __init__(
        self,
        *,
        fit: bool = True,
        log: Callable[[str], object] | None = None,
        warn: Callable[[str], object] | None = None,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self.store = Store(clock)
        self._fit = fit
        self._log = log or log_info
        self._warn = warn or log or log_warning
        # Both are pure functions of their arguments, so nothing invalidates them.
        memoize = lru_cache(_MAX_MEMOIZED_COUNT)
        self._get_profile_key = memoize(self._build_profile_key)
        self._get_resolution = memoize(self._build_resolution)

    def resolve_offline(
        self, model: str, api: str, policy_config: PolicyConfig, url: str = ""
    ) -> Resolution:
        """Return the policy for `model` on `api` at `url`, with no probe."""
        model = model[:MAX_MODEL_NAME_LENGTH]
        return self._get_resolution(url, model, api, policy_config, False, None, None)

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
        url = backend.url if backend else ""
        if backend is None or backend.sender is None:
            return self.resolve_offline(model, api, policy_config, url)
        model = model[:MAX_MODEL_NAME_LENGTH]
        store = self.store
        credentials = profile_entry = failure_entry = None
        key = self._get_profile_key(url, model, api, policy_config)
        if key:
            profile_entry = store.get_entry(Topic.PROFILE, key)
            if self._get_remaining_seconds(profile_entry) <= _REFRESH_MARGIN_SECONDS:
                credentials = ProbeCredentials.from_backend(backend, load_options)
                await self._refresh_profile(key, credentials, backend)
                profile_entry = store.get_entry(Topic.PROFILE, key)
                failure_key = _build_failure_key(key, credentials)
                failure_entry = store.get_entry(Topic.PROBE_FAILURE, failure_key)
        resolution = self._get_resolution(
            url, model, api, policy_config, True, profile_entry, failure_entry
        )
        if resolution.learning_key is None or not store.has_entries(Topic.LEARNED):
            return resolution
        credentials = credentials or ProbeCredentials.from_backend(backend)
        learned_key = resolution.learning_key, credentials.scope
        return store.get_value(Topic.LEARNED, learned_key) or resolution

    def invalidate_upstream(self, url: str) -> None:
        """Check every model of the upstream at `url` again before its next request.

        Call this when a request to it fails, because it may have been restarted with
        another server or model.
        """
        upstream = get_root_url(url)
        for key, entry in self.store.list_entries(Topic.PROFILE):
            if key.model_key.upstream == upstream:
                self.store.set_value(Topic.PROFILE, key, entry.value, 0)
        for failure_key, _ in self.store.list_entries(Topic.PROBE_FAILURE):
            if failure_key[0].model_key.upstream == upstream:
                self.store.remove_entry(Topic.PROBE_FAILURE, failure_key)

    def _build_profile_key(
        self, url: str, model: str, api: str, policy_config: PolicyConfig
    ) -> _ProfileKey | None:
        """Return the key of the model's profile; None if `url` must not be probed."""
        if not self._fit or policy_config.is_final or is_hosted_provider(url):
            return None
        model_key = ModelKey(get_root_url(url), model, api)
        return _ProfileKey(model_key, policy_config.policy.placement)

    def _build_resolution(
        self,
        url: str,
        model: str,
        api: str,
        policy_config: PolicyConfig,
        has_sender: bool,
        profile_entry: Entry | None,
        failure_entry: Entry | None,
    ) -> Resolution:
        key = ModelKey(get_root_url(url), model, api)
        if policy_config.is_final:  # logged at start-up
            policy, reason = policy_config.policy, policy_config.reason
            return Resolution(policy, PolicySource.OPERATOR, reason, key, policy_config)
        if profile_entry:
            resolution = resolve_from_profile(key, policy_config, profile_entry.value)
        else:
            failure = failure_entry.value.failure if failure_entry else None
            resolution = resolve_from_names(
                key, url, policy_config, failure, fit=self._fit
            )
        if url or has_sender or resolution.source is PolicySource.MODEL_NAME:
            self._log_resolution(resolution)
        return resolution

    def _log_resolution(self, resolution: Resolution) -> None:
        """Log `resolution`, unless that repeats the last line for its source."""
        model = describe_model(resolution.key)
        line = f"Policy for {model}: {resolution.policy} ({resolution.reason})"
        key = resolution.key, resolution.source
        if self.store.get_value(Topic.LOG_LINE, key) != line:
            self.store.set_value(Topic.LOG_LINE, key, line)
            self._log(line)

    def _get_remaining_seconds(self, entry: Entry | None) -> float:
        return entry.expiry_time - self.store.clock() if entry else 0

    async def _refresh_profile(
        self, key: _ProfileKey, credentials: ProbeCredentials, backend: Backend
    ) -> None:
        """Start or join a probe, and wait for it unless the profile is still valid.

        If a shared probe fails with another client's credentials, a second one runs
        with `credentials`. Each wait ends after `backend.timeout_seconds`.
        """
        sender = backend.sender
        if sender is None or sender.get_task_scope() is None:
            return
        for task_key in (key, (key, hash(credentials))):
            if self._select_probe_credentials(key, credentials) is None:
                return
            run_probe = partial(self._probe_model, sender, key, credentials, backend)
            task = self.store.probes.start_task(sender, task_key, run_probe)
            if self.store.get_value(Topic.PROFILE, key):
                return
            try:
                leader_hash = await sender.wait_for_task(task, backend.timeout_seconds)
            except TimeoutError:
                return
            if leader_hash == hash(credentials):
                return

    def _select_probe_credentials(
        self, key: _ProfileKey, credentials: ProbeCredentials
    ) -> ProbeCredentials | None:
        """Return what a probe for this client must carry; None if none is due."""
        failure_key = _build_failure_key(key, credentials)
        failed_probe = self.store.get_value(Topic.PROBE_FAILURE, failure_key)
        if failed_probe and failed_probe.credentials_hash in (None, hash(credentials)):
            return None
        profile_entry = self.store.get_entry(Topic.PROFILE, key)
        if self._get_remaining_seconds(profile_entry) > _REFRESH_MARGIN_SECONDS:
            return None
        # Another client's header, such as Origin, may have caused the failure. One
        # probe with only the headers of the scope decides that for the whole scope.
        return credentials.remove_optional_headers() if failed_probe else credentials

    async def _probe_model(
        self,
        sender: Sender,
        key: _ProfileKey,
        client_credentials: ProbeCredentials,
        backend: Backend,
    ) -> int:
        """Probe, store the outcome, and return the hash of `client_credentials`."""
        # These import the policy search and every server's module.
        from .probing import ModelProfile, probe_model
        from .servers.session import ProbeSession

        def find_profile(fingerprint: Hashable) -> Any:
            fingerprint_key = _build_fingerprint_key(key, fingerprint)
            return self.store.get_value(Topic.FINGERPRINT, fingerprint_key)

        credentials = self._select_probe_credentials(key, client_credentials)
        if credentials:  # or else another thread's probe has just ended
            previous_entry = self.store.get_entry(Topic.PROFILE, key)
            outcome = await probe_model(
                ProbeSession(sender, *key.model_key, credentials),
                key.placement,
                previous_entry.value if previous_entry else None,
                find_profile,
            )
            if isinstance(outcome, ModelProfile):
                self._store_profile(key, credentials, outcome)
            else:
                self._store_failure(key, credentials, outcome)
                if previous_entry is None:
                    self._warn_about_failure(key.model_key, outcome, backend)
        return hash(client_credentials)

    def _warn_about_failure(
        self, key: ModelKey, failure: ProbeFailure, backend: Backend
    ) -> None:
        """Warn about the first `failure` with its cause, whatever the model."""
        has_no_endpoint = failure.kind is FailureKind.NO_ENDPOINT
        if has_no_endpoint and not backend.expects_render_endpoint:
            return
        warning_key = key.upstream, failure.reason
        if not self.store.get_entry(Topic.WARNING, warning_key):
            self.store.set_value(Topic.WARNING, warning_key, True)
            self._warn(
                f"Probing {describe_model(key)} failed: {failure.reason}. The policy "
                "is a guess until a probe succeeds, so the template may drop text"
            )

    def _store_profile(
        self, key: _ProfileKey, credentials: ProbeCredentials, profile: ModelProfile
    ) -> None:
        # A server in this process cannot be restarted without the store.
        ttl_seconds = PROFILE_TTL_SECONDS if key.model_key.upstream else inf
        self.store.set_value(Topic.PROFILE, key, profile, ttl_seconds)
        fingerprint_key = _build_fingerprint_key(key, profile.fingerprint)
        self.store.set_value(Topic.FINGERPRINT, fingerprint_key, profile)
        failure_key = _build_failure_key(key, credentials)
        self.store.remove_entry(Topic.PROBE_FAILURE, failure_key)

    def _store_failure(
        self, key: _ProfileKey, credentials: ProbeCredentials, failure: ProbeFailure
    ) -> None:
        backoff = _BACKOFF_BY_FAILURE_KIND[failure.kind]
        had_endpoint = failure.server or self.store.get_entry(Topic.PROFILE, key)
        if failure.kind is FailureKind.NO_ENDPOINT and had_endpoint:
            # It may only be restarting behind a reverse proxy.
            backoff = backoff._replace(first_seconds=0)
        # A server that is starting must be probed before it gets a request. A caller
        # that has reported an accepted request also reports a failed one, which ends
        # the backoff.
        has_accepted = self.store.get_entry(Topic.ACCEPTED, key.model_key)
        if failure.kind is FailureKind.UNAVAILABLE and not has_accepted:
            backoff = Backoff(0, 0)
        credentials_hash = None
        if credentials != credentials.remove_optional_headers():
            credentials_hash = hash(credentials)
        self.store.start_backoff(
            Topic.PROBE_FAILURE,
            _build_failure_key(key, credentials),
            _FailedProbe(failure, credentials_hash),
            backoff,
        )


def _build_failure_key(key: _ProfileKey, credentials: ProbeCredentials) -> Hashable:
    return key, credentials.scope, credentials.load_options


def _build_fingerprint_key(key: _ProfileKey, fingerprint: Hashable) -> Hashable:
    return key.model_key.upstream, key.model_key.api, key.placement, fingerprint


def describe_model(key: ModelKey) -> str:
    """Return the model's name and API, escaped for a log line."""
    return f"{key.model[:_MAX_LOGGED_NAME_LENGTH]!a} on {key.api}"


def get_root_url(url: str) -> str:
    """Return the server's root, given the URL of an endpoint or an API's base URL."""
    return re.sub(_ENDPOINT_SUFFIX, "", url, count=1)


def log_info(line: str) -> None:
    """Log `line` at INFO on the package's logger."""
    import logging  # a tenth of the package's import time

    logging.getLogger("devrole_middleware").info("%s", line)


def log_warning(line: str) -> None:
    """Log `line` at WARNING, which Python prints even if logging is not configured."""
    import logging

    logging.getLogger("devrole_middleware").warning("%s", line)
