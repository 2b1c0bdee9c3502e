import json
import re
import tomllib
from itertools import pairwise

import pytest

from devrole_middleware.apis import DIALECTS
from devrole_middleware.checking.client import find_key_variable
from devrole_middleware.fitting.probes import Rejection
from devrole_middleware.proxy.upstream import Upstream

from ..support.opaque_backend import (
    OpaqueBackend,
    Response,
    build_error,
    run_opaque_backend,
)
from ..support.processes import find_free_port, run_cli

INSTRUCTION_ROLES = ("system", "developer")


def render_all(messages, tools=()):
    return json.dumps(list(messages))


def reject_developer(messages, tools=()):
    if any(message["role"] == "developer" for message in messages):
        return Rejection("Unexpected role.\x1b[2J")
    return render_all(messages)


def reject_late_instructions(messages, tools=()):
    if any(message["role"] == "system" for message in messages[1:]):
        return Rejection("System message must be at the beginning.")
    return reject_developer(messages)


def reject_consecutive_users(messages, tools=()):
    if ("user", "user") in pairwise(message["role"] for message in messages):
        return Rejection("Roles must alternate.")
    return render_all(messages)


def drop_instructions(messages, tools=()):
    return render_all(
        message
        for index, message in enumerate(messages)
        if message["role"] not in INSTRUCTION_ROLES
        or (index, message["role"]) == (0, "system")
    )


def generate_instructed_word(prompt):
    words = re.findall(r"single word (\w+)", prompt)
    return f" {words[-1].title()}.\n" if words else "Paris"


def create_backend(render, rejection_format="LM Studio"):
    backend = OpaqueBackend(render, rejection_format)
    backend.generate_text = generate_instructed_word
    return backend


def run_check(backend, *flags, env=None):
    with run_opaque_backend(backend) as url:
        return run_cli("check", url, "--model", "m", "--trials", 1, *flags, env=env)


def get_verdicts(backend, api="chat"):
    """Return the exit status, the placement, and the verdict of each check."""
    process = run_check(backend, "--api", api, "--json")
    results = json.loads(process.stdout)
    checks = results["tests"] | results["shapes"]
    verdicts = {name: each["verdict"] for name, each in checks.items()}
    return process.returncode, results["policy"]["placement"], verdicts


@pytest.mark.parametrize("api", ["chat", "responses", "ollama"])
@pytest.mark.parametrize(
    ("render", "expected_status", "expected_placement", "expected_verdicts"),
    [
        (render_all, 0, "off", "pass/pass/pass/accepted/accepted"),
        (reject_developer, 1, "rename", "fail/fail/fail/accepted/refused"),
        (reject_late_instructions, 1, "hoist", "fail/fail/fail/refused/refused"),
        (
            drop_instructions,
            1,
            "hoist",
            "pass/fail/fail/silently dropped/silently dropped",
        ),
    ],
)
def test_check_classifies_the_backend(
    api, render, expected_status, expected_placement, expected_verdicts
):
    status, placement, verdicts = get_verdicts(create_backend(render), api)
    names = ("accepted", "steered", "precedence", "S U S U", "U D U")
    assert "/".join(verdicts[name] for name in names) == expected_verdicts
    if (api, expected_placement) == ("responses", "off"):
        expected_placement = "keep"  # its converter drops hosted calls and files
    assert (status, placement) == (expected_status, expected_placement)


@pytest.mark.parametrize("name", ["mlx-lm", "OpenRouter", "llama-swap"])
def test_check_recognises_the_rejection_format(name):
    process = run_check(create_backend(reject_late_instructions, name))
    row = "  S U S U     refused           System message must be at the beginning.\n"
    assert row in process.stdout


def test_missing_usage_gives_unknown_verdicts_and_a_warning():
    backend = create_backend(render_all)
    backend.count_tokens = lambda _: 0
    process = run_check(backend)
    assert "  U D U       unknown" in process.stdout
    assert "Policy to use: hoist\n  Not verified:" in process.stdout


def test_model_that_follows_no_instruction_gets_unknown_verdicts():
    status, _, verdicts = get_verdicts(OpaqueBackend(render_all))
    assert (status, verdicts["steered"], verdicts["precedence"]) == (
        0,
        *["unknown"] * 2,
    )


def test_messages_api_is_sent_no_developer_role():
    backend = create_backend(reject_late_instructions)
    _, placement, verdicts = get_verdicts(backend, "messages")
    assert (placement, verdicts["S U C T S"]) == ("hoist", "refused")
    assert "D U" not in verdicts
    assert "developer" not in json.dumps(backend.requests)


def test_transient_failures_change_no_verdict():
    backend = create_backend(render_all)
    statuses = {4: 500, 9: 429, 20: 503, 30: 429}
    backend.intercept = lambda _: (
        len(backend.requests) in statuses
        and build_error(statuses[len(backend.requests)])
    )
    assert get_verdicts(backend) == get_verdicts(create_backend(render_all))


def test_every_request_has_the_output_limit_under_the_accepted_name():
    backend = create_backend(render_all)
    backend.intercept = lambda body: (
        "max_tokens" in body and build_error(400, "Use max_completion_tokens.")
    )
    assert run_check(backend, "--max-tokens", 99).returncode == 0
    assert {body["max_completion_tokens"] for body in backend.requests[1:]} == {99}


def test_incomplete_response_fails_the_acceptance_test():
    backend = create_backend(render_all)
    body = json.dumps({"status": "incomplete", "output": []}).encode()
    backend.intercept = lambda _: Response(200, body)
    assert get_verdicts(backend, "responses")[2]["accepted"] == "fail"


def test_verdicts_are_printed_before_a_later_failure():
    backend = create_backend(render_all)
    backend.intercept = lambda _: len(backend.requests) > 10 and build_error(402)
    process = run_check(backend)
    assert process.returncode == 2
    assert "  S U         accepted\n" in process.stdout


def test_output_ends_with_flags_and_a_config_entry():
    process = run_check(create_backend(reject_consecutive_users))
    table, _, entry = process.stdout.partition("# Config file entry")
    assert table.endswith(" --policy rename --alternate\n\n")
    expected = {"models": {"m": {"policy": "rename", "alternate": True}}}
    assert tomllib.loads(entry) == expected


def test_output_reports_that_serve_needs_no_flags():
    process = run_check(create_backend(reject_late_instructions))
    assert "Chosen automatically by: devrole serve --upstream http" in process.stdout


def test_output_escapes_the_backend_message():
    assert "role.\\u001b[2J" in run_check(create_backend(reject_developer)).stdout


def test_request_count_is_within_the_documented_limit():
    backend = create_backend("mistral_nemo")
    run_check(backend, "--trials", 3)
    assert 100 < len(backend.requests) <= 200


def test_invalid_key_gives_no_verdict_and_is_redacted():
    backend = create_backend(render_all)
    backend.intercept = lambda _: build_error(401, backend.headers[-1]["authorization"])
    process = run_check(backend, "--json", env={"DEVROLE_API_KEY": "SECRET\n"})
    assert (process.returncode, json.loads(process.stdout)["passed"]) == (2, None)
    assert "Bearer <key>" in process.stderr
    assert "SECRET" not in process.stdout + process.stderr


def test_unknown_model_gives_no_verdict():
    backend = create_backend(render_all)
    backend.intercept = lambda _: build_error(404, "No such model.")
    process = run_check(backend)
    assert process.returncode == 2
    assert "No such model." in process.stderr


def test_unreachable_provider_gives_no_verdict():
    process = run_cli("check", f"127.0.0.1:{find_free_port()}", "--model", "m")
    assert (process.returncode, process.stdout) == (2, "")
    assert "no verdict" in process.stderr


def test_vendor_api_key_is_not_sent_to_other_hosts(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "SECRET")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    chat = DIALECTS["chat"]
    vendor_upstream = Upstream("https://api.openai.com")
    assert find_key_variable(vendor_upstream, chat) == "OPENAI_API_KEY"
    assert find_key_variable(Upstream("https://example.com"), chat) is None
