"""Measures latency with 1,000 open streams, directly and through `devrole serve`."""

import asyncio
import resource
import statistics
import time

import aiohttp
import uvloop

from tests.support.conversations import PATHS
from tests.support.processes import run_app_server, run_proxy

from .bodies import build_small_sample

STREAM_COUNT = 1000
CHUNK_COUNT = 40
CHUNK_INTERVAL_SECONDS = 0.25
RAMP_UP_SECONDS = 4


async def stream_timestamps(scope, receive, send):
    """Answer a chat request with lines that each contain their time of sending."""
    if scope["type"] != "http":
        return
    is_chat = scope["path"] == PATHS["chat"]
    await send({"type": "http.response.start", "status": 200 if is_chat else 404})
    for _ in range(CHUNK_COUNT if is_chat else 0):
        line = b"%f\n" % time.monotonic()
        await send({"type": "http.response.body", "body": line, "more_body": True})
        await asyncio.sleep(CHUNK_INTERVAL_SECONDS)
    await send({"type": "http.response.body"})


async def read_stream(session, url, body, delay_seconds):
    """Return the time to the first chunk, then the latency of each later chunk."""
    await asyncio.sleep(delay_seconds)
    latencies = []
    start_time = time.monotonic()
    async with session.post(url, data=body) as response:
        async for line in response.content:
            send_time = float(line) if latencies else start_time
            latencies.append(time.monotonic() - send_time)
    return latencies


def format_latencies(latencies):
    percentiles = statistics.quantiles(latencies, n=100)
    return f"{percentiles[49] * 1e3:.2f} ms (p99 {percentiles[98] * 1e3:.2f})"


async def measure_streams(server):
    body = build_small_sample().body
    url = server.url + PATHS["chat"]
    idle_mib = server.process.memory_info().rss >> 20
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_read=5),
    )
    async with session, asyncio.TaskGroup() as group:
        tasks = [
            group.create_task(
                read_stream(session, url, body, index * RAMP_UP_SECONDS / STREAM_COUNT)
            )
            for index in range(STREAM_COUNT)
        ]
        await asyncio.sleep(RAMP_UP_SECONDS + 2)
        loaded_mib = server.process.memory_info().rss >> 20

    streams = [task.result() for task in tasks]
    complete_count = sum(len(stream) == CHUNK_COUNT for stream in streams)
    first_latencies = [stream[0] for stream in streams]
    later_latencies = [latency for stream in streams for latency in stream[1:]]
    return (
        f"{complete_count:,} complete; "
        f"first token {format_latencies(first_latencies)}, "
        f"each chunk {format_latencies(later_latencies)}; "
        f"{idle_mib} MiB idle, {loaded_mib} MiB with all open"
    )


def run_benchmark():
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with (
        run_app_server("uvicorn", "benchmarks.streams:stream_timestamps") as backend,
        run_proxy(backend.url) as proxy_server,
    ):
        for name, server in (("direct", backend), ("devrole serve", proxy_server)):
            print(f"{name:15}{uvloop.run(measure_streams(server))}", flush=True)


if __name__ == "__main__":
    run_benchmark()
