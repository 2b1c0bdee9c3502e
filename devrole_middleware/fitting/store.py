"""Everything that fitting remembers between requests.

An entry is a value and the time at which it expires. An expired entry stays readable,
because a stale profile is better than none, and the next backoff doubles the last.

    topic            key                            value
    PROFILE          model and placement            the profile that probing found
    FINGERPRINT      upstream and fingerprint       a profile, for other model names
    PROBE_FAILURE    model and client scope         why probing failed; a backoff
    LEARNED          base policy and client scope   the learned resolution
    SEARCH_FAILURE   model and client scope         why a search failed; a backoff
    SEARCH_PROGRESS  upstream and credential        expires if the backend is silent
    SEARCH_COST      upstream and credential        the times of synthetic requests
    ACCEPTED         model, and maybe a structure   the backend has accepted it
    LOG_LINE         model and source               the last line that was logged
    WARNING          upstream and cause             a failed probe has been logged

Keys contain hashes of credentials, never the credentials.
"""

from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from enum import StrEnum, auto
from math import inf
from threading import Lock
from typing import Any, NamedTuple

from .backend import Sender, Task

# Clients choose the keys. The limit is for each topic, so that a flood of failures
# cannot evict a profile or a learned policy.
_MAX_ENTRY_COUNT = 1024


class Topic(StrEnum):
    PROFILE = auto()
    FINGERPRINT = auto()
    PROBE_FAILURE = auto()
    LEARNED = auto()
    SEARCH_FAILURE = auto()
    SEARCH_PROGRESS = auto()
    SEARCH_COST = auto()
    ACCEPTED = auto()
    LOG_LINE = auto()
    WARNING = auto()


class Backoff(NamedTuple):
    """A delay that doubles with each failure. After a delay of 0, the next is 1 s."""

    first_seconds: float
    max_seconds: float


@dataclass(frozen=True, slots=True, eq=False)
class Entry:
    """A stored value. It is hashed by identity, so it is a cheap cache key."""

    value: Any
    expiry_time: float
    ttl_seconds: float


class SingleFlight[T]:
    """Runs one task at a time for each key. Thread-safe.

    Threads share tasks with threads, and coroutines with those of the same event loop.
    A thread that waited for an event loop's task would deadlock if it ran that loop.
    """

    def __init__(self) -> None:
        self._tasks: dict[Hashable, Task[T]] = {}
        self._lock = Lock()

    def start_task(
        self,
        sender: Sender,
        key: Hashable,
        function: Callable[[], Coroutine[Any, Any, T]],
    ) -> Task[T]:
        """Return the running task for `key`, or else a new one for `function()`."""
        scoped_key = sender.get_task_scope(), key

        def remove_task(finished_task: object) -> None:
            with self._lock:
                if self._tasks.get(scoped_key) is finished_task:
                    del self._tasks[scoped_key]

        with self._lock:
            task = self._tasks.get(scoped_key)
            if task is not None and not task.done():
                return task
            task = self._tasks[scoped_key] = sender.start_task(function())
        task.add_done_callback(remove_task)
        return task


class Store:
    """A thread-safe mapping that evicts each topic's least recently written entry.

    Attributes:
        clock: Returns monotonic seconds.
        probes: The running probes of render endpoints.
        searches: The running searches that follow a rejection.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.probes = SingleFlight[int]()
        self.searches = SingleFlight[Hashable]()
        self._tables = {topic: OrderedDict[Any, Entry]() for topic in Topic}
        self._lock = Lock()  # for writes only

    def has_entries(self, topic: Topic) -> bool:
        return bool(self._tables[topic])

    def get_entry(self, topic: Topic, key: Hashable) -> Entry | None:
        """Return the entry for `key`, even if it has expired."""
        return self._tables[topic].get(key)

    def get_value(self, topic: Topic, key: Hashable) -> Any:
        """Return the value for `key`; None if it is absent or has expired."""
        entry = self._tables[topic].get(key)
        if entry is None or self.clock() >= entry.expiry_time:
            return None
        return entry.value

    def set_value(
        self, topic: Topic, key: Hashable, value: object, ttl_seconds: float = inf
    ) -> None:
        table = self._tables[topic]
        with self._lock:
            table[key] = Entry(value, self.clock() + ttl_seconds, ttl_seconds)
            table.move_to_end(key)
            if len(table) > _MAX_ENTRY_COUNT:
                table.popitem(last=False)

    def start_backoff(
        self, topic: Topic, key: Hashable, failure: object, backoff: Backoff
    ) -> None:
        """Store `failure` until the next delay of `backoff` has passed."""
        seconds = backoff.first_seconds
        previous_entry = self.get_entry(topic, key)
        if previous_entry:
            seconds = max(seconds, 1.0, 2 * previous_entry.ttl_seconds)
        self.set_value(topic, key, failure, min(seconds, backoff.max_seconds))

    def remove_entry(self, topic: Topic, key: Hashable) -> None:
        with self._lock:
            self._tables[topic].pop(key, None)

    def list_entries(self, topic: Topic) -> list[tuple[Any, Entry]]:
        with self._lock:
            return list(self._tables[topic].items())
