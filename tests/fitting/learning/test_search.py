import json

import pytest

from devrole_middleware import Policy, rewrite
from devrole_middleware.apis import DIALECTS
from devrole_middleware.fitting.backend import ProbeError
from devrole_middleware.fitting.blocking import run_blocking
from devrole_middleware.fitting.learning.search import (
    NoPolicy,
    PolicySearch,
)
from devrole_middleware.fitting.learning.synthetic import SyntheticRequest
from devrole_middleware.fitting.probes import build_probe_request

from ...support.opaque_backend import OpaqueBackend, build_error


def run_search(backend, role_sequence, api="chat", fixed_fields=frozenset()):
    return search_request(
        backend, build_probe_request(role_sequence, api), api, fixed_fields
    )


def search_request(backend, body, api="chat", fixed_fields=frozenset()):
    request = SyntheticRequest(api, body, {})
    search = PolicySearch(
        backend.create_generator(api), request, Policy(), fixed_fields
    )
    result = run_blocking(search.find_policy(None))
    assert len(backend.requests) < 40
    return result


@pytest.mark.parametrize("api", DIALECTS)
def test_search_adds_only_the_needed_change(api):
    policy = run_search(OpaqueBackend("qwen3_8"), "SCT", api)
    assert policy == Policy(repairs={"user-first"})


@pytest.mark.parametrize("api", DIALECTS)
def test_search_prevents_a_drop_that_the_rejected_request_does_not_show(api):
    """With `alternate` alone, Nemo drops the system prompt in every tool loop."""
    policy = run_search(OpaqueBackend("mistral_nemo"), "SUU", api)
    assert (policy.alternate, policy.system_role) == (True, False)


def test_search_keeps_the_system_role_if_a_repair_prevents_the_drop():
    policy = run_search(OpaqueBackend("gemma3"), "SUU")
    assert policy == Policy(alternate=True, repairs={"system-blocks"})


@pytest.mark.parametrize(
    ("template_name", "role_sequence", "repair"),
    [("gptoss", "SUO", "parallel-calls"), ("mistral_nemo", "AU", "call-text-result")],
)
def test_search_prevents_drops_in_tool_calls(template_name, role_sequence, repair):
    assert repair in run_search(OpaqueBackend(template_name), role_sequence).repairs


def test_accepted_structure_costs_one_request():
    backend = OpaqueBackend("gemma3")
    assert run_search(backend, "SUAU") is NoPolicy.STRUCTURE_ACCEPTED
    assert len(backend.requests) == 1


def test_transient_failure_of_the_first_request_teaches_nothing():
    backend = OpaqueBackend("qwen3")
    backend.intercept = lambda _: len(backend.requests) == 1 and build_error(500)
    assert run_search(backend, "SUU") is NoPolicy.STRUCTURE_ACCEPTED


def test_policy_that_loses_text_is_not_returned():
    backend = OpaqueBackend("mistral_nemo")
    result = run_search(backend, "SUUCT", fixed_fields={"system_role"})
    assert result is NoPolicy.NOTHING_FITS


def test_fixed_field_is_not_changed():
    result = run_search(OpaqueBackend("gemma3"), "SUU", fixed_fields={"alternate"})
    assert result == Policy(repairs={"system-blocks"})


def test_lossy_repair_is_not_learned():
    backend = OpaqueBackend("qwen3")
    backend.intercept = lambda body: "image_url" in str(body) and build_error(400)
    request = build_probe_request("UAU")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    request["messages"][0]["content"] = [image]
    assert search_request(backend, request) is NoPolicy.NOTHING_FITS


def test_backend_with_no_usage_teaches_nothing():
    backend = OpaqueBackend("mistral_nemo")
    backend.count_tokens = lambda _: 0
    assert run_search(backend, "SUU") is NoPolicy.NO_TOKEN_COUNTS


@pytest.mark.parametrize("status", [400, 401, 429, 500, 503])
def test_outage_at_any_point_of_the_search_teaches_nothing(status):
    reference = OpaqueBackend("gemma3")
    run_search(reference, "SUU")
    for count in range(len(reference.requests)):
        backend = OpaqueBackend("gemma3")
        backend.intercept = lambda _, backend=backend, count=count: (
            len(backend.requests) > count and build_error(status)
        )
        with pytest.raises(ProbeError):
            run_search(backend, "SUU")
        if status not in (400, 500):
            assert len(backend.requests) == count + 1


def test_spent_budget_leaves_a_policy_that_renders_the_request():
    backend = OpaqueBackend("mistral_nemo")
    role_sequence = "KAUUEUOUXTUPTTAAUCT"
    policy = run_search(backend, role_sequence)
    request = rewrite(build_probe_request(role_sequence), "chat", policy)
    backend.handle_request("/v1/chat/completions", json.dumps(request))
    assert "mark0k2" in backend.prompts[-1]
    assert "mark18t1" in backend.prompts[-1]
