"""The destination of a request, and the HTTP messages of its probes."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

PROBE_TIMEOUT_SECONDS = 10.0
MAX_RESPONSE_BYTES = 16 << 20
# After one of these, the upstream may come back with another server or model.
UNAVAILABLE_STATUSES = (502, 503)
_MAX_CONCURRENT_REQUESTS = 4

type Headers = tuple[tuple[str, str], ...]


class HTTPRequest(NamedTuple):
    """One request. `body` is JSON, or None for a GET."""

    method: str
    url: str
    body: bytes | None = None
    headers: Headers = ()
    timeout_seconds: float = PROBE_TIMEOUT_SECONDS


class HTTPResponse(NamedTuple):
    """A response with its decompressed body and the value of its `Server` header."""

    status: int
    body: bytes
    server: str = ""


class TransportFailure(NamedTuple):
    """The result of a request that got no response. `reason` quotes no header."""

    reason: str
    is_timeout: bool = False


type HTTPResult = HTTPResponse | TransportFailure
type Task[T] = asyncio.Task[T] | Future[T]


class Sender(ABC):
    """Wraps a function that sends one request and follows no redirect.

    The function may be called after the client's request has completed.
    """

    async def send_request(self, request: HTTPRequest) -> HTTPResult:
        """Return the response to `request`, or the failure that prevented one."""
        try:
            return await self._fetch_response(request)
        except Exception as error:
            # The error's text may quote a URL that holds a key. httpx's timeout errors
            # do not derive from TimeoutError.
            error_name = type(error).__name__
            if isinstance(error, TimeoutError) or "Timeout" in error_name:
                return TransportFailure("the request timed out", is_timeout=True)
            return TransportFailure(f"the connection failed with {error_name}")

    async def gather[T](self, coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        """Run `coroutines`, four at a time, and return their results in order.

        The first exception is raised, and no further coroutine starts after it, so an
        unresponsive server costs one timeout.
        """
        if len(coroutines) == 1:
            return [await coroutines[0]]
        pending = deque(enumerate(coroutines))
        results: dict[int, T] = {}
        errors: list[Exception] = []

        async def run_worker() -> None:
            while not errors:
                try:
                    index, coroutine = pending.popleft()
                except IndexError:
                    return
                try:
                    results[index] = await coroutine
                except Exception as error:
                    errors.append(error)

        worker_count = min(len(coroutines), _MAX_CONCURRENT_REQUESTS)
        workers = [self.start_task(run_worker()) for _ in range(worker_count)]
        try:
            for worker in workers:
                await self.wait_for_task(worker)
        finally:
            while pending:
                pending.pop()[1].close()
        if errors:
            raise errors[0]
        return [results[index] for index in range(len(coroutines))]

    @abstractmethod
    def get_task_scope(self) -> Hashable | None:
        """Identify the callers that can wait for each other's tasks.

        Returns:
            None if tasks cannot run, which is so under trio.
        """

    @abstractmethod
    def start_task[T](self, coroutine: Coroutine[Any, Any, T]) -> Task[T]:
        """Run `coroutine` in the background."""

    @abstractmethod
    async def wait_for_task[T](
        self, task: Task[T], timeout_seconds: float | None = None
    ) -> T:
        """Return the result of `task`, which continues if the caller is cancelled.

        Raises:
            TimeoutError: `timeout_seconds` have passed. The task continues.
        """

    @abstractmethod
    async def run_computation[T](self, function: Callable[[], T]) -> T:
        """Call the CPU-bound `function` without blocking an event loop."""

    @abstractmethod
    async def _fetch_response(self, request: HTTPRequest) -> HTTPResponse: ...


class ClientScope(NamedTuple):
    """Identifies the clients that share a learned policy and a backoff.

    Attributes:
        credential: The hash of the headers and query parameters that are named like a
            credential, or of the cookies if there are none.
        route: The hash of the headers by which known gateways choose a provider.
    """

    credential: int = 0
    route: int = 0


class Backend(Struct, frozen=True):
    """The destination of one client request, and the means to probe it.

    Attributes:
        url: The request's endpoint URL or the backend's base URL, with no query and
            no userinfo. Empty for the application that the middleware wraps.
        sender: None if the backend must not be probed.
        headers: The client's headers, or the operator's credentials. They are not
            read on a cache hit, and may be iterated more than once.
        query: The raw query string that probes repeat. It may hold a credential.
        timeout_seconds: The longest that the request waits for a search, which then
            continues in the background. None for no limit.
        endpoint_url: The URL of the request itself, if `url` is not that.
        model: The backend's name for the model, if the request has another.
        expects_render_endpoint: The operator has named this backend only to have it
            probed, so the lack of a render endpoint is a failure.
        scope: Replaces the scope that `headers` and `query` give.
    """

    url: str
    sender: Sender | None
    headers: Iterable[tuple[str, str]] = ()
    query: str = ""
    timeout_seconds: float | None = None
    endpoint_url: str = ""
    model: str = ""
    expects_render_endpoint: bool = False
    scope: ClientScope | None = None


class RawHeaders(Struct):
    """The headers of an ASGI scope or an httpx request, for `Backend.headers`.

    They are decoded on iteration, because most requests cause no probe.
    """

    pairs: Iterable[tuple[bytes, bytes]]

    def __iter__(self) -> Iterator[tuple[str, str]]:
        for name, value in self.pairs:
            yield name.decode("latin-1").lower(), value.decode("latin-1")


class ModelKey(NamedTuple):
    """The scope of a policy. `upstream` is the server's root URL."""

    upstream: str
    model: str
    api: str


class FailureKind(Enum):
    """The class of a `ProbeError`, which selects its backoff schedule."""

    UNAVAILABLE = auto()  # no connection, or HTTP 502 or 503
    TIMEOUT = auto()
    UNEXPECTED_RESPONSE = auto()
    NO_ENDPOINT = auto()


class ProbeError(Exception):
    """A probe failed for a reason that its conversation cannot explain.

    The message quotes neither the server nor the client, so it is safe to log.
    """

    def __init__(
        self, message: str, kind: FailureKind = FailureKind.UNEXPECTED_RESPONSE
    ) -> None:
        super().__init__(message)
        self.kind = kind
