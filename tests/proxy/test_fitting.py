"""Probing, through the proxy."""

import gzip
import json
from functools import partial

import pytest
from aiohttp import web

from devrole_middleware.fitting.backend import HTTPRequest
from devrole_middleware.pipeline import Pipeline
from devrole_middleware.proxy import forwarder

from ..support.conversations import PATHS, build_request, encode_json, find_markers
from ..support.fake_inference_server import FakeInferenceServer
from ..support.proxy import CHAT_PATH, run_proxy_in_process, run_upstream

TWO_USER_TURNS = encode_json(build_request("UU"))


@pytest.fixture(autouse=True)
def freeze_cache_clock(monkeypatch):
    """Keep cached policies from expiring, so that only an invalidation drops them."""
    monkeypatch.setattr(forwarder, "Pipeline", partial(Pipeline, clock=lambda: 0.0))


@pytest.fixture
def start_llama_server(exit_stack):
    """Return a function that starts a mock of llama-server, and a proxy for it."""

    async def start_llama_server(template, *flags, url_suffix=""):
        server = FakeInferenceServer("llama.cpp", {None: template})

        async def handle_request(request):
            fault = request.headers.get("X-Fault")
            if fault == "disconnect":
                request.transport.abort()
                return web.Response()
            if fault:
                return web.Response(status=int(fault))
            response = server.send(
                HTTPRequest(request.method, request.raw_path, await request.read())
            )
            headers = {"Server": response.server}
            body = response.body
            if request.headers.get("X-Compress"):
                headers["Content-Encoding"] = "gzip"
                body = gzip.compress(body)
            return web.Response(status=response.status, body=body, headers=headers)

        upstream = await exit_stack.enter_async_context(run_upstream(handle_request))
        proxy = await exit_stack.enter_async_context(
            run_proxy_in_process(upstream.url + url_suffix, *flags)
        )
        return proxy, server, upstream

    return start_llama_server


@pytest.mark.parametrize(
    ("path", "fault", "is_invalidated"),
    [
        (CHAT_PATH, "disconnect", True),
        (CHAT_PATH, "502", True),
        (CHAT_PATH, "503", True),
        ("/v1/embeddings", "disconnect", True),
        (CHAT_PATH, "429", False),
    ],
)
async def test_upstream_failure_invalidates_policy(
    start_llama_server, path, fault, is_invalidated
):
    proxy, server, _ = await start_llama_server("qwen3")
    assert (await proxy.post_body(TWO_USER_TURNS)).status == 200
    await proxy.post_body(TWO_USER_TURNS, path, headers={"X-Fault": fault})
    server.templates = {None: "gemma3"}
    response = await proxy.post_body(TWO_USER_TURNS)
    prompt = json.loads(response.data).get("prompt", "")
    assert len(find_markers(prompt)) == (2 if is_invalidated else 0)


async def test_policy_is_logged_once(start_llama_server, caplog):
    proxy, _, _ = await start_llama_server("gemma3")
    for _ in range(2):
        await proxy.post_body()
    [line] = caplog.messages
    assert line.startswith("Policy for 'm' on chat: ")
    assert "alternate" in line


async def test_probes_repeat_both_queries_once(start_llama_server):
    proxy, _, upstream = await start_llama_server("qwen3", url_suffix="?operator=1")
    await proxy.post_body(path=f"{CHAT_PATH}?client=1")
    assert len(upstream.requests) > 1
    for request in upstream.requests:
        assert request.target.count("operator=1") == 1
        assert request.target.count("client=1") == 1


async def test_probe_responses_are_decompressed(start_llama_server):
    proxy, _, upstream = await start_llama_server("gemma3")
    await proxy.post_body(TWO_USER_TURNS, headers={"X-Compress": "1"})
    assert all("x-compress" in request.headers for request in upstream.requests)
    assert len(json.loads(upstream.requests[-1].body)["messages"]) == 1


async def test_custom_route_is_probed_at_server_root(start_llama_server):
    proxy, _, upstream = await start_llama_server("gemma3", "--paths", "/custom=chat")
    await proxy.post_body(TWO_USER_TURNS, "/custom")
    request = next(sent for sent in upstream.requests if sent.target == "/custom")
    assert len(json.loads(request.body)["messages"]) == 1


@pytest.mark.parametrize(("roles", "is_named"), [("UCT", True), ("UAU", False)])
async def test_rejection_names_model_limitation(
    start_llama_server, caplog, roles, is_named
):
    proxy, _, _ = await start_llama_server("gemma3")
    await proxy.post_body()
    body = encode_json(build_request(roles))
    await proxy.post_body(body, headers={"X-Fault": "400"})
    line = caplog.messages[-1]
    assert line.startswith("Rejected with 400")
    assert ("render tool calls and results" in line) == is_named


async def test_ignored_tool_type_is_logged_once(start_llama_server, caplog):
    proxy, _, _ = await start_llama_server("qwen3")
    body = encode_json(build_request("U", "responses", tools=[{"type": "web_search"}]))
    for _ in range(2):
        await proxy.post_body(body, PATHS["responses"])
    assert caplog.text.count("tools that llama.cpp ignores: web search\n") == 1


@pytest.mark.parametrize("is_flattened", [False, True])
async def test_ignored_tools_have_user_labels(start_llama_server, caplog, is_flattened):
    flags = ["--flatten-tools"] if is_flattened else []
    proxy, _, _ = await start_llama_server("qwen3", *flags)
    members = [{"type": "function", "name": "run"}]
    tools = [
        {"type": "namespace", "name": name, "tools": members}
        for name in ("mcp__tickets", "multi_agent_v1", "a\nb")
    ]
    tools.append({"type": "custom", "name": "apply_patch"})

    body = encode_json(build_request("U", "responses", tools=tools))
    await proxy.post_body(body, PATHS["responses"])

    expected = "custom tool `apply_patch`"
    if not is_flattened:
        expected = (
            f"MCP server `tickets`, subagents, the `a\\nb` tools, {expected}. "
            "To use MCP servers and subagents, pass --flatten-tools"
        )
    assert f"A request has tools that llama.cpp ignores: {expected}" in caplog.messages
