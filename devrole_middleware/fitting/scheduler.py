"""Decides which request runs a probe flow, which ones wait for it, and which do not."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .blocking import make_awaitable
from .cache import EntryState, PolicyCache, SearchKey
from .credentials import ProbeCredentials
from .drivers import is_on_asyncio, run_flow, run_flow_async
from .flows import Backend, ProbeFlow
from .probing import ModelProfile, probe_model
from .servers.session import ProbeSession
from .single_flight import SingleFlight

_BLOCKING_STATES = (EntryState.MISSING, EntryState.STALE)


class ProbeScheduler:
    """Keeps `cache` up to date, with one probe flow at a time for each model and API.

    A request joins a flow that is running. If that flow fails with another client's
    credentials, the request runs one with its own.

    Args:
        on_new_profile: Called after a search has changed a model's profile.
    """

    def __init__(self, cache: PolicyCache, on_new_profile: Callable[[], None]) -> None:
        self._cache = cache
        self._on_new_profile = on_new_profile
        self._flights = SingleFlight[int]()  # each returns its credentials' hash

    async def refresh_entry(
        self,
        key: SearchKey,
        credentials: ProbeCredentials,
        backend: Backend[Any],
        *,
        is_blocking: bool,
    ) -> None:
        """Probe if the entry's state requires it, and wait unless it is EXPIRING.

        The wait ends after `backend.timeout_seconds`. Under trio, do nothing.

        Args:
            is_blocking: The `send` of `backend` is synchronous, so never suspend.
        """
        if not (backend.send and (is_blocking or is_on_asyncio())):
            return
        flights = self._flights
        driver: Callable[..., Any] = run_flow if is_blocking else run_flow_async
        start_flight = flights.start_thread if is_blocking else flights.start_task
        run_flight = make_awaitable(flights.run) if is_blocking else flights.run_async
        # The flight that all clients share, then one for `credentials` alone.
        for flight_key in (key, (key, hash(credentials))):
            state = self._cache.get_entry(key, credentials).state
            run_probe = partial(
                driver, self._update_entry(key, credentials), backend.send
            )
            if state is EntryState.EXPIRING:
                start_flight(key, run_probe)
            if state not in _BLOCKING_STATES:
                return
            try:
                leader_hash = await run_flight(
                    flight_key, run_probe, backend.timeout_seconds
                )
            except TimeoutError:
                return
            if leader_hash == hash(credentials):
                return

    def _update_entry(
        self, key: SearchKey, credentials: ProbeCredentials
    ) -> ProbeFlow[int]:
        """Probe the model, store the outcome, and return the hash of `credentials`."""
        entry = self._cache.get_entry(key, credentials)
        if not entry.state.needs_probe:  # another thread's flow has just ended
            return hash(credentials)
        outcome = yield from probe_model(
            ProbeSession(*key.model_key, entry.credentials),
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
