"""`devrole serve` in front of real llama.cpp."""

import json
from concurrent.futures import ThreadPoolExecutor
from copy import replace
from functools import partial
from pathlib import Path
from time import sleep

import httpx
import pytest

from devrole_middleware import Policy
from devrole_middleware.apis import DIALECTS
from devrole_middleware.errors import ConfigError
from devrole_middleware.fitting.backend import Backend, HTTPResponse
from devrole_middleware.fitting.blocking import run_blocking
from devrole_middleware.fitting.http_client import send_probe
from devrole_middleware.fitting.resolver import PROFILE_TTL_SECONDS
from devrole_middleware.fitting.senders import BlockingSender
from devrole_middleware.fitting.servers.llama_cpp import LlamaCpp
from devrole_middleware.pipeline import Pipeline
from devrole_middleware.settings import load_settings

from ..support.agent_loops import LOOP_CASES, build_loop_request, check_loop_prompt
from ..support.conversations import V1_APIS, build_request, encode_json, find_markers
from ..support.history_prompts import find_history_errors
from ..support.processes import (
    AUTH_HEADERS,
    PARTS,
    TEMPLATES,
    find_free_port,
    get_last_prompt,
    run_llama_router,
    run_llama_server,
    run_proxy,
    wait_until,
)
from ..support.prompts import (
    INLINE_ALIASES,
    compare_conversions,
    fetch_llama_prompt,
    find_conversation_errors,
    post_request,
    search_policy_twice,
)

TEMPLATE_NAMES = (
    "gemma3",
    "gemma4",
    "llama3_1",
    "mistral_nemo",
    "mistral_large_4",
    "qwen3_8",
)
# The strict model's name must not be in the model-name table, which would fit it too.
ROUTER_MODELS = ("qwen3", "qwen3_8", "cohere")
REPORTED_CASES = [
    json.loads(line)
    for line in Path(__file__).with_name("refused.jsonl").read_text().splitlines()
]


def run_empty_model(template_name, *flags, **options):
    """Run llama-server on the model that evaluates a prompt at almost no cost."""
    flags = ["-m", PARTS / "empty.gguf", "-c", "8192", "-t", "1", *flags]
    return run_llama_server(TEMPLATES / f"{template_name}.jinja", *flags, **options)


@pytest.fixture(scope="module", params=TEMPLATE_NAMES)
def servers(request):
    """Yield a template's name, llama-server with that template, and the proxy."""
    with (
        run_empty_model(request.param) as llama,
        run_proxy(llama.url, "--models", INLINE_ALIASES) as proxy,
    ):
        yield request.param, llama, proxy


@pytest.fixture(scope="module")
def router():
    with run_llama_router(*ROUTER_MODELS) as server:
        yield server


@pytest.mark.parametrize("api", V1_APIS)
def test_random_conversations_render_each_text_once_in_place(servers, api):
    template_name, llama, proxy = servers
    fetch_prompt = partial(fetch_llama_prompt, llama, proxy)
    has_tools = template_name != "gemma3"
    assert find_conversation_errors(fetch_prompt, api, has_tools=has_tools) == {}


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_emulated_converter_gives_the_real_prompt(servers, api):
    _, llama, _ = servers
    fetch_prompt = partial(fetch_llama_prompt, llama, llama)
    for expected, actual in compare_conversions(
        fetch_prompt, LlamaCpp(), llama.url, api
    ):
        assert actual == expected


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_emulated_converter_gives_the_real_policy(servers, api):
    _, llama, _ = servers
    fetch_prompt = partial(fetch_llama_prompt, llama, llama)
    expected, actual = search_policy_twice(fetch_prompt, LlamaCpp(), llama.url, api)
    # Only a generation parses the grammar, so this feature is learned and not probed.
    features = expected.unsupported_features - {"large-counts"}
    assert actual == replace(expected, unsupported_features=features)


@pytest.mark.parametrize(("template_name", "feature"), LOOP_CASES)
def test_tool_loop_costs_about_as_much_as_a_plain_one(template_name, feature):
    with (
        run_empty_model(template_name) as llama,
        run_proxy(llama.url, "--policy", "inline") as proxy,
    ):
        for api in V1_APIS:
            check_loop_prompt(
                fetch_llama_prompt(llama, proxy, api, build_loop_request(api, feature)),
                fetch_llama_prompt(llama, llama, api, build_loop_request(api)),
            )


@pytest.mark.parametrize("reasoning_mode", ["on", "off"])
def test_effort_level_that_qwen_lacks_is_fitted_on_each_api(reasoning_mode):
    with (
        run_empty_model("qwen3_8", "--reasoning", reasoning_mode) as llama,
        run_proxy(llama.url) as proxy,
    ):
        for api in V1_APIS:
            effort_fields = DIALECTS[api].build_effort_fields("high")
            request = build_request("US", api, **effort_fields)
            assert "is not supported" in post_request(llama, api, request).text
            prompt = fetch_llama_prompt(llama, proxy, api, request)
            assert find_markers(prompt) == ["U0", "S1"]
            assert ("is set to xhigh" in prompt) == (reasoning_mode == "on")
        assert "Learned" not in proxy.log


def test_older_build_is_fitted_on_each_api():
    """It has no token-count route for Responses, and ignores the effort level."""
    with (
        run_empty_model("gemma4", build="llama-old") as llama,
        run_proxy(llama.url) as proxy,
    ):
        fetch_prompt = partial(fetch_llama_prompt, llama, proxy)
        for api in V1_APIS:
            assert find_history_errors(fetch_prompt, api) == {}
        assert proxy.log.count("llama.cpp renders every probe") == len(V1_APIS)


def test_each_router_model_is_searched_once(router):
    def post_first_request(model):
        return post_request(proxy, "chat", build_request("DDUUSAU", model=model))

    with run_proxy(router.url) as proxy, ThreadPoolExecutor(9) as executor:
        responses = executor.map(post_first_request, ROUTER_MODELS * 3)
        assert [response.status_code for response in responses] == [200] * 9
        for model in ROUTER_MODELS:
            request = build_request("SUASU", model=model)
            prompt = fetch_llama_prompt(router, proxy, "chat", request)
            assert find_markers(prompt) == find_markers(request)
            assert ("<system-reminder>" in prompt) == (model != "qwen3")
        assert proxy.log.count("llama.cpp renders every probe") == len(ROUTER_MODELS)
        assert "dummy" not in proxy.log


@pytest.mark.parametrize(
    ("headers", "model"),
    [
        ({"authorization": "Bearer wrong"}, "cohere"),
        ({"cookie": "a=" + "b" * 9000}, "cohere"),
        ({}, "absent"),
    ],
    ids=["wrong key", "long cookie", "unknown model"],
)
def test_bad_first_request_does_not_affect_the_next_client(router, headers, model):
    request = build_request("KLUUDAU", model="cohere")
    with run_proxy(router.url) as proxy:
        expected = fetch_llama_prompt(router, proxy, "chat", request)
    with run_proxy(router.url) as proxy:
        for _ in range(3):
            bad_request = request | {"model": model}
            assert post_request(proxy, "chat", bad_request, headers=headers).is_error
        assert fetch_llama_prompt(router, proxy, "chat", request) == expected
    assert find_markers(expected) == ["K0", "L1a", "L1b", "D4", "U2", "U3", "A5", "U6"]


@pytest.mark.parametrize("status", [302, 404])
def test_gateway_status_for_a_wrong_key_does_not_affect_the_next_client(router, status):
    def send_through_gateway(probe):
        response = send_probe(probe)
        is_authorized = AUTH_HEADERS.items() <= set(probe.headers)
        return response if is_authorized else HTTPResponse(status, b"")

    def fetch_prompt(pipeline, headers):
        backend = Backend(
            router.url, BlockingSender(send_through_gateway), headers.items()
        )
        body = encode_json(build_request("UDU", model="cohere"))
        processed = run_blocking(
            pipeline.process_request(body, DIALECTS["chat"], backend=backend)
        )
        return fetch_llama_prompt(router, router, "chat", json.loads(processed.body))

    pipeline = Pipeline(load_settings({}))
    for _ in range(3):
        fetch_prompt(pipeline, {"authorization": "Bearer wrong"})
    prompt = fetch_prompt(pipeline, AUTH_HEADERS)
    assert prompt == fetch_prompt(Pipeline(load_settings({})), AUTH_HEADERS)
    assert find_markers(prompt) == ["D1", "U0", "U2"]


def test_preferred_placement_is_still_fitted(router):
    request = build_request("DDUUDU", model="cohere")
    with run_proxy(router.url, "--policy", "inline") as proxy:
        prompt = fetch_llama_prompt(router, proxy, "chat", request)
    assert find_markers(prompt) == find_markers(request)
    with run_proxy(router.url, "--no-fit") as proxy:
        assert "must alternate" in post_request(proxy, "chat", request).text


def test_from_server_finds_each_models_policy(router):
    strict_policy = Policy.from_server(router.url, model="cohere", api_key="dummy")
    lenient_policy = Policy.from_server(
        f"{router.url}/v1", model="qwen3", api_key="dummy"
    )
    assert (strict_policy.placement, strict_policy.alternate) == ("hoist", True)
    assert (lenient_policy.placement, lenient_policy.alternate) == ("rename", False)
    with pytest.raises(ConfigError, match="HTTP 401"):
        Policy.from_server(router.url, model="qwen3", api_key="wrong")


def test_sleeping_server_is_fitted():
    request = build_request("UDU")
    with (
        run_empty_model("gemma3", "--sleep-idle-seconds", "1") as llama,
        run_proxy(llama.url) as proxy,
    ):
        wait_until(lambda: httpx.get(f"{llama.url}/props").json()["is_sleeping"])
        assert post_request(proxy, "chat", request).status_code == 200
        assert "llama.cpp renders every probe" in proxy.log


def test_policy_follows_a_restart_with_another_template():
    port = find_free_port()
    request = build_request("SUUASU")
    with run_proxy(f"127.0.0.1:{port}") as proxy:
        assert post_request(proxy, "chat", request).status_code == 502
        for template_name in ("qwen3", "gemma", "qwen3"):
            with run_empty_model(template_name, port=port) as llama:
                prompt = fetch_llama_prompt(llama, proxy, "chat", request)
            assert find_markers(prompt) == find_markers(request)
            assert ("<system-reminder>" in prompt) == (template_name == "gemma")
            sleep(PROFILE_TTL_SECONDS)  # no request fails, so only expiry applies


@pytest.mark.parametrize("case", REPORTED_CASES, ids=lambda case: case["id"])
def test_reported_rejection_is_answered(case):
    body = case["body"]
    # Not the empty model: llama.cpp fails to parse its output under some templates.
    template_path = TEMPLATES / f"{case['template']}.jinja"
    with run_llama_server(template_path) as llama, run_proxy(llama.url) as proxy:
        url = proxy.url + case["path"]
        response = httpx.post(url, content=encode_json(body), timeout=60)
        assert response.status_code == 200, response.text
        prompt = get_last_prompt(llama)
    for text in list_texts(body.get("messages") or body["input"]):
        assert text.replace("\ud83d", "\ufffd") in prompt


def list_texts(value):
    """List the texts in `value`, except reasoning, which templates drop by design."""
    if isinstance(value, list):
        return [text for each in value for text in list_texts(each)]
    if isinstance(value, dict) and value.get("type") != "reasoning":
        return list_texts([value.get(name) for name in ("content", "text", "output")])
    return [value] if isinstance(value, str) else []
