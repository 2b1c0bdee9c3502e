"""Measures the CPU time per request of `devrole serve` and of other proxies.

Each proxy is one process with its default settings, under load from wrk. The backend is
nginx with a fixed response or, for streams, an ASGI app that sends 100 chunks 2 ms
apart. Neither has a render endpoint, so `serve` inspects each response for a rejection.
The rounds alternate between the proxies.

usage: python -m benchmarks.proxy_load [PROXY_NAME...]
"""

import asyncio
import json
import math
import re
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.conversations import PATHS
from tests.support.processes import (
    LITELLM_KEY,
    PARTS,
    find_free_port,
    run_app_server,
    run_litellm_proxy,
    run_process,
    run_proxy,
)

from .bodies import build_small_sample, build_typical_samples

ROUND_COUNT = 9
ROUND_SECONDS = 1
STREAM_CHUNK_COUNT = 100

COMPLETION = {
    "id": "1",
    "object": "chat.completion",
    "created": 1,
    "model": "m",
    "choices": [
        {
            "index": 0,
            "finish_reason": "stop",
            "message": {"role": "assistant", "content": "Paris"},
        }
    ],
    "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
}
COMPLETION_CHUNK = COMPLETION | {
    "object": "chat.completion.chunk",
    "choices": [{"index": 0, "delta": {"content": "Paris"}}],
}
NGINX_CONFIG = """
daemon off; master_process off; user root; pid {directory}/{port}.pid; events {{}}
http {{
    access_log off; keepalive_requests 1000000; client_body_buffer_size 1m;
    default_type application/json;
    client_body_temp_path {directory}; proxy_temp_path {directory};
    fastcgi_temp_path {directory}; uwsgi_temp_path {directory};
    scgi_temp_path {directory};
    {upstream}
    server {{ listen 127.0.0.1:{port}; location / {{ {location} }} }}
}}
"""
WRK_SCRIPT = """
wrk.method = "POST"
wrk.body = io.open("{body_path}"):read("a")
wrk.headers["content-type"] = "application/json"
wrk.headers["authorization"] = "Bearer {api_key}"
wrk.headers["x-portkey-provider"] = "groq"
wrk.headers["x-portkey-custom-host"] = "{backend_url}/v1"
"""


async def stream_completion(scope, receive, send):
    """Answer a chat request with a stream, and any other request with `{}`."""
    if scope["type"] != "http":
        return
    while (await receive()).get("more_body"):
        pass
    is_chat = scope["path"] == PATHS["chat"]
    content_type = b"text/event-stream" if is_chat else b"application/json"
    headers = [(b"content-type", content_type)]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    if not is_chat:
        await send({"type": "http.response.body", "body": b"{}"})
        return
    chunk = f"data: {json.dumps(COMPLETION_CHUNK)}\n\n".encode()
    for _ in range(STREAM_CHUNK_COUNT):
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await asyncio.sleep(0.002)
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def run_nginx(directory, location, upstream=""):
    port = find_free_port()
    config_path = directory / f"{port}.conf"
    config_path.write_text(
        NGINX_CONFIG.format(
            directory=directory, port=port, location=location, upstream=upstream
        )
    )
    return run_process(["nginx", "-e", "stderr", "-c", config_path], port)


def run_serve(directory, backend):
    return run_proxy(backend.url)


def run_bare_relay(directory, backend):
    command = [sys.executable, "-m", "benchmarks.bare_relay", backend.url, "{port}"]
    return run_process(command)


def run_nginx_relay(directory, backend):
    location = (
        "proxy_pass http://backend; proxy_http_version 1.1; "
        'proxy_set_header Connection ""; proxy_buffering off;'
    )
    upstream = f"upstream backend {{ server 127.0.0.1:{backend.port}; keepalive 32; }}"
    return run_nginx(directory, location, upstream)


def run_sglang_router(directory, backend):
    command = [PARTS / "router/bin/python", "-m", "sglang_router.launch_router"]
    command += ["--policy", "round_robin", "--worker-urls", backend.url]
    command += ["--host", "127.0.0.1", "--port", "{port}"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", find_free_port()]
    return run_process(command, health_path="/readiness")


def run_portkey(directory, backend):
    program = PARTS / "portkey/node_modules/@portkey-ai/gateway/build/start-server.js"
    return run_process(["node", program, "--port={port}", "--headless"])


def run_litellm(directory, backend):
    deployment = {
        "model": "hosted_vllm/m",
        "api_base": f"{backend.url}/v1",
        "api_key": "dummy",
    }
    return run_litellm_proxy({"m": deployment}, "litellm.proxy.proxy_server:app")


PROXY_RUNNERS = {
    "serve": run_serve,
    "aiohttp": run_bare_relay,
    "nginx": run_nginx_relay,
    "sglang-router": run_sglang_router,
    "Portkey": run_portkey,
    "LiteLLM": run_litellm,
}


def get_cpu_seconds(server):
    return sum(sum(process.cpu_times()[:2]) for process in server.get_process_tree())


def measure_round(server, script_path):
    """Return the CPU microseconds per request, or NaN if any request failed."""
    command = ["wrk", "-t1", "-c16", f"-d{ROUND_SECONDS}s", "--timeout", "30s"]
    command += ["-s", script_path, server.url + PATHS["chat"]]
    start_seconds = get_cpu_seconds(server)
    output = subprocess.check_output(command, text=True)
    cpu_seconds = get_cpu_seconds(server) - start_seconds
    request_count = int(re.search(r"(\d+) requests in", output)[1])
    if not request_count or "Non-2xx" in output or "Socket errors" in output:
        return math.nan
    return 1e6 * cpu_seconds / request_count


def measure_proxies(directory, backend, names, requests):
    """Yield the median CPU time of each proxy in `names`, for each of `requests`."""
    body_path = directory / "body.json"
    script_path = directory / "post.lua"
    script_path.write_text(
        WRK_SCRIPT.format(
            body_path=body_path, backend_url=backend.url, api_key=LITELLM_KEY
        )
    )
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(PROXY_RUNNERS[name](directory, backend))
            for name in names
        }
        for request in requests:
            body_path.write_text(json.dumps(request))
            samples = {name: [] for name in names}
            for _ in range(1 + ROUND_COUNT):  # the first round is a warm-up
                for name, server in servers.items():
                    samples[name].append(measure_round(server, script_path))
            yield {name: statistics.median(samples[name][1:]) for name in names}


def print_table(names, columns):
    titles = ("three messages", "100 KB", "and 100 chunks")
    print(f"{'µs of CPU (times serve)':24}", *(f"{title:>19}" for title in titles))
    for name in names:
        cells = [
            f"{column[name]:,.0f} ({column[name] / column['serve']:.2f}x)"
            for column in columns
        ]
        print(f"{name:24}", *(f"{cell:>19}" for cell in cells))


def run_benchmark(directory, names):
    small_request = json.loads(build_small_sample().body)
    agent_request = json.loads(build_typical_samples()["agent, 100 KB"].body)
    agent_request["tools"] = [
        {"type": "function", "function": tool} for tool in agent_request["tools"]
    ]
    with run_nginx(directory, f"return 200 '{json.dumps(COMPLETION)}';") as backend:
        requests = [small_request, agent_request | {"stream": False}]
        columns = list(measure_proxies(directory, backend, names, requests))
    app = "benchmarks.proxy_load:stream_completion"
    with run_app_server("uvicorn", app) as backend:
        requests = [agent_request | {"stream": True}]
        columns += measure_proxies(directory, backend, names, requests)
    print_table(names, columns)


if __name__ == "__main__":
    proxy_names = ["serve", *sys.argv[1:]] if sys.argv[1:] else list(PROXY_RUNNERS)
    with TemporaryDirectory() as temporary_directory:
        run_benchmark(Path(temporary_directory), proxy_names)
