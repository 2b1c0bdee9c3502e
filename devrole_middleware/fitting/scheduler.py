"""Decides which request runs a probe, which ones wait for it, and which do not."""

from collections.abc import Callable
from functools import partial

from .backend import Backend, Sender
from .cache import EntryState, PolicyCache, SearchKey
from .credentials import ProbeCredentials
from .probing import ModelProfile, probe_model
from .senders import SingleFlight
from .servers.session import ProbeSession

_BLOCKING_STATES = (EntryState.MISSING, EntryState.STALE)


class ProbeScheduler:
    """Keeps `cache` up to date, with one probe at a time for each model and API.

    A request joins a probe that is running. If that probe fails with another client's
    credentials, the request runs one with its own.

    Args:
        on_new_profile: Called after a search has changed a model's profile.
    """

    def __init__(self, cache: PolicyCache, on_new_profile: Callable[[], None]) -> None:
        self._cache = cache
        self._on_new_profile = on_new_profile
        self._flights = SingleFlight[int]()  # each returns its credentials' hash

    async def refresh_entry(
        self, key: SearchKey, credentials: ProbeCredentials, backend: Backend
    ) -> None:
        """Probe if the entry's state requires it, and wait unless it is EXPIRING.

        The wait ends after `backend.timeout_seconds`. Under trio, do nothing.
        """
        sender = backend.sender
        if sender is None or sender.get_task_scope() is None:
            return
        run_probe = partial(self._update_entry, sender, key, credentials)
        # The flight that all clients share, then one for `credentials` alone.
        for flight_key in (key, (key, hash(credentials))):
            state = self._cache.get_entry(key, credentials).state
            if state is EntryState.EXPIRING:
                self._flights.start_task(sender, key, run_probe)
            if state not in _BLOCKING_STATES:
                return
            task = self._flights.start_task(sender, flight_key, run_probe)
            try:
                leader_hash = await sender.wait_for_task(task, backend.timeout_seconds)
            except TimeoutError:
                return
            if leader_hash == hash(credentials):
                return

    async def _update_entry(
        self, sender: Sender, key: SearchKey, credentials: ProbeCredentials
    ) -> int:
        """Probe the model, store the outcome, and return the hash of `credentials`."""
        entry = self._cache.get_entry(key, credentials)
        if not entry.state.needs_probe:  # another thread's probe has just ended
            return hash(credentials)
        outcome = await probe_model(
            ProbeSession(sender, *key.model_key, entry.credentials),
            key.placement,
            entry.profile,
            partial(self._cache.find_profile, key),
        )
        if isinstance(outcome, ModelProfile):
            self._cache.store_profile(key, entry.credentials, outcome)
            if outcome is not entry.profile:
                self._on_new_profile()
        else:
            self._cache.store_failure(key, entry.credentials, outcome)
        return hash(credentials)
