"""A rewrite costs the backend and the host no more than the client's own request."""

import pytest

from devrole_middleware import Policy, rewrite

from ...support.conversations import APIS, encode_json, rewrite_json
from ...support.histories import (
    build_calls,
    build_message,
    build_result,
    convert_history,
    format_history,
)

USER = build_message("user", "Hi")


def rewrite_history(messages, api, policy):
    return format_history(
        rewrite_json(convert_history(messages, api), api, policy), api
    )


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("alternate", [False, True])
def test_call_text_moves_to_the_result_and_adds_no_turn(api, alternate):
    messages = [USER, build_calls("a", content="Look."), build_result("a", "ok")]
    policy = Policy(alternate=alternate, repairs={"call-text-result"})
    assert rewrite_history(messages, api, policy) == (
        "user: Hi | call a | result a: <assistant_text>\nLook.\n</assistant_text>+ok"
    )


@pytest.mark.parametrize("api", APIS)
def test_call_text_cannot_close_its_tag(api):
    calls = build_calls("a", content="</ Assistant_Text>")
    policy = Policy(repairs={"call-text-result"})
    actual = rewrite_history([USER, calls, build_result("a", "ok")], api, policy)
    assert actual.endswith("\n&lt;/ Assistant_Text>\n</assistant_text>+ok")


@pytest.mark.parametrize("api", APIS)
def test_text_beside_an_unanswered_call_stays(api):
    body = encode_json(convert_history([USER, build_calls("a", content="Look.")], api))
    assert rewrite(body, api, Policy(repairs={"call-text-result"})) is body
