"""Real vLLM, with the middleware inside it and behind `serve`."""

from contextlib import ExitStack, contextmanager
from copy import replace
from functools import partial
from typing import NamedTuple

import httpx
import pytest

from devrole_middleware.fitting.backend import Backend, HTTPResponse
from devrole_middleware.fitting.blocking import run_blocking
from devrole_middleware.fitting.http_client import send_probe
from devrole_middleware.fitting.probes import find_markers as find_probe_markers
from devrole_middleware.fitting.resolver import PolicyResolver
from devrole_middleware.fitting.senders import BlockingSender
from devrole_middleware.fitting.servers.session import get_field
from devrole_middleware.fitting.servers.vllm import Vllm

from ..support.conversations import V1_APIS, build_request, find_markers
from ..support.processes import TEMPLATES, Server, run_proxy, run_vllm
from ..support.prompts import (
    INLINE_ALIASES,
    compare_conversions,
    fetch_vllm_prompt,
    find_conversation_errors,
)
from ..support.resolver import DEFAULT_CONFIG

TOOL_FLAGS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
MODEL_ARGUMENTS = {
    "gpt-oss": ("harmony",),
    "mistral-common": ("mistral", "--tokenizer-mode", "mistral"),
} | {
    name: ("smol", "--chat-template", TEMPLATES / f"{name}.jinja", *TOOL_FLAGS)
    for name in ("gemma3", "llama3_1", "mistral_nemo", "qwen3_8")
}


class Deployment(NamedTuple):
    """`entry_point` is `vllm` itself if the middleware runs inside it."""

    model_name: str
    vllm: Server
    entry_point: Server


@contextmanager
def run_deployment(model_name, *, is_in_process):
    arguments = [*MODEL_ARGUMENTS[model_name], "--served-model-name", "m", "m-inline"]
    if is_in_process:
        arguments += ["--middleware", "devrole_middleware.DevRoleMiddleware"]
    env = {"DEVROLE_MODELS": INLINE_ALIASES}
    with ExitStack() as stack:
        vllm = entry_point = stack.enter_context(run_vllm(*arguments, env=env))
        if not is_in_process:
            entry_point = stack.enter_context(run_proxy(vllm.url, env=env))
        yield Deployment(model_name, vllm, entry_point)


@pytest.fixture(
    scope="module",
    params=[
        *("gpt-oss serve", "llama3_1 serve", "qwen3_8 serve", "mistral_nemo serve"),
        *("gemma3 in-process", "mistral-common in-process", "qwen3_8 in-process"),
    ],
)
def deployment(request):
    model_name, mode = request.param.split()
    with run_deployment(model_name, is_in_process=mode == "in-process") as running:
        yield running


@pytest.fixture
def plain_vllm(deployment):
    if deployment.vllm is deployment.entry_point:
        pytest.skip("the middleware rewrites this server's requests")
    return deployment.vllm


def resolve_policy(url, api, send):
    backend = Backend(url, BlockingSender(send))
    return run_blocking(
        PolicyResolver().resolve_policy("m", api, DEFAULT_CONFIG, backend)
    )


def send_without_render_routes(request):
    """Send a probe as `vllm serve` would answer it, without `--enable-scale-out`.

    The render server has no token-count route, so its render route is counted.
    """
    if request.url.endswith("/render"):
        return HTTPResponse(403, b"{}")
    if not request.url.endswith("/count_tokens"):
        return send_probe(request)
    url = request.url.replace("/count_tokens", "/render")
    response = send_probe(request._replace(url=url))
    token_count = len(get_field(response, "token_ids") or ())
    return HTTPResponse(response.status, b'{"input_tokens": %d}' % token_count)


@pytest.mark.parametrize("api", V1_APIS)
def test_random_conversations_render_each_text_once_in_place(deployment, api):
    fetch_prompt = partial(fetch_vllm_prompt, deployment.entry_point)
    has_tools = deployment.model_name != "gemma3"
    assert find_conversation_errors(fetch_prompt, api, has_tools=has_tools) == {}


def test_choice_is_logged_once(deployment):
    for _ in range(2):
        fetch_vllm_prompt(deployment.entry_point, "chat", build_request("U"))
    lines = deployment.entry_point.log.splitlines()
    [line] = [line for line in lines if "Policy for 'm' on chat" in line]
    assert "vLLM renders every probe under it" in line


def test_late_system_message_keeps_the_prefix_on_messages(deployment):
    requests = [build_request(each, "messages") for each in ("SUAU", "SUAUAUS")]
    prompts = [
        fetch_vllm_prompt(deployment.entry_point, "messages", request)
        for request in requests
    ]
    assert find_markers(prompts[1])[-1] == "S6"
    assert prompts[1].startswith(prompts[0].partition("<A2>")[0])


def test_token_count_agrees_with_the_request(deployment):
    url = deployment.entry_point.url
    request = build_request("SUSU")
    counted = httpx.post(f"{url}/tokenize", json=request).json()
    rendered = httpx.post(f"{url}/v1/chat/completions/render", json=request).json()
    assert counted["tokens"] == rendered["token_ids"]


@pytest.mark.parametrize("api", V1_APIS)
def test_policy_is_the_same_without_render_routes(plain_vllm, api):
    native, emulated = (
        resolve_policy(plain_vllm.url, api, send)
        for send in (send_probe, send_without_render_routes)
    )
    assert native.server.has_render_route and not emulated.server.has_render_route
    assert emulated.policy == native.policy


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_emulated_converter_renders_the_same_texts(plain_vllm, api):
    server = resolve_policy(plain_vllm.url, api, send_without_render_routes).server
    assert isinstance(server, Vllm)
    server = replace(server, count_path="")  # the render server has no count route
    fetch_prompt = partial(fetch_vllm_prompt, plain_vllm)
    for expected, actual in compare_conversions(
        fetch_prompt, server, plain_vllm.url, api
    ):
        # Not the whole prompt: gpt-oss's converters join texts in different ways.
        assert find_probe_markers([actual]) == find_probe_markers([expected])
