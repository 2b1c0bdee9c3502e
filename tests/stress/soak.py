"""Send marked requests from 64 clients through each entry point. Run: make soak

Some clients disconnect early, and `serve`'s upstream restarts. Every response must have
its own request's markers, and neither memory nor open files may grow. In the learning
scenarios, each new model alias is a strict template behind no render endpoint.
"""

import argparse
import asyncio
import ctypes
import platform
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import aiohttp
import httpx2
import psutil
import uvloop

from devrole_middleware import DevRoleTransport

from ..support.conversations import (
    APIS,
    PATHS,
    build_request,
    encode_json,
    find_markers,
    get_items_field,
)
from ..support.faulty_histories import EVERY_REPAIR, build_faulty_steps
from ..support.processes import find_free_port, run_app_server, run_proxy

CLIENT_COUNT = 64
SAMPLE_COUNT = 5
TIMEOUT_SECONDS = 120
MAX_MEMORY_GROWTH_MIB = 10
REQUESTS_PER_ALIAS = 200
ROLE_SEQUENCES = ("UDU", "SUCTS", "SU", "UAD", "DLUSUPDTT", "AAUEUOSW")
# Every strict template can render these under some policy.
LEARNABLE_SEQUENCES = ("UDU", "SSU", "SUADU", "DDUU", "SUASU", "UAU")


def mark_request(request, number):
    """Encode `request`, with the marker `<Q{number}>` in each of its texts."""
    return encode_json(request).replace(b'"<', b'"<Q%d><' % number)


def build_echo_request(number, rng):
    """Return an API and a body. One body in four has a history that needs repairs."""
    api = rng.choice(APIS)
    # New field names load the scanner's cache, which is full after 20,000 requests.
    field_name = f"x{number}" if number % 20 == 0 else "x"
    request = build_request(rng.choice(ROLE_SEQUENCES), api, **{field_name: number})
    if number % 4 == 0:
        request[get_items_field(api)] += build_faulty_steps(api, number)
    return api, mark_request(request, number).replace(b'"ok"', b'"<R%d>"' % number)


def check_echo_response(body, response):
    assert response.status_code == 200, response.text
    assert set(find_markers(response.text)) == set(find_markers(body.decode()))
    assert '"developer"' not in response.text
    return "ok"


def build_learning_request(number, rng):
    api = rng.choice(APIS)
    request = build_request(
        rng.choice(LEARNABLE_SEQUENCES),
        api,
        model=f"alias-{number // REQUESTS_PER_ALIAS}",
        stream=rng.random() < 0.5,
    )
    return api, mark_request(request, number)


def check_learning_response(body, response):
    assert response.headers["x-accepted"] == "True", (body, response.text)
    actual = set(find_markers(response.text))
    expected = set(find_markers(body.decode()))
    assert actual <= expected, (body, response.text)
    # A template may drop text until its first rejection starts a search.
    return "ok" if actual == expected else "accepted with text dropped"


@asynccontextmanager
async def open_http_client():
    timeout = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(timeout=timeout) as session:

        async def post_body(url, body):
            async with session.post(url, data=body) as response:
                content = await response.read()
            headers = list(response.headers.items())
            return httpx2.Response(response.status, headers=headers, content=content)

        yield post_body


@asynccontextmanager
async def open_sync_transport(**options):
    """Post from threads that share one client."""
    transport = DevRoleTransport(**options)
    with (
        httpx2.Client(transport=transport, timeout=TIMEOUT_SECONDS) as client,
        ThreadPoolExecutor(16) as pool,
    ):
        yield lambda url, body: asyncio.wrap_future(
            pool.submit(client.post, url, content=body)
        )


@asynccontextmanager
async def open_async_transport(**options):
    transport = DevRoleTransport(**options)
    async with httpx2.AsyncClient(
        transport=transport, timeout=TIMEOUT_SECONDS
    ) as client:
        yield lambda url, body: client.post(url, content=body)


class Load:
    """One scenario's requests, their outcomes, and samples of resource use."""

    def __init__(self, request_count, *, is_learning=False):
        self.request_count = request_count
        self.outcomes = Counter()
        self._numbers = iter(range(request_count))
        self._samples = []
        self._build_request = build_echo_request
        self._check_response = check_echo_response
        if is_learning:
            self._build_request = build_learning_request
            self._check_response = check_learning_response

    async def send_requests(self, url, client_context, list_processes):
        """Send every request to `url`, and check the result of `list_processes`."""
        async with client_context as post_body, asyncio.TaskGroup() as tasks:
            for _ in range(CLIENT_COUNT):
                tasks.create_task(self._run_client(url, post_body, list_processes))
        print(f"  {dict(self.outcomes)}")
        print(f"  (MiB, open files) at each fifth: {self._samples}", flush=True)
        baseline_mib, baseline_file_count = self._samples[1]
        final_mib, final_file_count = self._samples[-1]
        assert final_mib <= baseline_mib + MAX_MEMORY_GROWTH_MIB
        assert final_file_count <= baseline_file_count + 2 * CLIENT_COUNT

    async def _run_client(self, url, post_body, list_processes):
        sample_interval = self.request_count // SAMPLE_COUNT
        for number in self._numbers:
            outcome = await self._send_request(url, post_body, number)
            self.outcomes[outcome] += 1
            if outcome == "502":
                await asyncio.sleep(0.3)
            if (number + 1) % sample_interval == 0:
                processes = list_processes()
                memory_bytes = sum(process.memory_info().rss for process in processes)
                file_count = sum(process.num_fds() for process in processes)
                self._samples.append((memory_bytes >> 20, file_count))

    async def _send_request(self, url, post_body, number):
        rng = random.Random(number)
        api, body = self._build_request(number, rng)
        disconnect_seconds = rng.uniform(0, 0.02) if rng.random() < 0.05 else None
        try:
            async with asyncio.timeout(disconnect_seconds):
                response = await post_body(url + PATHS[api], body)
        except TimeoutError:
            assert disconnect_seconds is not None, f"request {number} timed out"
            return "disconnected"
        except aiohttp.ClientPayloadError:
            return "truncated"
        if response.status_code == 502:
            return "502"
        return self._check_response(body, response)

    def assert_no_upstream_failure(self):
        assert not (self.outcomes["502"] or self.outcomes["truncated"])


async def send_to_server(load, server):
    await load.send_requests(server.url, open_http_client(), server.get_process_tree)
    assert "Traceback" not in server.log, server.log[-3000:]


async def send_from_process(load, backend, client_context):
    def list_processes():
        # A threaded httpx2 client fragments glibc's heap, with or without a transport.
        # Releasing the free pages leaves only live memory in the sample.
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
        return [psutil.Process()]

    await load.send_requests(backend.url, client_context, list_processes)


def run_backend(app_name, server_name="uvicorn", **options):
    return run_app_server(server_name, f"tests.stress.apps:{app_name}", **options)


async def run_middleware_scenario(app_name, server_name, request_count):
    load = Load(request_count)
    with run_backend(app_name, server_name) as server:
        await send_to_server(load, server)
    load.assert_no_upstream_failure()


async def run_transport_scenario(request_count):
    with run_backend("echo_app") as backend:
        client_context = open_sync_transport(policy=EVERY_REPAIR)
        await send_from_process(Load(request_count), backend, client_context)


async def run_proxy_scenario(request_count):
    """Restart the upstream every 2 to 10 seconds, until 95% of the load is sent."""
    load = Load(request_count)
    port = find_free_port()
    rng = random.Random(0)
    flags = ["--alternate", "--repair", ",".join(EVERY_REPAIR.repairs)]
    with ExitStack() as upstream, run_proxy(f"127.0.0.1:{port}", *flags) as proxy:

        def restart_upstream():
            upstream.close()
            upstream.enter_context(run_backend("echo_app", port=port))

        restart_upstream()
        restart_count = 0
        task = asyncio.create_task(send_to_server(load, proxy))
        while not task.done():
            await asyncio.wait([task], timeout=rng.uniform(2, 10))
            if load.outcomes.total() < 0.95 * request_count:
                await asyncio.to_thread(restart_upstream)
                restart_count += 1
        await task
    print(f"  {restart_count} upstream restarts")
    if not restart_count:
        load.assert_no_upstream_failure()


async def run_learning_scenario(open_transport, request_count):
    """Learn through `serve`, or through `open_transport` if it is not None."""
    load = Load(request_count, is_learning=True)
    with run_backend("strict_app") as backend:
        if open_transport:
            await send_from_process(load, backend, open_transport())
        else:
            with run_proxy(backend.url) as proxy:
                await send_to_server(load, proxy)
        counts = httpx2.get(f"{backend.url}/counts").json()
    print(f"  requests at the backend: {counts}")
    load.assert_no_upstream_failure()
    assert counts["duplicate"] == 0, "an accepted request was sent again"


SCENARIOS = {
    "asgi": partial(run_middleware_scenario, "asgi_app", "uvicorn"),
    "wsgi": partial(run_middleware_scenario, "wsgi_app", "gunicorn"),
    "transport": run_transport_scenario,
    "serve": run_proxy_scenario,
    "learning-serve": partial(run_learning_scenario, None),
    "learning-sync": partial(run_learning_scenario, open_sync_transport),
    "learning-async": partial(run_learning_scenario, open_async_transport),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("request_count", type=int, help="requests per scenario")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    arguments = parser.parse_args()
    for name in arguments.scenarios:
        print(name, flush=True)
        uvloop.run(SCENARIOS[name](arguments.request_count))


if __name__ == "__main__":
    main()
