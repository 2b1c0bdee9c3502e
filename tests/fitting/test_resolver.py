"""PolicyResolver: precedence, revalidation, backoff and isolation between clients."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from devrole_middleware.fitting.backend import Backend, HTTPResponse
from devrole_middleware.fitting.blocking import run_blocking
from devrole_middleware.fitting.policy_config import PolicyConfig
from devrole_middleware.fitting.resolution import Limitation, PolicySource
from devrole_middleware.fitting.resolver import get_root_url
from devrole_middleware.fitting.senders import BlockingSender
from devrole_middleware.fitting.store import Backoff, Topic
from devrole_middleware.policy import Policy

from ..support.fake_inference_server import FakeInferenceServer
from ..support.processes import wait_until
from ..support.resolver import (
    DEFAULT_CONFIG,
    GEMMA,
    QWEN3,
    UNFITTED,
    URL,
    ResolverHarness,
    summarize_policy,
)

DEEP_JSON = b'{"error":' * 200_000 + b"1" + b"}" * 200_000


def count_search_requests(kind, template):
    harness = ResolverHarness(kind, {"m": template})
    harness.resolve_policy()
    return harness.request_count


def test_fresh_profile_sends_no_request():
    harness = ResolverHarness("llama.cpp", {"m": "gemma"})
    first_resolution = harness.resolve_policy()
    request_count = harness.request_count
    harness.now += 1.4
    assert harness.resolve_policy(headers={"x-key": "other"}) is first_resolution
    assert harness.request_count == request_count
    assert summarize_policy(first_resolution) == GEMMA
    assert first_resolution.source is PolicySource.RENDER_ENDPOINT
    assert first_resolution.is_verified


def test_choice_is_logged_once_with_limitations():
    harness = ResolverHarness("llama.cpp", {"m": "gemma3"})
    for _ in range(3):
        resolution = harness.resolve_policy()
        harness.now += 3
    [line] = harness.log_lines
    assert line.startswith(f"Policy for 'm' on chat: {resolution.policy} (llama.cpp")
    assert "cannot render tool calls and results" in line
    assert "serve a model or a chat template that supports them" in line
    assert Limitation.TOOL_RESULTS in resolution.limitations


def test_each_upstream_has_its_own_profile():
    harness = ResolverHarness("llama.cpp", {"m": "gemma"})
    other_server = FakeInferenceServer("vllm", {"m": "qwen3"})
    other_backend = Backend("http://other.test/v1", BlockingSender(other_server.send))
    assert summarize_policy(harness.resolve_policy()) == GEMMA
    other = run_blocking(
        harness.resolver.resolve_policy("m", "chat", DEFAULT_CONFIG, other_backend)
    )
    assert summarize_policy(other) == QWEN3


def test_model_names_with_one_fingerprint_share_a_search():
    harness = ResolverHarness("llama.cpp", {None: "gemma"})
    harness.resolve_policy("first")
    harness.server.received_requests.clear()
    assert summarize_policy(harness.resolve_policy("second")) == GEMMA
    paths = {request.path for request in harness.server.received_requests}
    assert "/apply-template" not in paths


def test_stale_profile_follows_a_new_template_or_server():
    harness = ResolverHarness("llama.cpp", {None: "gemma"})
    for kind, templates, expected in (
        ("llama.cpp", {None: "gemma"}, GEMMA),
        ("llama.cpp", {None: "qwen3"}, QWEN3),
        ("vllm", {"m": "gemma"}, GEMMA),
        ("ollama", {"m": "qwen3"}, QWEN3),
        ("llama.cpp", {"m": "gemma"}, GEMMA),
    ):
        harness.server.kind = kind
        harness.server.templates = templates
        harness.now += 2
        assert summarize_policy(harness.resolve_policy()) == expected


def test_stale_profile_is_revalidated_with_one_request():
    harness = ResolverHarness("llama.cpp", {None: "gemma"})
    harness.resolve_policy()
    harness.server.received_requests.clear()
    harness.now += 3600
    assert summarize_policy(harness.resolve_policy()) == GEMMA
    assert harness.request_count == 1


def test_invalidation_revalidates_a_fresh_profile():
    harness = ResolverHarness("llama.cpp", {None: "gemma"})
    harness.resolve_policy()
    harness.server.templates[None] = "qwen3"
    harness.resolver.invalidate_upstream("http://other.test")
    assert summarize_policy(harness.resolve_policy()) == GEMMA
    harness.resolver.invalidate_upstream("http://upstream.test:8080/v1")
    assert summarize_policy(harness.resolve_policy()) == QWEN3


def test_invalidation_ends_a_backoff():
    harness = ResolverHarness("other", {None: "gemma"})
    harness.resolve_policy()
    harness.server.kind = "llama.cpp"
    assert summarize_policy(harness.resolve_policy()) == UNFITTED
    harness.resolver.invalidate_upstream(URL)
    assert summarize_policy(harness.resolve_policy()) == GEMMA


async def test_expiring_profile_does_not_block_a_task():
    harness = ResolverHarness("llama.cpp", {"m": "gemma"})
    await harness.resolve_policy_async()
    harness.server.templates["m"] = "qwen3"
    event = harness.server.blocking_events["m"] = asyncio.Event()
    harness.now += 1.7
    assert summarize_policy(await harness.resolve_policy_async()) == GEMMA
    event.set()
    while summarize_policy(await harness.resolve_policy_async()) != QWEN3:
        assert asyncio.all_tasks() != {asyncio.current_task()}
        await asyncio.sleep(0)


def test_expiring_profile_does_not_block_a_thread():
    harness = ResolverHarness("llama.cpp", {"m": "gemma"})
    harness.resolve_policy()
    harness.server.templates["m"] = "qwen3"
    event = Event()
    harness.server.intercept = lambda request: event.wait() and None
    harness.now += 1.7
    assert summarize_policy(harness.resolve_policy()) == GEMMA
    event.set()
    wait_until(lambda: summarize_policy(harness.resolve_policy()) == QWEN3)


def test_concurrent_threads_share_one_search():
    harness = ResolverHarness("vllm", {"m": "gemma"})
    with ThreadPoolExecutor(16) as executor:
        resolutions = list(executor.map(harness.resolve_policy, ["m"] * 16))
    assert set(map(summarize_policy, resolutions)) == {GEMMA}
    assert harness.request_count == count_search_requests("vllm", "gemma")


async def test_concurrent_tasks_share_one_search():
    harness = ResolverHarness("vllm", {"m": "gemma"})
    resolutions = await asyncio.gather(
        *(harness.resolve_policy_async(headers={"x-key": str(n)}) for n in range(20))
    )
    assert set(map(summarize_policy, resolutions)) == {GEMMA}
    assert harness.request_count == count_search_requests("vllm", "gemma")


async def test_search_does_not_block_other_models():
    harness = ResolverHarness("llama.cpp", {"a": "gemma", "b": "qwen3"})
    event = harness.server.blocking_events["a"] = asyncio.Event()
    blocked_task = asyncio.create_task(harness.resolve_policy_async("a"))
    assert summarize_policy(await harness.resolve_policy_async("b")) == QWEN3
    assert not blocked_task.done()
    event.set()
    assert summarize_policy(await blocked_task) == GEMMA


async def test_search_continues_after_its_client_is_cancelled():
    harness = ResolverHarness("vllm", {"m": "gemma"})
    tasks = [asyncio.create_task(harness.resolve_policy_async()) for _ in range(2)]
    while not harness.request_count:
        await asyncio.sleep(0)
    tasks[0].cancel()
    assert summarize_policy(await tasks[1]) == GEMMA
    assert harness.request_count == count_search_requests("vllm", "gemma")


def test_async_resolution_without_asyncio_sends_no_probe():
    harness = ResolverHarness("llama.cpp", {"m": "gemma"})
    with pytest.raises(StopIteration) as stop:
        harness.resolve_policy_async().send(None)
    assert summarize_policy(stop.value.value) == UNFITTED
    assert harness.request_count == 0


@pytest.mark.parametrize("status", [302, 400, 403, 404, 429, 500, 502])
def test_client_failure_does_not_affect_other_clients(status):
    harness = ResolverHarness("llama.cpp", {"m": "gemma"})
    harness.server.intercept = lambda request: (
        "origin" in request.headers and HTTPResponse(status, b"")
    )
    for _ in range(5):
        bad_resolution = harness.resolve_policy(headers={"origin": "http://a.test"})
        assert summarize_policy(bad_resolution) == UNFITTED
    assert summarize_policy(harness.resolve_policy()) == GEMMA


async def test_waiting_client_retries_with_its_own_credentials():
    harness = ResolverHarness("llama.cpp", {"m": "gemma"}, key="right")
    resolutions = await asyncio.gather(
        harness.resolve_policy_async(headers={"authorization": "wrong"}),
        harness.resolve_policy_async(headers={"authorization": "right"}),
    )
    assert summarize_policy(resolutions[1]) == GEMMA
    assert "failed: HTTP 401" in harness.log_lines[0]
    assert "wrong" not in "".join(harness.log_lines)


def test_one_failure_does_not_affect_the_next_request():
    harness = ResolverHarness("ollama", {"m": "gemma"})
    harness.server.intercept = lambda request: (
        "chat" in request.path and HTTPResponse(500, b'{"error": "load failed"}')
    )
    resolution = harness.resolve_policy()
    assert summarize_policy(resolution) == UNFITTED
    assert "billing-line" in resolution.policy.repairs
    harness.server.intercept = lambda request: None
    assert summarize_policy(harness.resolve_policy()) == GEMMA


@pytest.mark.parametrize("status", [400, 401, 404, 500, 503])
@pytest.mark.parametrize("success_count", [0, 12])
def test_failed_search_keeps_the_previous_policy(status, success_count):
    harness = ResolverHarness("llama.cpp", {"m": "gemma"})
    harness.resolve_policy()
    harness.server.templates["m"] = "qwen3"
    harness.server.queued_statuses = [None] * success_count + [status] * 1000
    harness.now += 3
    assert summarize_policy(harness.resolve_policy()) == GEMMA
    harness.server.queued_statuses = []
    assert summarize_policy(harness.resolve_policy()) == QWEN3


@pytest.mark.parametrize("success_count", [4, 9, 20])
def test_transient_500_is_not_cached_as_a_rejection(success_count):
    expected = ResolverHarness("llama.cpp", {"m": "qwen3"}).resolve_policy().policy
    harness = ResolverHarness("llama.cpp", {"m": "qwen3"})
    harness.server.queued_statuses = [None] * success_count + [500] * 3
    assert harness.resolve_policy().policy == expected


def test_template_change_during_a_search_is_not_cached():
    harness = ResolverHarness("llama.cpp", {"m": "qwen3"})

    def replace_template(request):
        if harness.request_count == 12:
            harness.server.templates["m"] = "gemma"

    harness.server.intercept = replace_template
    assert "changed during the search" in harness.resolve_policy().reason
    assert summarize_policy(harness.resolve_policy()) == GEMMA


@pytest.mark.parametrize("status", [200, 400])
@pytest.mark.parametrize(
    "body", [DEEP_JSON, b"\xff", b"[]", b'{"prompt": 1}'], ids=range(4)
)
def test_malformed_response_is_a_failed_probe(status, body):
    harness = ResolverHarness("llama.cpp", {"m": "gemma"})
    harness.server.intercept = lambda request: (
        request.path == "/apply-template" and HTTPResponse(status, body)
    )
    resolution = harness.resolve_policy()
    assert (summarize_policy(resolution), resolution.is_verified) == (UNFITTED, False)


@pytest.mark.parametrize("fault", [302, 401, 404, 500, TimeoutError()], ids=repr)
def test_failures_back_off(fault):
    def inject_fault(request):
        if isinstance(fault, Exception):
            raise fault
        return HTTPResponse(fault, b"")

    harness = ResolverHarness("other", {None: "gemma"})
    harness.server.intercept = inject_fault
    probe_times = set()
    for _ in range(120):
        request_count = harness.request_count
        assert summarize_policy(harness.resolve_policy()) == UNFITTED
        if harness.request_count > request_count:
            probe_times.add(harness.now)
        harness.now += 0.125
    assert 1 <= len(probe_times) <= 7

    harness.server.kind = "llama.cpp"
    harness.server.intercept = lambda request: None
    harness.now += 30
    assert summarize_policy(harness.resolve_policy()) == GEMMA


@pytest.mark.parametrize("fault", [502, 503, ConnectionError()], ids=repr)
def test_first_request_after_a_server_starts_is_fitted(fault):
    def inject_fault(request):
        if isinstance(fault, Exception):
            raise fault
        return HTTPResponse(fault, b"")

    harness = ResolverHarness("llama.cpp", {None: "gemma"})
    harness.server.intercept = inject_fault
    for _ in range(10):
        assert summarize_policy(harness.resolve_policy()) == UNFITTED
    harness.server.intercept = lambda request: None
    assert summarize_policy(harness.resolve_policy()) == GEMMA


@pytest.mark.parametrize("header", ["traceparent", "x-unknown-counter"])
def test_per_request_header_does_not_defeat_the_backoff(header):
    harness = ResolverHarness("other", {None: "gemma"})
    for index in range(50):
        harness.resolve_policy(headers={header: str(index)})
    assert harness.request_count <= 4 * 4


def test_bad_header_variants_do_not_block_a_valid_client():
    harness = ResolverHarness("llama.cpp", {"m": "gemma"}, key="k")
    harness.server.intercept = lambda request: (
        "bad" in request.headers.get("origin", "") and HTTPResponse(404, b"")
    )
    for index in range(3):
        harness.resolve_policy(headers={"authorization": "k", "origin": f"bad{index}"})
    resolution = harness.resolve_policy(headers={"authorization": "k", "origin": "ok"})
    assert summarize_policy(resolution) == GEMMA


@pytest.mark.parametrize("response", [None, HTTPResponse(404, b"Not Found")])
def test_unknown_model_does_not_affect_other_models(response):
    harness = ResolverHarness("vllm", {"m": "gemma"})
    harness.server.intercept = lambda request: request.model == "absent" and response
    for _ in range(3):
        assert summarize_policy(harness.resolve_policy("absent")) == UNFITTED
    assert summarize_policy(harness.resolve_policy()) == GEMMA


def test_explicit_fields_override_the_profile():
    harness = ResolverHarness("vllm", {"strict": "gemma", "lenient": "qwen3"})
    fields = frozenset({"placement", "alternate", "note"})
    config = PolicyConfig(Policy("inline", note="[{text}]"), fields)
    strict = harness.resolve_policy("strict", config=config)
    lenient = harness.resolve_policy("lenient", config=config)
    assert summarize_policy(strict) == ("inline", False, False)
    assert summarize_policy(lenient) == QWEN3
    assert strict.policy.note == lenient.policy.note == "[{text}]"
    assert "renders every probe" not in strict.reason
    assert "renders every probe" in lenient.reason


def test_developer_role_is_renamed_only_on_messages():
    harness = ResolverHarness("vllm", {"m": "muse_spark"})
    assert harness.resolve_policy(api="chat").policy.placement in ("off", "keep")
    assert harness.resolve_policy(api="messages").policy.placement == "rename"


def test_final_policy_sends_no_probe():
    harness = ResolverHarness("llama.cpp", {"m": "gemma"})
    config = PolicyConfig(Policy("rename"), is_final=True)
    resolution = harness.resolve_policy(config=config)
    assert (resolution.policy, resolution.source) == (config.policy, "operator")
    assert not harness.request_count and resolution.learning_key is None


def test_fit_false_disables_probes_model_names_and_learning():
    harness = ResolverHarness("llama.cpp", {None: "gemma"}, fit=False)
    resolution = harness.resolve_policy("gemma-2-9b-it")
    assert resolution.policy == Policy()
    assert not harness.request_count and resolution.learning_key is None


def test_hosted_provider_is_not_probed():
    url = "https://api.openai.com/v1/chat/completions"
    harness = ResolverHarness("vllm", {None: "gemma"}, url=url)
    resolution = harness.resolve_policy("gpt-5")
    assert (resolution.policy, resolution.source) == (Policy("rename"), "url")
    assert not harness.request_count


def test_profile_outlasts_the_render_endpoint():
    harness = ResolverHarness("llama.cpp", {None: "gemma"})
    harness.resolve_policy()
    harness.server.kind = "other"
    harness.now += 2
    assert summarize_policy(harness.resolve_policy()) == GEMMA


def test_failures_of_many_model_names_do_not_evict_a_profile():
    harness = ResolverHarness("vllm", {"m": "gemma"})
    harness.resolve_policy()
    for index in range(1100):
        harness.resolver.store.start_backoff(
            Topic.PROBE_FAILURE, index, "", Backoff(1, 1)
        )
    assert len(harness.resolver.store.list_entries(Topic.PROBE_FAILURE)) == 1024
    harness.server.received_requests.clear()
    assert summarize_policy(harness.resolve_policy()) == GEMMA
    assert not harness.request_count


@pytest.mark.parametrize("root_url", ["http://h:11434", "https://h/v1/tenant"])
@pytest.mark.parametrize(
    "path",
    [
        *("", "/", "/v1", "/v1/", "/v1/chat/completions", "/chat/completions"),
        *("/v1/messages/count_tokens", "/v1/responses/render", "/api/chat"),
    ],
)
def test_get_root_url_removes_the_api_path(root_url, path):
    assert get_root_url(root_url + path) == root_url
