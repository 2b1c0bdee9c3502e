"""Pipeline: the per-request policy, dry runs, and what probes take from a request."""

import asyncio
import json

import pytest

from devrole_middleware.apis import DIALECTS
from devrole_middleware.errors import RequestError
from devrole_middleware.fitting.backend import Backend, HTTPResponse
from devrole_middleware.fitting.blocking import run_blocking
from devrole_middleware.fitting.senders import AsyncSender, BlockingSender
from devrole_middleware.pipeline import Pipeline
from devrole_middleware.policy import Policy
from devrole_middleware.settings import load_settings

from .support.conversations import build_request, encode_json
from .support.fake_inference_server import FakeInferenceServer


@pytest.fixture(params=["sync", "async"])
def process_request(request):
    """Return a function that sends a body through a new pipeline to `server`."""

    def process_request(
        body, server=None, *, api="chat", headers=(), policy=None, **options
    ):
        pipeline = Pipeline(load_settings(options))
        is_sync = request.param == "sync"
        backend = None
        if server:
            sender = AsyncSender(server.send_async)
            if is_sync:
                sender = BlockingSender(server.send)
            backend = Backend("http://upstream.test", sender, headers, "key=1")
        coroutine = pipeline.process_request(
            encode_json(body),
            DIALECTS[api],
            backend=lambda model: backend,
            policy=policy,
        )
        return run_blocking(coroutine) if is_sync else asyncio.run(coroutine)

    return process_request


def list_roles(body):
    return [message["role"] for message in json.loads(body)["messages"]]


def test_request_is_rewritten_under_the_fitted_policy(process_request):
    server = FakeInferenceServer("llama.cpp", {"m": "gemma3"})
    processed = process_request(build_request("UDU"), server)
    assert list_roles(processed.body) == ["system", "user"]


@pytest.mark.parametrize("policy", ["rename", Policy("rename")])
def test_per_request_policy_overrides_every_source(process_request, policy):
    server = FakeInferenceServer("llama.cpp", {"m": "gemma3"})
    body = build_request("UDU")
    processed = process_request(body, server, policy=policy, models={"m": "inline"})
    assert list_roles(processed.body) == ["user", "system", "user"]
    assert not server.received_requests


def test_dry_run_reports_but_forwards_the_original(process_request):
    reports = []
    body = build_request("UD")
    processed = process_request(body, dry_run=True, on_rewrite=reports.append)
    assert processed.body is None
    assert processed.result.body == process_request(body).body
    assert len(reports) == 1


def test_dry_run_logs_a_rejection_but_does_not_raise(process_request, caplog):
    caplog.set_level("INFO", "devrole_middleware")
    with pytest.raises(RequestError):
        process_request(build_request("UD"), max_body_size=10)
    assert process_request(build_request("UD"), max_body_size=10, dry_run=True) is None
    assert "would reject a request with 413 request_too_large" in caplog.text


def test_request_with_no_conversation_sends_no_probe(process_request):
    server = FakeInferenceServer("ollama", {"m": "gemma"})
    body = build_request("", "ollama", keep_alive=0)
    assert process_request(body, server, api="ollama").body is None
    assert not server.received_requests


def test_probes_repeat_credentials_but_not_body_headers(process_request):
    server = FakeInferenceServer("llama.cpp", {"m": "gemma"})
    names = ["X-Tenant", "Content-Encoding", "Content-Length", "Idempotency-Key"]
    process_request(build_request("U"), server, headers=[(name, "1") for name in names])
    assert {name for each in server.received_requests for name in each.headers} == {
        "x-tenant",
        "content-type",
    }


def test_ollama_probes_repeat_only_load_options(process_request):
    server = FakeInferenceServer("ollama", {"m": "gemma"})
    options = {"num_ctx": 16, "stop": "END", "num_predict": 99}
    body = build_request("U", "ollama", options=options, shift=False, keep_alive=0)
    process_request(body, server, api="ollama")
    probes = [each.body for each in server.received_requests if each.body]
    assert probes
    for probe in probes:
        assert probe["options"] == {"num_ctx": 16, "num_predict": 1}
        assert (probe["shift"], probe["truncate"]) == (False, False)
        assert "keep_alive" not in probe


@pytest.mark.parametrize("value", [b"1e999", b"[[]]", b"null"])
def test_invalid_load_option_is_not_repeated(value):
    server = FakeInferenceServer("ollama", {"m": "qwen3"})
    body = b'{"model": "m", "messages": [{"role": "user", "content": "Hi"}], '
    body += b'"shift": %b, "options": {"num_ctx": %b}}' % (value, value)
    backend = Backend("http://upstream.test", BlockingSender(server.send))
    pipeline = Pipeline(load_settings({}))
    processed = run_blocking(
        pipeline.process_request(body, DIALECTS["ollama"], backend=backend)
    )
    assert processed.resolution.is_verified


def create_ollama_server(context_length, *, truncates):
    """Create a mock that records each render of a client's conversation."""
    server = FakeInferenceServer("ollama", {"m": "qwen3_8"})
    server.overflow_checks = []

    def intercept_request(request):
        if request.path == "/api/ps":
            models = [{"name": "m:latest", "context_length": context_length}]
            return HTTPResponse(200, encode_json({"models": models}))
        if request.body.get("truncate"):
            server.overflow_checks.append(request)
            prompt = json.dumps(request.body["messages"][2 * truncates :])
            content = {"_debug_info": {"rendered_template": prompt}}
            return HTTPResponse(200, encode_json(content))

    server.intercept = intercept_request
    return server


@pytest.mark.parametrize("truncates", [False, True])
def test_notes_are_hoisted_only_if_ollama_truncates(process_request, truncates):
    reports = []
    server = create_ollama_server(256, truncates=truncates)
    body = build_request("SUASUAU")
    processed = process_request(
        body, server, models={"m": "inline"}, on_rewrite=reports.append
    )
    assert (b"<system-reminder>" in processed.body) != truncates
    assert [report.placement for report in reports] == [
        "hoist-all" if truncates else "inline"
    ]


@pytest.mark.parametrize(
    ("role_sequence", "context_length"), [("SUASUAU", 4096), ("SDUAU", 256)]
)
def test_overflow_check_needs_a_note_and_a_long_body(
    process_request, role_sequence, context_length
):
    server = create_ollama_server(context_length, truncates=True)
    body = build_request(role_sequence)
    assert process_request(body, server, models={"m": "inline"}).body
    assert not server.overflow_checks
