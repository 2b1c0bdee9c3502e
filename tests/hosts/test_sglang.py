"""SGLang's real routes and converters, behind `serve` and the middleware."""

from copy import replace
from functools import partial

import pytest

from devrole_middleware.apis import DIALECTS
from devrole_middleware.fitting.servers.vllm import Sglang

from ..support.conversations import V1_APIS, build_request, find_markers
from ..support.history_prompts import find_history_errors
from ..support.processes import PARTS, TEMPLATES, run_process, run_proxy
from ..support.prompts import (
    find_conversation_errors,
    post_request,
    search_policy_twice,
)


def run_sglang(template_name, *flags):
    command = [
        *(PARTS / "vllm/bin/python", "-m", "tests.hosts.sglang_server"),
        *(PARTS / "smol", TEMPLATES / f"{template_name}.jinja", "{port}", *flags),
    ]
    env = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(PARTS / "sglang")}
    return run_process(command, env=env, timeout_seconds=600)


def fetch_prompt(target, api, request):
    """Return the prompt, which the stub engine echoes, or the error response."""
    response = post_request(target, api, request)
    if response.is_error:
        return response
    return DIALECTS[api].parse_completion(response.json()).text


@pytest.fixture(scope="module", params=["qwen3_8", "llama3_1"])
def servers(request):
    """Yield a template's name, SGLang with that template, and the proxy."""
    with (
        run_sglang(request.param) as sglang,
        run_proxy(sglang.url) as proxy,
    ):
        yield request.param, sglang, proxy


@pytest.mark.parametrize("api", V1_APIS)
def test_random_conversations_render_each_text_once_in_place(servers, api):
    _, sglang, proxy = servers

    def fetch_by_alias(api, request):  # SGLang's Responses route checks the model name
        target = proxy if request["model"] == "m" else inline_proxy
        return fetch_prompt(target, api, request | {"model": "m"})

    with run_proxy(sglang.url, "--policy", "inline") as inline_proxy:
        assert find_conversation_errors(fetch_by_alias, api) == {}
    assert f"Policy for 'm' on {api}" in proxy.log
    assert "SGLang renders every probe" in proxy.log


@pytest.mark.parametrize("api", V1_APIS)
def test_histories_render_each_text_once(servers, api):
    _, _, proxy = servers
    assert find_history_errors(partial(fetch_prompt, proxy), api) == {}


@pytest.mark.parametrize("api", V1_APIS)
def test_probes_give_the_policy_that_real_requests_need(servers, api):
    _, sglang, _ = servers
    fetch_real_prompt = partial(fetch_prompt, sglang)
    expected, actual = search_policy_twice(fetch_real_prompt, Sglang(), sglang.url, api)
    if api == "messages":  # SGLang makes notes of its own where we make ours
        expected = replace(expected, placement=actual.placement)
    if api == "responses":
        # With no count route, two differences are not corrected: only `/tokenize`
        # validates schemas, and only the real route rejects a hosted tool.
        differences = actual.unsupported_features ^ expected.unsupported_features
        assert differences == {"invalid-keywords", "hosted-tools"}
        actual = replace(actual, repairs=actual.repairs - {"tool-schemas"})
    assert str(actual) == str(expected)


@pytest.mark.parametrize("effort_level", ["high", "xhigh"])
def test_effort_is_changed_to_a_level_that_survives_conversion(servers, effort_level):
    """SGLang turns `xhigh` into `max` on Messages. Qwen3.8 rejects that and `high`."""
    template_name, sglang, proxy = servers
    request = build_request("U", "messages", output_config={"effort": effort_level})
    is_rejected = post_request(sglang, "messages", request).is_error
    assert is_rejected == (template_name == "qwen3_8")
    assert find_markers(fetch_prompt(proxy, "messages", request)) == ["U0"]
    assert "Learned" not in proxy.log


def test_middleware_probes_its_own_application():
    request = build_request("DDUU")
    with run_sglang("gemma", "--middleware") as sglang:
        prompt = fetch_prompt(sglang, "chat", request)
        assert find_markers(prompt) == find_markers(request)
        assert sglang.log.count("SGLang renders every probe") == 1
