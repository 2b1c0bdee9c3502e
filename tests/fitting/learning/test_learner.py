"""The learner, through `DevRoleTransport` where no clock or event needs injecting."""

import asyncio
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import httpx2
import pytest

from devrole_middleware import DevRoleTransport, Policy
from devrole_middleware.core.dialects import DIALECTS
from devrole_middleware.fitting.backend import Backend
from devrole_middleware.fitting.blocking import run_blocking
from devrole_middleware.fitting.learning.learner import (
    LEARNED_POLICY_TTL_SECONDS,
    LearningEvent,
    PolicyLearner,
)
from devrole_middleware.fitting.policy_config import PolicyConfig
from devrole_middleware.fitting.probes import build_probe_request, find_markers
from devrole_middleware.fitting.resolver import PolicyResolver
from devrole_middleware.fitting.senders import BlockingSender
from devrole_middleware.request.parsing import parse_request

from ...support.opaque_backend import (
    COMPLETION_TEXT,
    REJECTION_FORMATS,
    OpaqueBackend,
    build_error,
)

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
    response = backend.handle_request(str(request.url), request.content, headers)
    headers = {"content-type": response.content_type}
    stream = httpx2.ByteStream(response.body)
    return httpx2.Response(response.status, headers=headers, stream=stream)


def create_client(backend, **options):
    inner = httpx2.MockTransport(lambda request: forward_request(backend, request))
    return httpx2.Client(transport=DevRoleTransport(inner, **options))


class LearnerHarness:
    """A resolver and a learner with a manual clock."""

    def __init__(self, template_name):
        self.backend = OpaqueBackend(template_name)
        self.time = 0.0
        self.lines = []
        self.events = Counter()
        self.policy_config = PolicyConfig(Policy())
        self.resolver = PolicyResolver(clock=lambda: self.time)
        self.learner = PolicyLearner(
            self.resolver,
            log=self.lines.append,
            on_event=lambda event: self.events.update([event]),
            clock=lambda: self.time,
        )

    def create_handler(self, role_sequence, *, url=CHAT_URL, api_key="good"):
        headers = [("authorization", api_key)]
        backend = Backend(url, BlockingSender(self.backend.send_probe), headers)
        data = json.dumps(build_body(role_sequence)).encode()
        resolution = run_blocking(
            self.resolver.resolve_policy("alias", "chat", self.policy_config, backend)
        )
        request = parse_request(data, DIALECTS["chat"])
        return self.learner.create_retry_handler(request, resolution, backend)

    def count_search_requests(self, role_sequence, **keywords):
        self.backend.requests.clear()
        run_blocking(self.create_handler(role_sequence, **keywords).learn_policy())
        return len(self.backend.requests)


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
    body = build_body("UU", max_tokens=500, stream=True, user="someone")
    create_client(backend).post(CHAT_URL, json=body, headers={"authorization": "key"})
    assert {headers["authorization"] for headers in backend.headers} == {"key"}
    assert 3 < count_synthetic_requests(backend) <= 20
    for request in filter(is_synthetic, backend.requests):
        assert request.keys() <= {"model", "messages", "tools", "max_tokens"}
        assert request["max_tokens"] == 1


@pytest.mark.parametrize(
    ("status", "expected_count"), [(401, 0), (429, 0), (503, 0), (400, 2), (404, 2)]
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


def test_concurrent_threads_share_one_search():
    reference = OpaqueBackend("mistral_nemo")
    create_client(reference).post(CHAT_URL, json=build_body("SUU"))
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


async def send_concurrently(backend, role_sequences):
    """Send the requests so that all have arrived before any gets its response."""
    barrier = asyncio.Barrier(len(role_sequences))
    bodies = [build_body(role_sequence) for role_sequence in role_sequences]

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
    assert count_synthetic_requests(backend) <= 20
    assert len(backend.requests) - count_synthetic_requests(backend) == 2 * CLIENT_COUNT


async def test_waiter_searches_if_the_shared_policy_does_not_suffice():
    backend = OpaqueBackend("mistral_large_4")
    responses = await send_concurrently(backend, ["AU", "UEU", "AUEUO"])
    assert all(response.is_success for response in responses)


async def test_waiters_do_not_each_search_if_nothing_fits():
    backend = OpaqueBackend("gemma3")
    role_sequences = ["S" + "UA" * index + "UCT" for index in range(CLIENT_COUNT)]
    responses = await send_concurrently(backend, role_sequences)
    assert {response.status_code for response in responses} == {400}
    assert count_synthetic_requests(backend) <= 20


def test_learned_policy_is_logged_with_its_flags_and_counted():
    harness = LearnerHarness("qwen3_8")
    handler = harness.create_handler("SCT")
    assert run_blocking(handler.learn_policy()) == Policy(repairs={"user-first"})
    assert harness.lines == [
        "Learned a policy for 'alias' on chat: hoist, user-first. "
        "To make it permanent: --policy hoist --repair user-first"
    ]
    assert harness.events == {
        LearningEvent.SYNTHETIC_REQUEST: len(harness.backend.requests),
        LearningEvent.POLICY_LEARNED: 1,
        LearningEvent.RETRY: 1,
    }


def test_request_that_searched_is_retried_only_once():
    harness = LearnerHarness("gemma3")
    handler = harness.create_handler("SUU")
    assert run_blocking(handler.learn_policy())
    harness.backend.requests.clear()
    assert run_blocking(handler.learn_policy()) is None
    assert not harness.backend.requests


def test_synthetic_responses_requests_have_the_minimum_limit_and_are_not_stored():
    backend = OpaqueBackend("gemma3")
    body = build_body("UU", "responses", store=True)
    assert create_client(backend).post(f"{ROOT_URL}/v1/responses", json=body).is_success
    requests = filter(is_synthetic, backend.requests)
    assert {(each["max_output_tokens"], each["store"]) for each in requests} == {
        (16, False)
    }


def test_provider_that_needs_no_rewriting_has_no_handler():
    url = "https://chatgpt.com/backend-api/codex/chat/completions"
    assert LearnerHarness("gemma3").create_handler("UU", url=url) is None


def test_request_rejected_after_a_search_is_retried_without_another():
    harness = LearnerHarness("gemma3")
    late_handler = harness.create_handler("UAUU")
    policy = run_blocking(harness.create_handler("UU").learn_policy())
    harness.backend.requests.clear()
    assert run_blocking(late_handler.learn_policy()) == policy
    assert not harness.backend.requests


def test_request_that_no_policy_changes_causes_no_search():
    assert LearnerHarness("gemma3").count_search_requests("UAU") == 0


def test_learned_policy_expires():
    harness = LearnerHarness("gemma3")
    assert harness.count_search_requests("UU")
    harness.time += LEARNED_POLICY_TTL_SECONDS - 1
    assert not harness.count_search_requests("UU")
    harness.time += 2
    assert harness.count_search_requests("UU")


def test_structure_that_nothing_fits_is_not_searched_for_ten_minutes():
    harness = LearnerHarness("gemma3")
    assert harness.count_search_requests("SUCT")
    assert "under every policy" in harness.lines[0]
    harness.time += 599
    assert not harness.count_search_requests("SUCT")
    harness.time += 2
    assert harness.count_search_requests("SUCT")
    assert harness.count_search_requests("UU")


def test_failed_search_backs_off_exponentially_for_that_client_only():
    harness = LearnerHarness("gemma3")
    backend = harness.backend
    backend.intercept = lambda _: (
        backend.headers[-1]["authorization"] == "bad" and build_error(429)
    )
    search_times = []
    for harness.time in range(40):
        if harness.count_search_requests("UU", api_key="bad"):
            search_times.append(harness.time)
    assert search_times == [0, 5, 15, 35]
    assert run_blocking(harness.create_handler("UU").learn_policy()).alternate


@pytest.mark.parametrize(("failure_count", "is_learned"), [(1, True), (2, False)])
def test_first_synthetic_request_is_resent_once_after_a_disconnect(
    failure_count, is_learned
):
    harness = LearnerHarness("gemma3")

    def reset_connection(body):
        if len(harness.backend.requests) <= failure_count:
            raise ConnectionResetError

    harness.backend.intercept = reset_connection
    assert bool(run_blocking(harness.create_handler("UU").learn_policy())) == is_learned
    assert {each["connection"] for each in harness.backend.headers} == {"close"}


@pytest.mark.parametrize("route", ["/v1/chat/completions/render", "/tokenize"])
def test_route_that_generates_nothing_has_no_handler(route):
    assert LearnerHarness("gemma3").create_handler("UU", url=ROOT_URL + route) is None
