"""Server detection, and each server's render route, against the mock."""

import pytest

from devrole_middleware.fitting.backend import HTTPResponse

from ...support.resolver import GEMMA, UNFITTED, ResolverHarness, summarize_policy


def list_paths(harness):
    return [request.path for request in harness.server.received_requests]


@pytest.mark.parametrize(
    ("kind", "server_name"),
    [
        ("llama.cpp", "llama.cpp"),
        ("llama-swap", "llama.cpp"),
        ("ollama", "Ollama"),
        ("vllm", "vLLM"),
        ("sglang", "SGLang"),
        ("koboldcpp", "KoboldCpp"),
    ],
)
def test_server_is_detected_without_generation(kind, server_name):
    harness = ResolverHarness(kind, {"org/m": "gemma"})
    resolution = harness.resolve_policy("org/m")
    assert resolution.server.name == server_name
    assert summarize_policy(resolution) == GEMMA
    assert "/v1/chat/completions" not in list_paths(harness)
    assert ("/api/chat" in list_paths(harness)) == (kind == "ollama")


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
    assert "/api/chat" not in list_paths(harness)


def test_koboldcpp_probes_define_no_tools():
    harness = ResolverHarness("koboldcpp", {None: "qwen3"})
    assert harness.resolve_policy().is_verified
    assert not any("tools" in each.body for each in harness.server.received_requests)


@pytest.mark.parametrize(
    ("kind", "api", "is_affected"),
    [
        ("vllm", "chat", False),
        ("vllm", "responses", False),
        ("vllm", "messages", True),
        ("sglang", "responses", True),
        ("sglang", "messages", True),
    ],
)
def test_notes_are_used_only_where_the_converter_lifts(kind, api, is_affected):
    for lifts_system_messages in (False, True):
        harness = ResolverHarness(kind, {"m": "llama3"})
        harness.server.lifts_system_messages = lifts_system_messages
        uses_notes = harness.resolve_policy(api=api).policy.placement == "hoist"
        assert uses_notes == (is_affected and lifts_system_messages)


def test_vllm_with_disabled_render_routes_is_probed_through_tokenize():
    harness = ResolverHarness("vllm", {"m": "gemma"})
    harness.server.intercept = lambda request: (
        request.path.endswith("/render") and HTTPResponse(403, b"{}")
    )
    assert summarize_policy(harness.resolve_policy(api="messages")) == GEMMA


@pytest.mark.parametrize("status", [302, 401, 403, 404])
def test_vllm_key_failure_is_not_cached_as_lifting(status):
    harness = ResolverHarness("vllm", {"m": "llama3"})
    harness.server.intercept = lambda request: (
        request.path.startswith("/v1/")
        and request.headers["authorization"] == "wrong"
        and HTTPResponse(status, b"{}")
    )
    harness.resolve_policy(headers={"authorization": "wrong"}, api="messages")
    actual = harness.resolve_policy(headers={"authorization": "right"}, api="messages")
    assert actual.policy.placement == "rename"
