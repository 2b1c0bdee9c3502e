"""The middleware inside a mock of vLLM. tests/hosts has real vLLM and SGLang."""

import logging

import httpx
import pytest

from devrole_middleware import DevRoleMiddleware, Policy

from ..support.conversations import build_request, find_markers
from ..support.fake_inference_server import CHAT_PATH, FakeInferenceServer


async def post_twice(server, root_path="", **options):
    """Add the middleware to `server`, send `D D U U` twice, and return the response."""
    server.app.add_middleware(DevRoleMiddleware, **options)
    transport = httpx.ASGITransport(server.app, root_path=root_path)
    url = f"http://app.test{root_path}{CHAT_PATH}"
    headers = {"authorization": "key"}
    async with httpx.AsyncClient(transport=transport, headers=headers) as client:
        await client.post(url, json=build_request("DDUU"))
        return await client.post(url, json=build_request("DDUU"))


@pytest.mark.parametrize("root_path", ["", "/outer"])
async def test_middleware_probes_its_app_and_logs_once(root_path, caplog):
    caplog.set_level(logging.INFO, "vllm")
    server = FakeInferenceServer("vllm", {"m": "gemma"}, key="key")
    response = await post_twice(server, root_path, policy="inline")
    assert find_markers(response.json()["prompt"]) == ["D0", "D1", "U2", "U3"]
    [line] = [each.message for each in caplog.records if each.name.startswith("vllm")]
    assert line.startswith("Policy for 'm' on chat: inline, no system role, alternate")


async def test_app_exception_in_a_probe_does_not_reach_the_client():
    def raise_on_tokenize(request):
        if request.path == "/tokenize":
            raise RuntimeError

    server = FakeInferenceServer("vllm", {"m": "qwen3"})
    server.intercept = raise_on_tokenize
    response = await post_twice(server)
    assert find_markers(response.json()["prompt"]) == ["D0", "D1", "U2", "U3"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama.cpp", {}), ("vllm", {"fit": False}), ("vllm", {"policy": Policy()})],
)
async def test_app_is_not_probed_without_fitting(kind, options):
    server = FakeInferenceServer(kind, {None: "gemma"})
    assert (await post_twice(server, **options)).status_code == 400
    assert [request.path for request in server.received_requests] == [CHAT_PATH] * 2
