"""The learner, through `DevRoleTransport`."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest.mock import patch

import httpx2
import pytest

from devrole_middleware import DevRoleTransport, Policy
from devrole_middleware.apis import DIALECTS
from devrole_middleware.fitting.learning import learner
from devrole_middleware.fitting.learning.learner import (
    LEARNED_POLICY_TTL_SECONDS,
)
from devrole_middleware.fitting.probes import (
    build_probe,
    build_probe_request,
    find_markers,
)
from devrole_middleware.pipeline import Pipeline

from ...support.opaque_backend import (
    COMPLETION_TEXT,
    REJECTION_FORMATS,
    OpaqueBackend,
    build_error,
)
from ...support.render_backend import RenderBackend

ROOT_URL = "http://backend.test"
CHAT_URL = f"{ROOT_URL}/v1/chat/completions"
CLIENT_COUNT = 50


def build_body(role_sequence, api="chat", **fields):
    return build_probe_request(role_sequence, api) | {"model": "alias", **fields}


def is_synthetic(body):
    return not find_markers(body)


def count_synthetic_requests(backend):
    return sum(map(is_synthetic, backend.requests))


def forward_request(backend, request):
    headers = request.headers.items()
    response = backend.handle_request(request.url.path, request.content, headers)
    headers = {"content-type": response.content_type}
    stream = httpx2.ByteStream(response.body)
    return httpx2.Response(response.status, headers=headers, stream=stream)


def create_client(backend, **options):
    inner = httpx2.MockTransport(lambda request: forward_request(backend, request))
    return httpx2.Client(transport=DevRoleTransport(inner, **options))


class ClockHarness:
    """A client whose transport has a clock that tests advance."""

    def __init__(self, template_name):
        self.backend = OpaqueBackend(template_name)
        self.time = 0.0
        with patch.dict(Pipeline.__init__.__kwdefaults__, clock=lambda: self.time):
            self.client = create_client(self.backend)

    def count_search_requests(self, role_sequence, api_key="good"):
        self.backend.requests.clear()
        headers = {"authorization": api_key}
        self.client.post(CHAT_URL, json=build_body(role_sequence), headers=headers)
        return count_synthetic_requests(self.backend)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("rejection_format", REJECTION_FORMATS)
def test_rejected_request_is_answered_in_each_format(rejection_format, is_streamed):
    backend = OpaqueBackend("gemma3", rejection_format)
    body = build_body("UDU", stream=is_streamed)
    assert COMPLETION_TEXT in create_client(backend).post(CHAT_URL, json=body).text
    assert sorted(find_markers(backend.prompts[-1])) == sorted(find_markers(body))


@pytest.mark.parametrize("api", DIALECTS)
def test_later_request_uses_the_learned_policy_on_each_api(api):
    backend = OpaqueBackend("mistral_nemo")
    client = create_client(backend)
    url = ROOT_URL + DIALECTS[api].endpoint
    assert client.post(url, json=build_body("SAU", api)).is_success
    backend.requests.clear()
    body = build_body("SUCT", api)
    assert client.post(url, json=body).is_success
    assert len(backend.requests) == 1
    assert sorted(find_markers(backend.prompts[-1])) == sorted(find_markers(body))


def test_policy_is_not_shared_between_models():
    backend = OpaqueBackend("gemma3")
    client = create_client(backend)
    client.post(CHAT_URL, json=build_body("UU"))
    backend.render = OpaqueBackend("qwen3").render
    body = build_body("UU", model="other")
    client.post(CHAT_URL, json=body)
    assert backend.requests[-1] == body


@pytest.mark.parametrize("is_streamed", [False, True])
def test_accepted_request_is_the_only_generation_request(is_streamed):
    backend = OpaqueBackend("gemma3")
    body = build_body("SUAU", stream=is_streamed)
    create_client(backend).post(CHAT_URL, json=body)
    assert backend.requests == [body]


def test_synthetic_requests_have_the_clients_key_and_the_smallest_limit():
    backend = OpaqueBackend("gemma3")
    body = build_body("UU", max_tokens=500, stream=True, temperature=2)
    create_client(backend).post(CHAT_URL, json=body, headers={"authorization": "key"})
    assert {headers["authorization"] for headers in backend.headers} == {"key"}
    assert 3 < count_synthetic_requests(backend) <= 40
    for request in filter(is_synthetic, backend.requests):
        assert request.keys() <= {"model", "messages", "tools", "max_tokens"}
        assert request["max_tokens"] == 1


@pytest.mark.parametrize(
    ("status", "expected_count"), [(401, 0), (429, 0), (503, 0), (400, 3), (404, 3)]
)
def test_unrelated_error_is_passed_on_and_teaches_nothing(status, expected_count):
    backend = OpaqueBackend("qwen3")
    client = create_client(backend)
    backend.intercept = lambda _: build_error(status, f"#{len(backend.requests)}")
    body = build_body("SAUUEU")
    response = client.post(CHAT_URL, json=body)
    assert (response.status_code, response.content) == build_error(status, "#1")[:2]
    assert count_synthetic_requests(backend) == expected_count
    backend.intercept = lambda _: None
    client.post(CHAT_URL, json=body)
    assert backend.requests[-1] == body


def test_content_filter_is_not_bypassed():
    backend = OpaqueBackend("qwen3")
    backend.intercept = lambda body: (
        body["messages"][0] == {"role": "system", "content": "mark0s1"}
        and build_error(400)
    )
    response = create_client(backend).post(CHAT_URL, json=build_body("SUU"))
    assert (response.status_code, len(backend.requests)) == (400, 2)


@pytest.mark.parametrize("options", [{"fit": False}, {"policy": Policy()}])
def test_operator_can_disable_learning(options):
    backend = OpaqueBackend("gemma3")
    response = create_client(backend, **options).post(CHAT_URL, json=build_body("UU"))
    assert (response.status_code, len(backend.requests)) == (400, 1)


def test_concurrent_threads_share_one_search(monkeypatch):
    reference = OpaqueBackend("mistral_nemo")
    create_client(reference).post(CHAT_URL, json=build_body("SUU"))
    learner_class = learner.PolicyLearner

    def create_learner(*arguments):
        time.sleep(0.05)  # as the first import of the learner's module does
        return learner_class(*arguments)

    monkeypatch.setattr(learner, "PolicyLearner", create_learner)
    backend = OpaqueBackend("mistral_nemo")
    barrier = Barrier(CLIENT_COUNT)

    def wait_at_barrier(body):
        if body == build_body("SUU"):
            barrier.wait(60)

    backend.intercept = wait_at_barrier
    client = create_client(backend)
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        responses = executor.map(
            lambda _: client.post(CHAT_URL, json=build_body("SUU")), range(CLIENT_COUNT)
        )
        assert all(response.is_success for response in responses)
    assert count_synthetic_requests(backend) == count_synthetic_requests(reference)


async def send_concurrently(backend, role_sequences, models=("alias",)):
    """Send the requests so that all have arrived before any gets its response."""
    bodies = [build_body(roles, model=m) for roles in role_sequences for m in models]
    barrier = asyncio.Barrier(len(bodies))

    async def handle_request(request):
        if request.content and json.loads(request.content) in bodies:
            await barrier.wait()
        await asyncio.sleep(0)
        return forward_request(backend, request)

    transport = DevRoleTransport(httpx2.MockTransport(handle_request))
    async with httpx2.AsyncClient(transport=transport) as client:
        return await asyncio.gather(*(client.post(CHAT_URL, json=b) for b in bodies))


async def test_concurrent_tasks_with_different_structures_share_one_search():
    backend = OpaqueBackend("gemma3")
    role_sequences = ["UA" * index + "UU" for index in range(CLIENT_COUNT)]
    responses = await send_concurrently(backend, role_sequences)
    assert all(response.is_success for response in responses)
    assert count_synthetic_requests(backend) <= 40
    assert len(backend.requests) - count_synthetic_requests(backend) == 2 * CLIENT_COUNT


async def test_waiter_searches_if_the_shared_policy_does_not_suffice():
    backend = OpaqueBackend("mistral_large_4")
    responses = await send_concurrently(backend, ["AU", "UEU", "AUEUO"])
    assert all(response.is_success for response in responses)


async def test_concurrent_searches_for_many_models_do_not_reach_the_request_limit():
    models = [f"alias-{index}" for index in range(20)]
    responses = await send_concurrently(OpaqueBackend("gemma3"), ["UU"], models)
    assert {response.status_code for response in responses} == {200}


async def test_waiters_do_not_each_search_if_nothing_fits():
    backend = OpaqueBackend("gemma3")
    role_sequences = ["S" + "UA" * index + "UCT" for index in range(CLIENT_COUNT)]
    responses = await send_concurrently(backend, role_sequences)
    assert {response.status_code for response in responses} == {400}
    assert count_synthetic_requests(backend) <= 40


def test_learned_policy_is_logged_with_its_flags(caplog):
    caplog.set_level("INFO", "devrole_middleware")
    create_client(OpaqueBackend("qwen3_8")).post(CHAT_URL, json=build_body("SCT"))
    assert (
        "Learned a policy for 'alias' on chat: hoist, user-first. "
        "To make it permanent: --policy hoist --repair user-first"
    ) in caplog.messages


def test_request_that_searched_is_retried_only_once():
    backend = OpaqueBackend("gemma3")
    backend.intercept = lambda body: not is_synthetic(body) and build_error(400)
    create_client(backend).post(CHAT_URL, json=build_body("SUU"))
    assert len(backend.requests) - count_synthetic_requests(backend) == 2


def test_synthetic_responses_requests_have_the_minimum_limit_and_are_not_stored():
    backend = OpaqueBackend("gemma3")
    body = build_body("UU", "responses", store=True)
    assert create_client(backend).post(f"{ROOT_URL}/v1/responses", json=body).is_success
    requests = filter(is_synthetic, backend.requests)
    assert {(each["max_output_tokens"], each["store"]) for each in requests} == {
        (16, False)
    }


@pytest.mark.parametrize(
    "url",
    ["https://chatgpt.com/backend-api/codex/chat/completions", f"{CHAT_URL}/render"],
)
def test_unchanged_provider_or_route_that_generates_nothing_is_not_searched(url):
    generation_requests = []

    def reject_request(request):
        if request.url == url:
            generation_requests.append(request)
        return httpx2.Response(400)

    transport = DevRoleTransport(httpx2.MockTransport(reject_request))
    httpx2.Client(transport=transport).post(url, json=build_body("UU"))
    assert len(generation_requests) == 1


def test_gateway_that_fails_only_the_probes_is_not_probed_for_each_request():
    backend = OpaqueBackend("qwen3")
    probes = []

    def handle_request(request):
        if request.url == CHAT_URL:
            return forward_request(backend, request)
        probes.append(request)
        return httpx2.Response(502)

    with patch.dict(Pipeline.__init__.__kwdefaults__, clock=lambda: 0.0):
        transport = DevRoleTransport(httpx2.MockTransport(handle_request))
    client = httpx2.Client(transport=transport)
    for _ in range(20):
        assert client.post(CHAT_URL, json=build_body("U")).is_success
    assert len(probes) <= 2 * 4


def test_rejection_corrects_a_probed_policy_and_keeps_its_changes():
    backend = RenderBackend("gemma3")
    backend.intercept = lambda body: (
        body.get("reasoning_effort") == "xhigh" and build_error(400)
    )
    body = build_body("UU", reasoning_effort="xhigh")
    assert create_client(backend).post(CHAT_URL, json=body).is_success
    assert backend.requests[-1]["reasoning_effort"] == "max"
    assert {len(request["messages"]) for request in backend.requests} == {1}


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_backend_that_validates_signatures_costs_two_requests(api):
    backend = OpaqueBackend("qwen3")
    backend.intercept = lambda body: "Oslo" in str(body) and build_error(400)
    probe = build_probe("SUCTUU")
    probe.messages[2]["reasoning_content"] = "Thinking."
    body = build_probe_request(probe, api)
    signed_parts = {
        "chat": lambda: body["messages"][2]["tool_calls"][0],
        "messages": lambda: body["messages"][1]["content"][0],
        "responses": lambda: body["input"][2],
    }
    field = {"chat": "extra_content", "messages": "signature"}.get(api)
    signed_parts[api]()[field or "encrypted_content"] = "signed"
    create_client(backend).post(ROOT_URL + DIALECTS[api].endpoint, json=body)
    assert count_synthetic_requests(backend) == 2


async def test_rejection_is_held_only_while_the_backend_answers(monkeypatch):
    monkeypatch.setattr(learner, "MAX_SILENCE_SECONDS", 0.05)
    backend = OpaqueBackend("gemma3")
    is_released = asyncio.Event()

    async def handle_request(request):
        if len(backend.requests) == 3:
            await is_released.wait()
        return forward_request(backend, request)

    transport = DevRoleTransport(httpx2.MockTransport(handle_request))
    async with httpx2.AsyncClient(transport=transport) as client:
        assert (await client.post(CHAT_URL, json=build_body("UU"))).status_code == 400
        is_released.set()
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
        assert (await client.post(CHAT_URL, json=build_body("UU"))).is_success
    assert len(backend.requests) - count_synthetic_requests(backend) == 2


async def test_rejection_is_held_past_the_limit_if_the_backend_answers(monkeypatch):
    monkeypatch.setattr(learner, "MAX_SILENCE_SECONDS", 0.01)
    backend = OpaqueBackend("gemma3")

    async def handle_request(request):
        await asyncio.sleep(0.002)
        return forward_request(backend, request)

    # On this clock each response takes 2 ms, however loaded the machine is.
    clock = {"clock": lambda: 0.002 * len(backend.requests)}
    with patch.dict(Pipeline.__init__.__kwdefaults__, clock):
        transport = DevRoleTransport(httpx2.MockTransport(handle_request))
    async with httpx2.AsyncClient(transport=transport) as client:
        assert (await client.post(CHAT_URL, json=build_body("UU"))).is_success


def test_request_that_no_policy_changes_causes_no_search():
    assert ClockHarness("gemma3").count_search_requests("UAU") == 0


def test_body_that_is_rejected_again_is_searched_for_another_key_or_later():
    harness = ClockHarness("qwen3")
    harness.backend.intercept = lambda body: not is_synthetic(body) and build_error(400)
    assert harness.count_search_requests("UU") == 1
    assert harness.count_search_requests("UU") == 0
    assert harness.count_search_requests("UU", api_key="other") == 1
    harness.time += 31
    assert harness.count_search_requests("UU") == 1


def test_body_is_not_analysed_during_the_backoff_of_its_client():
    harness = ClockHarness("gemma3")
    harness.backend.intercept = lambda body: is_synthetic(body) and build_error(429)
    assert harness.count_search_requests("UU") == 1
    with patch.object(learner, "list_strictest_policies", side_effect=AssertionError):
        assert harness.count_search_requests("UAUU") == 0


def test_learned_policy_expires():
    harness = ClockHarness("gemma3")
    assert harness.count_search_requests("UU")
    harness.time += LEARNED_POLICY_TTL_SECONDS - 1
    assert not harness.count_search_requests("UU")
    harness.time += 2
    assert harness.count_search_requests("UU")


def test_structure_that_nothing_fits_backs_off_for_that_structure_only(caplog):
    caplog.set_level("INFO", "devrole_middleware")
    harness = ClockHarness("qwen3")
    harness.backend.intercept = lambda body: "tools" in body and build_error(400)
    search_times = []
    for harness.time in range(0, 40, 5):
        if harness.count_search_requests("SUCT"):
            search_times.append(harness.time)
    assert search_times == [0, 5, 15, 35]
    assert "under every policy" in caplog.text
    assert harness.count_search_requests("SUCTU")


def test_failed_search_backs_off_exponentially_for_that_client_only():
    harness = ClockHarness("gemma3")
    backend = harness.backend
    backend.intercept = lambda body: (
        backend.headers[-1]["authorization"] == "bad"
        and is_synthetic(body)
        and build_error(429)
    )
    search_times = []
    for harness.time in range(40):
        if harness.count_search_requests("UU", api_key="bad"):
            search_times.append(harness.time)
    assert search_times == [0, 5, 15, 35]
    assert harness.count_search_requests("UU") > 1


@pytest.mark.parametrize(("failure_count", "is_learned"), [(1, True), (2, False)])
def test_first_synthetic_request_is_resent_once_after_a_disconnect(
    failure_count, is_learned
):
    backend = OpaqueBackend("gemma3")

    def reset_connection(body):
        if 0 < count_synthetic_requests(backend) <= failure_count:
            raise ConnectionResetError

    backend.intercept = reset_connection
    response = create_client(backend).post(CHAT_URL, json=build_body("UU"))
    assert response.is_success == is_learned
    assert {headers["connection"] for headers in backend.headers[1:3]} == {"close"}
