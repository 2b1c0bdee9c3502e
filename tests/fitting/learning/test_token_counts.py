import json

import pytest

from devrole_middleware.apis import DIALECTS, Completion
from devrole_middleware.fitting.backend import ProbeError
from devrole_middleware.fitting.blocking import run_blocking
from devrole_middleware.fitting.learning.token_counts import (
    Outcome,
    TokenCountRenderer,
    parse_generation_response,
)
from devrole_middleware.fitting.probes import Rejection, build_probe_request

from ...support.opaque_backend import REJECTION_FORMATS, OpaqueBackend, build_error


def measure_sequence(backend, role_sequence, api="chat"):
    renderer = TokenCountRenderer(api, backend.create_generator(api))
    run_blocking(renderer.calibrate_padding())
    request = build_probe_request(role_sequence, api)
    return run_blocking(renderer.measure_request(request)).outcome


@pytest.mark.parametrize("api", DIALECTS)
@pytest.mark.parametrize(
    ("role_sequence", "expected"),
    [
        ("SUAU", Outcome.ACCEPTED),
        ("SUU", Outcome.REJECTED),
        ("SUCT", Outcome.DROPPED),
    ],
)
def test_outcome_matches_the_prompt(api, role_sequence, expected):
    backend = OpaqueBackend("mistral_nemo")
    assert measure_sequence(backend, role_sequence, api) is expected


@pytest.mark.parametrize(
    ("ending", "expected"), [("U", Outcome.ACCEPTED), ("UCT", Outcome.DROPPED)]
)
def test_long_conversation_is_measured_with_bounded_padding(ending, expected):
    backend = OpaqueBackend("mistral_nemo")
    assert measure_sequence(backend, "S" + "UA" * 100 + ending) is expected
    assert len(backend.prompts[-1]) - len(backend.prompts[-2]) < 2000


def test_rejection_of_only_the_padded_request_is_a_probe_error():
    backend = OpaqueBackend("qwen3")
    backend.intercept = lambda body: len(str(body)) > 400 and build_error(400)
    with pytest.raises(ProbeError, match="longer texts"):
        measure_sequence(backend, "SUAU")


@pytest.mark.parametrize("name", REJECTION_FORMATS)
def test_each_rejection_format_is_parsed(name):
    status, body, *_ = REJECTION_FORMATS[name]("Roles must alternate.", False)
    assert isinstance(parse_generation_response("chat", status, body), Rejection)


@pytest.mark.parametrize("body", [b"<html>", b"[]", b"{}", b"[" * 100_000, b"\xff"])
def test_malformed_response_is_a_probe_error(body):
    with pytest.raises(ProbeError, match="format"):
        parse_generation_response("chat", 200, body)


def test_response_with_no_usage_counts_zero_tokens():
    body = json.dumps({"choices": [{"message": {"content": "Hi"}}]}).encode()
    assert parse_generation_response("chat", 200, body) == Completion("Hi", True, 0)
