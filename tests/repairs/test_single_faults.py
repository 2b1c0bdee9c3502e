"""A repair takes effect when its fault is the only one in the request."""

import pytest

from devrole_middleware import Policy

from ..support.conversations import build_request, rewrite_json
from ..support.rewriting import capture_report

LEGACY_POLICY = Policy(repairs={"legacy-calls"})


@pytest.mark.parametrize("api", ["chat", "ollama"])
def test_function_call_with_no_result_becomes_a_tool_call(api):
    function = {"name": "lookup", "arguments": "{}"}
    request = build_request("UA", api)
    request["messages"][1]["function_call"] = function
    message = rewrite_json(request, api, LEGACY_POLICY)["messages"][1]
    assert "function_call" not in message
    assert [call["function"] for call in message["tool_calls"]] == [function]


@pytest.mark.parametrize("api", ["chat", "ollama"])
def test_function_role_with_no_call_becomes_a_tool_result(api):
    request = build_request("UU", api)
    request["messages"][1]["role"] = "function"
    assert rewrite_json(request, api, LEGACY_POLICY)["messages"][1]["role"] == "tool"


def test_effort_level_repair_leaves_the_conversation_unchanged():
    request = build_request("UAU", reasoning_effort="high")
    policy = Policy(effort_levels={"low", "xhigh"})
    assert rewrite_json(request, policy=policy) == request | {
        "reasoning_effort": "xhigh"
    }
    assert capture_report(request, policy=policy).repaired == ("reasoning-effort",)


def test_null_content_beside_a_call_is_a_valid_content_type():
    request = build_request("UCT")
    request["messages"][1]["content"] = None
    assert rewrite_json(request, policy=Policy(repairs={"content-types"})) == request
