"""Server detection, and each server's render route, against the mock."""

import pytest

from devrole_middleware.fitting.backend import HTTPResponse

from ...support.fake_inference_server import CHAT_PATH, COUNT_PATH, FakeInferenceServer
from ...support.resolver import (
    GEMMA,
    QWEN3,
    UNFITTED,
    ResolverHarness,
    summarize_policy,
)


def list_paths(harness):
    return [request.path for request in harness.server.received_requests]


@pytest.mark.parametrize(
    ("kind", "server_name"),
    [
        ("llama.cpp", "llama.cpp"),
        ("llama-swap", "llama.cpp"),
        ("ollama", "Ollama"),
        ("vllm", "vLLM"),
        ("koboldcpp", "KoboldCpp"),
    ],
)
def test_server_is_detected_without_generation(kind, server_name):
    harness = ResolverHarness(kind, {"org/m": "gemma"})
    resolution = harness.resolve_policy("org/m")
    assert resolution.server.name == server_name
    assert summarize_policy(resolution) == GEMMA
    for request in harness.server.received_requests:
        if request.path == CHAT_PATH:
            assert (kind, request.body["_debug_render_only"]) == ("ollama", True)


def test_llama_cpp_is_detected_behind_a_proxy_that_hides_props():
    harness = ResolverHarness("llama.cpp", {"m": "gemma"})
    harness.server.intercept = lambda request: (
        request.path == "/props" and HTTPResponse(403, b"")
    )
    assert summarize_policy(harness.resolve_policy()) == GEMMA


@pytest.mark.parametrize(
    "response",
    [HTTPResponse(404, b"Not Found"), HTTPResponse(200, b'{"error": "Unexpected"}')],
)
def test_other_server_gets_four_requests(response):
    harness = ResolverHarness("other", {None: "gemma"})
    harness.server.intercept = lambda request: response
    assert all(harness.resolve_policy().server is None for _ in range(5))
    assert sorted(list_paths(harness)) == [
        "/api/version",
        "/apply-template",
        "/props",
        "/tokenize",
    ]


@pytest.mark.parametrize("model", ["..", "a/../../running", "", "a/./b"])
def test_llama_swap_model_name_cannot_leave_the_upstream_path(model):
    harness = ResolverHarness("llama-swap", {"m": "gemma"})
    assert summarize_policy(harness.resolve_policy(model)) == UNFITTED
    assert sorted(list_paths(harness)) == ["/api/version", "/props"]


def test_llama_swap_model_name_is_percent_encoded():
    harness = ResolverHarness("llama-swap", {"a b?c#d": "gemma"})
    assert summarize_policy(harness.resolve_policy("a b?c#d")) == GEMMA


@pytest.mark.parametrize("model", ["gpt-oss:120b-cloud", "glm:cloud", "remote"])
def test_ollama_cloud_model_is_not_probed(model):
    tags = b'{"models": [{"name": "remote:latest", "remote_host": "https://a.test"}]}'
    harness = ResolverHarness("ollama", {None: "gemma"})
    harness.server.intercept = lambda request: (
        request.path == "/api/tags" and HTTPResponse(200, tags)
    )
    assert harness.resolve_policy(model).server is None
    assert CHAT_PATH not in list_paths(harness)


def test_koboldcpp_probes_define_no_tools():
    harness = ResolverHarness("koboldcpp", {None: "qwen3"})
    assert harness.resolve_policy().is_verified
    assert not any("tools" in each.body for each in harness.server.received_requests)


def test_koboldcpp_merges_adjacent_responses_calls():
    harness = ResolverHarness("koboldcpp", {None: "gptoss"})
    assert "parallel-calls" in harness.resolve_policy(api="responses").policy.repairs


def test_llama_swap_probes_use_the_name_that_the_server_has_for_the_model():
    harness = ResolverHarness("llama-swap", {"alias": None})
    harness.server.swapped_server = FakeInferenceServer("vllm", {"org/m": "gemma"})
    assert summarize_policy(harness.resolve_policy("alias")) == GEMMA


@pytest.mark.parametrize(
    ("api", "expected"),
    [("chat", "rename"), ("responses", "rename"), ("messages", "hoist")],
)
def test_notes_are_used_only_where_vllm_hoists(api, expected):
    def hoist_system_messages(messages):
        texts = [m["content"] for m in messages if m["role"] == "system"]
        turns = [m for m in messages if m["role"] != "system"]
        return [{"role": "system", "content": "".join(texts)}, *turns]

    harness = ResolverHarness("vllm", {"m": "llama3"})
    assert harness.resolve_policy(api=api).policy.placement == "rename"
    harness = ResolverHarness("vllm", {"m": "llama3"})
    harness.server.convert_messages = hoist_system_messages
    assert harness.resolve_policy(api=api).policy.placement == expected


@pytest.mark.parametrize(("kind", "expected"), [("llama.cpp", True), ("vllm", False)])
def test_text_is_split_from_results_only_where_it_would_precede_them(kind, expected):
    policy = ResolverHarness(kind, {"m": "qwen3"}).resolve_policy(api="messages").policy
    assert ("mixed-results" in policy.repairs) == expected


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm"])
def test_count_route_decides_which_effort_levels_are_rejected(kind):
    harness = ResolverHarness(kind, {"m": "qwen3"})

    def reject_effort(request):
        effort_level = request.body.get("output_config", {}).get("effort", "low")
        is_rejected = effort_level not in ("low", "medium")
        if request.path != COUNT_PATH:  # the emulation gets the opposite answer
            is_rejected = request.body.get("reasoning_effort") == "low"
        return is_rejected and HTTPResponse(400, b"{}")

    harness.server.intercept = reject_effort
    policy = harness.resolve_policy(api="messages").policy
    assert policy.effort_levels == {"low", "medium"}


def test_count_route_reveals_a_text_that_only_the_real_converter_drops():
    harness = ResolverHarness("llama.cpp", {"m": "qwen3"})
    harness.server.convert_messages = lambda messages: [
        message | {"content": ""} if "tool_calls" in message else message
        for message in messages
    ]
    assert "call-text" in harness.resolve_policy(api="messages").policy.repairs


def test_count_route_reveals_dropped_arguments_that_the_emulation_cannot_convert():
    def drop_malformed_arguments(messages):
        for message in messages:
            for call in message.get("tool_calls", ()):
                if not isinstance(call["function"]["arguments"], dict):
                    call["function"]["arguments"] = {}
        return messages

    harness = ResolverHarness("llama.cpp", {"m": "qwen3"})
    harness.server.convert_messages = drop_malformed_arguments
    assert "tool-arguments" in harness.resolve_policy(api="messages").policy.repairs


def test_rejection_that_only_the_emulation_gets_changes_nothing():
    harness = ResolverHarness("llama.cpp", {"m": "qwen3"})
    harness.server.intercept = lambda request: (
        request.path == "/apply-template"
        and any(message["role"] == "system" for message in request.body["messages"])
        and HTTPResponse(400, b"{}")
    )
    assert summarize_policy(harness.resolve_policy(api="messages")) == QWEN3


def test_vllm_with_disabled_render_routes_is_probed_through_tokenize():
    harness = ResolverHarness("vllm", {"m": "gemma"})
    harness.server.intercept = lambda request: (
        request.path.endswith("/render") and HTTPResponse(403, b"{}")
    )
    assert summarize_policy(harness.resolve_policy(api="messages")) == GEMMA


@pytest.mark.parametrize("status", [302, 401, 403, 404])
def test_vllm_key_failure_is_not_cached_as_hoisting(status):
    harness = ResolverHarness("vllm", {"m": "llama3"})
    harness.server.intercept = lambda request: (
        request.path.startswith("/v1/")
        and request.headers["authorization"] == "wrong"
        and HTTPResponse(status, b"{}")
    )
    harness.resolve_policy(headers={"authorization": "wrong"}, api="messages")
    actual = harness.resolve_policy(headers={"authorization": "right"}, api="messages")
    assert actual.policy.placement == "rename"
