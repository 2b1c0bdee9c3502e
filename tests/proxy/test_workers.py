"""`devrole serve` as a process: workers, signals and the log on stderr."""

import asyncio
import json
import re
import signal
import socket
from datetime import datetime

import aiohttp
import psutil
import pytest
from aiohttp import web

from devrole_middleware import Policy, rewrite

from ..support.processes import run_proxy
from ..support.proxy import (
    CHAT_BODY,
    CHAT_PATH,
    format_request_head,
    run_upstream,
    wait_until_async,
)


@pytest.fixture
async def session():
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(connector=connector) as session:
        yield session


def list_workers(server):
    """Return the running worker processes. They are not the supervisor's children."""
    pids = set(re.findall(r"Started worker (\d+)", server.log))
    return [
        process for process in server.get_process_tree() if str(process.pid) in pids
    ]


def is_port_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("worker_count", [1, 2])
@pytest.mark.parametrize("signal_count", [1, 2])
async def test_signal_drains_streams_until_second_signal(
    session, worker_count, signal_count
):
    may_finish = asyncio.Event()

    async def stream_until_event(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await may_finish.wait()
        await response.write(b"last chunk")
        return response

    async with run_upstream(stream_until_event) as upstream:
        with run_proxy(upstream.url, "--workers", worker_count) as server:
            response = await session.get(server.url)
            server.process.send_signal(signal.SIGTERM)
            await wait_until_async(lambda: "Waiting for 1 open" in server.log)
            await wait_until_async(lambda: not is_port_open(server.port))
            if signal_count == 2:
                server.process.send_signal(signal.SIGTERM)
                with pytest.raises(aiohttp.ClientPayloadError):
                    await response.read()
            else:
                may_finish.set()
                assert await response.read() == b"last chunk"
                assert await asyncio.to_thread(server.process.wait, 30) == 0


async def test_supervisor_replaces_dead_workers(session):
    async with run_upstream() as upstream:
        with run_proxy(upstream.url, "--workers", 2) as server:
            await wait_until_async(lambda: len(list_workers(server)) == 2)
            old_workers = set(list_workers(server))
            for worker in old_workers:
                worker.kill()
            await wait_until_async(
                lambda: len({*list_workers(server)} - old_workers) == 2
            )
            assert (await session.get(server.url)).status == 200


async def test_workers_exit_with_supervisor():
    async with run_upstream() as upstream:
        with run_proxy(upstream.url, "--workers", 2) as server:
            await wait_until_async(lambda: len(list_workers(server)) == 2)
            workers = list_workers(server)
            server.process.kill()
            await wait_until_async(lambda: all(map(has_exited, workers)))


async def test_workers_share_flags_and_metrics(session):
    flags = ["--workers", 2, "--no-fit", "--policy", "inline", "--note", "[{text}]"]
    async with run_upstream() as upstream:
        with run_proxy(upstream.url, *flags, "--paths", "/custom=chat") as server:
            await wait_until_async(lambda: len(list_workers(server)) == 2)
            # A suspended worker accepts no connection, so each gets one request.
            for worker in list_workers(server):
                worker.suspend()
                await session.post(f"{server.url}/custom", data=CHAT_BODY)
                worker.resume()
            metrics = await (await session.get(f"{server.url}/_devrole/metrics")).text()
    expected = rewrite(CHAT_BODY, policy=Policy("inline", note="[{text}]"))
    assert [request.body for request in upstream.requests] == [expected] * 2
    assert 'devrole_rewrites_total{api="chat",placement="inline"} 2.0' in metrics


async def test_default_address_is_loopback_with_host_check(session):
    async with run_upstream() as upstream:
        with run_proxy(upstream.url, env={"DEVROLE_ALLOW_HOST": "a.example"}) as server:
            connections = server.process.net_connections()
            statuses = [
                (await session.get(server.url, headers={"Host": host})).status
                for host in ("a.example", "b.example")
            ]
    listeners = [entry for entry in connections if entry.status == psutil.CONN_LISTEN]
    assert [listener.laddr.ip for listener in listeners] == ["127.0.0.1"]
    assert statuses == [200, 403]


async def test_malformed_request_gives_400_and_no_log_line():
    async with run_upstream() as upstream:
        with run_proxy(upstream.url) as server:
            reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
            writer.write(format_request_head("/", "Bad Header: SECRET"))
            assert (await reader.readline()).split()[1] == b"400"
            writer.close()
            [line] = server.log.splitlines()
    timestamp, level, message = line.split(maxsplit=2)
    assert datetime.fromisoformat(timestamp).tzinfo
    assert (level, message) == ("INFO", f"Relaying {server.url}/v1 to {upstream.url}")


async def test_json_log_has_one_object_per_line(session):
    async def reject_request(request):
        return web.Response(status=418)

    async with run_upstream(reject_request) as upstream:
        flags = ["--log-format", "json", "--workers", 2, "--no-fit"]
        with run_proxy(upstream.url, *flags) as server:
            await session.post(server.url + CHAT_PATH, data=CHAT_BODY)
            entries = [json.loads(line) for line in server.log.splitlines()]
    assert all(datetime.fromisoformat(entry.pop("time")).tzinfo for entry in entries)
    assert [entry for entry in entries if entry["level"] != "INFO"] == [
        {
            "level": "WARNING",
            "message": (
                "Rejected with 418: 'm' on chat, placement hoist; U D U -> S U U"
            ),
            "status": 418,
            "model": "m",
            "api": "chat",
            "policy": "hoist",
            "repaired": [],
            "roles_before": "U D U",
            "roles_after": "S U U",
        }
    ]
