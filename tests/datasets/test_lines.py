import json
import tracemalloc
from itertools import permutations

import pytest

from devrole_middleware.datasets.errors import InvalidRowError
from devrole_middleware.datasets.lines import LineRewriter
from devrole_middleware.settings import load_settings

from ..support.conversations import APIS, build_request, encode_json, rewrite_json


def rewrite_line(value, **options):
    line = LineRewriter(load_settings(options)).rewrite_line(encode_json(value))
    return json.loads(line) if line else None


@pytest.mark.parametrize("api", APIS)
def test_batch_line_without_url_is_detected_from_its_body(api):
    body = build_request("UCTSUI", api)
    assert rewrite_line({"custom_id": "1", "body": body}) == {
        "custom_id": "1",
        "body": rewrite_json(body, api),
    }


@pytest.mark.parametrize("texts", ["a", ["a", "b"]])
def test_embeddings_line_without_url_is_unchanged(texts):
    assert rewrite_line({"custom_id": "1", "body": {"input": texts}}) is None


def test_batch_request_with_prefill_is_not_training_row():
    body = build_request("UADUA")
    assert rewrite_line({"body": body}) == {"body": rewrite_json(body, policy="hoist")}


def test_anthropic_batch_for_claude_is_unchanged():
    params = build_request("USU", "messages", model="claude-opus-4-5")
    assert rewrite_line({"params": params}) is None


@pytest.mark.parametrize(
    ("model", "options"), [("claude-opus-4-5", {"policy": "hoist"}), ("m", {})]
)
def test_anthropic_batch_is_rewritten_for_other_model_or_placement(model, options):
    params = build_request("USU", "messages", model=model)
    expected = {"params": rewrite_json(params, "messages")}
    assert rewrite_line({"params": params}, **options) == expected


def test_lone_surrogate_in_batch_line_is_replaced():
    line = rewrite_line({"body": build_request("U", user="\ud83d")})
    assert line == {"body": build_request("U", user="\ufffd")}


def test_result_does_not_depend_on_previous_line():
    rows = [build_request("UCTSUI", api) for api in APIS]
    rows += [{"prompt": rows[0]["messages"]}, {"body": rows[1]}]
    rows += [build_request("SDUA", system="<S0>"), build_request("UDU", system="a")]
    for previous_row, row in permutations(rows, 2):
        line_rewriter = LineRewriter(load_settings({}))
        line_rewriter.rewrite_line(encode_json(previous_row))
        new_line = line_rewriter.rewrite_line(encode_json(row))
        assert json.loads(new_line) == rewrite_line(row)


@pytest.mark.parametrize(
    "template",
    [b'{"messages":[%b[]]}', b'{"chosen":[%b[]]}', b'{"body":{"input":[%b[]]}}'],
)
def test_value_limit_applies_before_decoding(template):
    line = template % (b"[]," * 3_000_000)
    line_rewriter = LineRewriter(load_settings({}))
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRowError):
            line_rewriter.rewrite_line(line)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < len(line)


@pytest.mark.parametrize(("fit", "expected_count"), [(True, 1), (False, 2)])
def test_model_name_selects_policy_unless_fit_is_off(fit, expected_count):
    request = build_request("DUU", model="mistralai/Mistral-Nemo-Instruct-2407")
    messages = rewrite_line({"body": request}, fit=fit)["body"]["messages"]
    assert [each["role"] for each in messages].count("user") == expected_count
