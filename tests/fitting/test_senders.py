"""The async and the blocking sender, and SingleFlight."""

import asyncio

import httpx
import pytest

from devrole_middleware.fitting.backend import (
    HTTPRequest,
    HTTPResponse,
    ProbeError,
    TransportFailure,
)
from devrole_middleware.fitting.blocking import make_awaitable, run_blocking
from devrole_middleware.fitting.senders import AsyncSender, BlockingSender
from devrole_middleware.fitting.store import SingleFlight


def echo_url(request):
    return HTTPResponse(200, request.url.encode())


@pytest.fixture(params=["sync", "async"])
def fetch_urls(request):
    """Return a function that fetches URLs concurrently, and raises for a failure."""

    async def fetch_url(sender, url):
        result = await sender.send_request(HTTPRequest("GET", url))
        if isinstance(result, TransportFailure):
            raise ProbeError(repr(result))
        return result.body

    def fetch_urls(urls, send):
        sender, run = BlockingSender(send), run_blocking
        if request.param == "async":
            sender, run = AsyncSender(make_awaitable(send)), asyncio.run
        return run(sender.gather([fetch_url(sender, url) for url in urls]))

    return fetch_urls


def test_gather_returns_results_in_order(fetch_urls):
    assert b"".join(fetch_urls("abcdefgh", echo_url)) == b"abcdefgh"


@pytest.mark.parametrize(
    ("error_type", "is_timeout"),
    [(TimeoutError, True), (httpx.ReadTimeout, True), (httpx.ConnectError, False)],
)
def test_failure_omits_the_exception_text_and_stops_the_batch(
    fetch_urls, error_type, is_timeout
):
    sent_requests = []

    def raise_error(request):
        sent_requests.append(request)
        raise error_type("?key=secret")

    with pytest.raises(ProbeError, match=f"is_timeout={is_timeout}") as error:
        fetch_urls("a" * 40, raise_error)
    assert "secret" not in str(error.value)
    assert len(sent_requests) <= 4


async def test_async_sender_enforces_the_timeout():
    sender = AsyncSender(lambda request: asyncio.Event().wait())
    result = await sender.send_request(HTTPRequest("GET", "a", timeout_seconds=0))
    assert isinstance(result, TransportFailure) and result.is_timeout


def run_in_flight(flights, function):
    sender = BlockingSender(echo_url)
    task = flights.start_task(sender, "key", make_awaitable(function))
    return run_blocking(sender.wait_for_task(task))


def test_single_flight_releases_its_key_after_an_exception():
    flights = SingleFlight()
    with pytest.raises(ZeroDivisionError):
        run_in_flight(flights, lambda: 1 / 0)
    assert run_in_flight(flights, lambda: 1) == 1


async def test_single_flight_thread_does_not_wait_for_a_task_of_its_own_loop():
    flights = SingleFlight()
    sender = AsyncSender(make_awaitable(echo_url))
    event = asyncio.Event()
    task = flights.start_task(sender, "key", event.wait)
    assert run_in_flight(flights, lambda: "thread") == "thread"
    assert flights.start_task(sender, "key", event.wait) is task
    event.set()
    await task
