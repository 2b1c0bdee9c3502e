"""A rewrite costs the backend and the host no more than the client's own request."""

import random

import pytest
from anthropic.types import ToolUseBlock
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionMessage
from openai.types.responses import ResponseFunctionToolCall

from devrole_middleware import Policy, rewrite
from devrole_middleware.policy import PLACEMENTS, REPAIR_NAMES

from ..support.conversations import (
    APIS,
    build_request,
    encode_json,
    get_items_field,
    rewrite_json,
)
from ..support.histories import (
    IMAGE,
    build_call,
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


def build_wide_request(generator, api, item_count, field_size):
    """Build a request with one long field among `item_count` items."""
    long_text = "x" * field_size
    call_ids = [f"c{index}" for index in range(item_count)]
    messages = generator.choice(
        [
            [build_calls(*call_ids, content="Text."), build_result("c0", "r"), USER],
            [build_calls(long_text), *[build_result(None, "r")] * item_count],
            [build_calls(build_call(None, name=long_text), *call_ids), USER],
            [build_message("assistant", "a")] * item_count,
            [USER, build_message("system", "s")] * item_count,
        ]
    )
    request = convert_history([USER, *messages], api)
    items = request[get_items_field(api)]
    field_name = generator.choice(["name", "weight", "id", "cache_control", "other"])
    index = generator.randrange(min(3, len(items)))
    items[index] = {field_name: long_text} | items[index]
    return request


@pytest.mark.parametrize("api", APIS)
@settings(max_examples=150)
@given(seed=st.integers(0, 2**32))
def test_output_is_within_a_constant_factor_of_the_input(api, seed):
    generator = random.Random(seed)
    policy = Policy(
        generator.choice(PLACEMENTS),
        system_role=generator.random() < 0.5,
        alternate=generator.random() < 0.5,
        repairs=generator.sample(REPAIR_NAMES, generator.choice([4, 16, 30])),
    )
    body = encode_json(build_wide_request(generator, api, 40, 10_000))
    assert len(rewrite(body, api, policy)) < 4 * len(body)


@pytest.mark.parametrize("api", APIS)
def test_rejected_image_does_not_fail_the_next_request(api):
    policy = Policy(repairs={"unsupported-images"})
    messages = [build_message("user", [IMAGE])]
    assert rewrite_history(messages, api, policy) == "user: (image)"
    assert rewrite_history([*messages, USER], api, policy) == (
        "user: [An image was removed, because this model does not accept images.]"
        " | user: Hi"
    )


@pytest.mark.parametrize(
    ("api", "request_fields"),
    [
        ("responses", {"instructions": "Persona", "previous_response_id": "resp_1"}),
        ("responses", {"instructions": "Persona", "conversation": "conv_1"}),
        ("messages", {"system": "Persona", "thread": {"type": "continue"}}),
    ],
)
def test_system_field_is_not_stored_again_at_each_turn(api, request_fields):
    body = encode_json({get_items_field(api): [USER], **request_fields})
    assert rewrite(body, api, Policy(system_role=False)) is body


@pytest.mark.parametrize(
    "request_fields",
    [
        {"input": [], "previous_response_id": "resp_1"},
        {"input": [{"type": "item_reference", "id": "ctc_1"}]},
    ],
)
def test_output_of_a_stored_custom_call_keeps_its_type(request_fields):
    output = {"type": "custom_tool_call_output", "call_id": "a", "output": "Done."}
    body = encode_json(request_fields | {"input": [*request_fields["input"], output]})
    assert rewrite(body, "responses", Policy(repairs={"legacy-calls"})) is body


@pytest.mark.parametrize(
    "thinking",
    [
        {"type": "thinking", "thinking": "t", "signature": "SIG"},
        {"type": "redacted_thinking", "data": "b3BhcXVl"},
    ],
)
def test_signed_thinking_block_keeps_its_prefix(thinking):
    reminder = build_message("system", "Reminder", clear_at="next_user_message")
    answer = build_message("assistant", [thinking])
    first, second = (
        rewrite_json({"messages": messages}, "messages")["messages"]
        for messages in ([USER, reminder], [USER, reminder, answer, USER])
    )
    assert second == [*first, answer, USER]


BILLING_LINE = build_message("system", "x-anthropic-billing-header: cc_version=1;")


def test_billing_line_does_not_become_the_user_turn():
    [message] = rewrite([build_message("system", "Be brief."), BILLING_LINE])
    assert message["role"] == "system"
    assert message["content"][1]["text"] == BILLING_LINE["content"]


def test_billing_line_is_removed_from_a_system_prompt_that_becomes_a_note():
    messages = [BILLING_LINE, build_message("system", "Be brief."), USER]
    actual = rewrite(messages, policy=Policy(system_role=False, note="{text}"))
    assert actual == [build_message("user", "Be brief.\n\nHi")]


def replace_call_with_sdk_object(items, form):
    if form == "message":
        items[1] = ChatCompletionMessage.model_validate(items[1])
    elif form == "tool_calls":
        items[1]["tool_calls"] = ChatCompletionMessage.model_validate(
            items[1]
        ).tool_calls
    elif form == "item":
        items[1] = ResponseFunctionToolCall.model_validate(items[1])
    else:
        items[1]["content"] = [ToolUseBlock.model_validate(items[1]["content"][0])]


@pytest.mark.parametrize(
    ("api", "form"),
    [
        ("chat", "message"),
        ("chat", "tool_calls"),
        ("responses", "item"),
        ("messages", "block"),
    ],
)
def test_sdk_object_as_call_keeps_the_id_of_its_result(api, form):
    messages = [USER, build_calls("call_1"), build_result("call_1", "ok")]
    items = convert_history(messages, api)[get_items_field(api)]
    policy = Policy(repairs={"short-call-ids"})
    expected = rewrite(items, api, policy)
    replace_call_with_sdk_object(items, form)
    assert rewrite(items, api, policy) == expected
    assert (
        rewrite(items, api, Policy(repairs={"tool-call-ids", "orphan-results"}))
        is items
    )


def test_placeholder_result_that_takes_a_cached_note_keeps_its_type():
    request = build_request("UCK", "messages")
    actual = rewrite_json(request, "messages", Policy(repairs={"missing-results"}))
    [block] = actual["messages"][-1]["content"]
    assert (block["type"], block["cache_control"]) == (
        "tool_result",
        {"type": "ephemeral"},
    )


def test_orphan_text_follows_results_that_come_after_a_text_block():
    results = [build_result("lost", "o"), USER, build_result("a", "ok")]
    request = convert_history([build_calls("a"), *results], "messages")
    *_, text, result = request["messages"]
    text["content"] = [{"type": "text", "text": "Hi"}, *result["content"]]
    request["messages"].pop()
    actual = rewrite_json(request, "messages", Policy(repairs={"orphan-results"}))
    assert format_history(actual, "messages") == (
        "call a | user: Hi | result a: ok | user: <tool_result>\no\n</tool_result>"
    )
