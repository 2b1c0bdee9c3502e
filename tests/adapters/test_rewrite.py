"""`rewrite()` on Python objects and strings."""

import datetime
import enum
import json
import re
import warnings
from types import MappingProxyType

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from devrole_middleware import Policy, rewrite
from devrole_middleware.policy import REPAIR_NAMES

from ..support import strategies
from ..support.conversations import (
    APIS,
    build_request,
    encode_json,
    find_markers,
    get_items_field,
    rewrite_json,
)
from ..support.rewriting import BILLING, UNTAGGED_NOTES, build_text_block

ALL_REPAIRS = Policy(alternate=True, repairs=REPAIR_NAMES)
LONG_TEXT = 'é"\\\n' * 60


def assert_dict_matches_bytes(request, api, policy):
    # A repair that turns an object into text keeps its formatting.
    data = msgspec.json.encode(request)
    expected = json.loads(rewrite(data, api, policy))
    request = json.loads(data)  # equal strings become distinct objects
    assert rewrite(request, api, policy) == expected
    assert request == json.loads(data)
    return expected


@pytest.mark.parametrize("api", APIS)
@given(data=st.data(), policy=strategies.policies, is_padded=st.booleans())
def test_dict_and_str_match_bytes(api, data, policy, is_padded):
    text = json.dumps(data.draw(strategies.requests(api)))
    if is_padded:
        text = text.replace('>"', f">{json.dumps(LONG_TEXT)[1:]}")
        text = re.sub(r'"(call\d)', rf'"{"c" * 200}\1', text)
    expected = assert_dict_matches_bytes(json.loads(text), api, policy)
    assert json.loads(rewrite(text, api, policy)) == expected


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_result_with_long_call_id_is_not_orphan(api):
    text = json.dumps(build_request("UCT", api)).replace("call0", "c" * 200)
    request = json.loads(text)
    assert rewrite(request, api, Policy(repairs={"orphan-results"})) is request


def test_equal_long_names_are_one_speaker():
    messages = [{"role": "user", "content": n, "name": "n" * 200} for n in "ab"]
    [message] = rewrite(messages, policy=Policy(alternate=True))
    assert message["content"] == "a\n\nb"


@pytest.mark.parametrize(
    "content",
    [
        LONG_TEXT + "</tool_result>",
        LONG_TEXT + "< / TOOL_RESULT",
        [
            build_text_block(LONG_TEXT + "<"),
            build_text_block("/tool_result" + LONG_TEXT),
        ],
        {"text": LONG_TEXT},
        [{"text": LONG_TEXT}],
        [LONG_TEXT],
        " " * 200,
        BILLING + LONG_TEXT,
    ],
    ids=lambda content: repr(content)[-20:],
)
@pytest.mark.parametrize(
    ("role_sequence", "index"), [("UO", 1), ("UCT", 2), ("US", 1), ("UAU", 1)]
)
def test_long_content_matches_bytes_under_every_repair(role_sequence, index, content):
    request = build_request(role_sequence)
    request["messages"][index]["content"] = content
    assert_dict_matches_bytes(request, "chat", ALL_REPAIRS)


@pytest.mark.parametrize("api", ["chat", "ollama", "responses"])
@pytest.mark.parametrize(
    "arguments",
    [
        json.dumps({"content": LONG_TEXT}),
        json.dumps(json.dumps({"content": LONG_TEXT})),
        json.dumps({"content": LONG_TEXT})[:-5],
        {"content": LONG_TEXT},
        [{"text": LONG_TEXT}],
    ],
    ids=["valid", "double-encoded", "truncated", "object", "list"],
)
def test_long_arguments_match_bytes_under_every_repair(api, arguments):
    request = build_request("UCT", api)
    call = request[get_items_field(api)][1]
    function = call if api == "responses" else call["tool_calls"][0]["function"]
    function["arguments"] = arguments
    assert_dict_matches_bytes(request, api, ALL_REPAIRS)


def test_long_whitespace_beside_call_is_not_split_off():
    request = build_request("UCT")
    request["messages"][1]["content"] = " " * 200
    assert_dict_matches_bytes(request, "chat", Policy(repairs={"call-text"}))


def test_long_system_blocks_match_bytes_when_flattened():
    request = build_request("SU")
    blocks = [build_text_block("a"), build_text_block("\n\n" + LONG_TEXT)]
    request["messages"][0]["content"] = blocks
    assert_dict_matches_bytes(request, "chat", Policy(repairs={"system-blocks"}))


def test_repeated_long_reasoning_matches_bytes():
    request = build_request("UAU")
    request["messages"][0]["content"] = "u" * len(LONG_TEXT)
    request["messages"][1] |= {"reasoning": LONG_TEXT, "reasoning_content": LONG_TEXT}
    policy = Policy(repairs={"reasoning-fields"})
    message = assert_dict_matches_bytes(request, "chat", policy)["messages"][1]
    assert (message["reasoning_content"], "reasoning" in message) == (LONG_TEXT, False)


def test_equal_long_texts_are_equal_across_columns():
    def build_conversation(*texts):
        roles = ("developer", "user", "assistant")
        return [
            {"role": role, "content": text * 200}
            for role, text in zip(roles, texts, strict=False)
        ]

    row = {
        "system": "x" * 200,
        "prompt": build_conversation("a", "b"),
        "chosen": build_conversation("a", "b", "c"),
    }
    assert rewrite(row)["chosen"][0] == {"role": "system", "content": "a" * 200}


@pytest.mark.parametrize("api", APIS)
def test_list_keeps_system_prompt_as_message(api):
    items = build_request("SUDU", api)[get_items_field(api)]
    new_items = rewrite(items, api, Policy(stored=False))
    assert [(item["role"], find_markers(item)) for item in new_items] == [
        ("system", ["S0", "D2"]),
        ("user", ["U1"]),
        ("user", ["U3"]),
    ]


@pytest.mark.parametrize("api", APIS)
def test_tuple_gives_tuple(api):
    items = build_request("LUCTDU", api)[get_items_field(api)]
    assert rewrite(tuple(items), api) == tuple(rewrite(items, api))


def test_nested_tuples_and_mappings_are_read():
    content = (MappingProxyType(build_text_block("d")),)
    message = MappingProxyType({"role": "developer", "content": content})
    row = MappingProxyType({"id": 1, "messages": (message,)})
    assert rewrite(row) == {"id": 1, "messages": ({"role": "system", "content": "d"},)}


@pytest.mark.parametrize(
    ("body", "api", "expected_placement"),
    [
        (build_request("UADUA")["messages"], None, "hoist"),
        (build_request("UADUA"), "chat", "hoist"),
        (build_request("UADUA"), None, "inline"),
        (build_request("UADUA", weight=1), "chat", "inline"),
        ({"messages": build_request("UADUA")["messages"]}, "chat", "inline"),
    ],
    ids=["list", "request", "row", "weighted-row", "row-with-api"],
)
def test_final_assistant_turn_selects_inline_only_in_row(body, api, expected_placement):
    assert rewrite(body, api) == rewrite(body, api, expected_placement) != body


def test_list_with_weights_defaults_to_inline():
    messages = build_request("UADUA")["messages"]
    messages[1]["weight"] = 1
    assert rewrite(messages) == rewrite(messages, policy="inline") != messages


def test_policy_object_that_hoists_in_training_row_warns():
    row = build_request("UADUA")
    with pytest.warns(UserWarning, match="pass 'inline'"):
        new_row = rewrite(row, policy=Policy(stored=False))
    with warnings.catch_warnings(action="error"):
        assert rewrite(row, policy="hoist") == new_row
        rewrite(build_request("DUA"), policy=Policy())


def test_list_that_ends_on_prefill_gets_blank_turn():
    messages = rewrite(
        build_request("UCTUA")["messages"], policy=Policy(alternate=True)
    )
    assert messages[3] == {"role": "assistant", "content": " "}


def test_unchanged_input_is_returned_itself():
    request = build_request("SU")
    values = [request, request["messages"], json.dumps(request), [], (), {}, "text"]
    for value in [*values, {"messages": None}, {"prompt": "a", "completion": "b"}]:
        assert rewrite(value) is value


def test_bytearray_matches_bytes():
    request = build_request("DU")
    assert json.loads(rewrite(bytearray(encode_json(request)))) == rewrite_json(request)


@pytest.mark.parametrize("encode", [dict, json.dumps, encode_json])
def test_on_rewrite_receives_report_only_for_change(encode):
    reports = []
    for role_sequence in ("UDU", "SU"):
        rewrite(encode(build_request(role_sequence)), on_rewrite=reports.append)
    [report] = reports
    assert (report.model, report.moves) == ("m", ((1, "hoisted", "leading", None),))


@pytest.mark.parametrize(
    "value",
    [object(), b"\xff", float("nan"), (1, 2), {1: 2}, {3}, datetime.date(2027, 1, 1)],
    ids=lambda value: type(value).__name__,
)
def test_non_json_value_keeps_its_identity(value):
    request = build_request("USAU", logit_bias=value)
    request["messages"][0]["content"] = [{"type": "image", "image": value}, value]
    request["messages"][2] = value
    new_request = rewrite(request, policy=UNTAGGED_NOTES)
    image_block, bare_value, note = new_request["messages"][0]["content"]
    assert new_request["logit_bias"] is value
    assert new_request["messages"][1] is value
    assert image_block["image"] is value
    assert bare_value is value
    assert note["text"] == "\n\n<S1>"


def test_result_after_sdk_message_object_is_not_orphan():
    messages = build_request("UCT")["messages"]
    messages[1] = object()
    assert rewrite(messages, policy=Policy(repairs={"orphan-results"})) is messages


def test_enum_role_is_read_by_value():
    role = enum.Enum("Role", {"DEVELOPER": "developer"}, type=str).DEVELOPER
    assert rewrite([{"role": role, "content": "d"}])[0]["role"] == "system"


@pytest.mark.parametrize("prefix", ["", "a" * 300], ids=["short", "long"])
def test_lone_surrogate_is_replaced(prefix):
    request = {"messages": [{"role": "system", "content": prefix + "\ud83d"}]}
    expected = {"messages": [{"role": "system", "content": prefix + "\ufffd"}]}
    assert rewrite(request) == expected
    assert json.loads(rewrite(json.dumps(request, ensure_ascii=False))) == expected


SHAREGPT_TURNS = [{"from": "system", "value": "s"}, {"from": "human", "value": "u"}]


@pytest.mark.parametrize("api", [None, "chat"])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (SHAREGPT_TURNS, "ShareGPT"),
        ({"messages": SHAREGPT_TURNS}, "ShareGPT"),
        ({"conversations": SHAREGPT_TURNS}, "ShareGPT"),
        (json.dumps({"conversations": SHAREGPT_TURNS}), "ShareGPT"),
        ([build_request("DU")], "not a list of rows"),
        ([{"conversations": SHAREGPT_TURNS}], "not a list of rows"),
        ([("system", "s"), ("user", "u")], "expected messages with 'role'"),
        (["Hi"], "expected messages with 'role'"),
        ({"conversations": "[]"}, "in 'conversations', not str"),
        ({"messages": "[]"}, "expected a list of messages in 'messages', not str"),
    ],
)
def test_unreadable_conversation_raises_value_error(api, value, message):
    with pytest.raises(ValueError, match=message):
        rewrite(value, api)


def test_unsupported_type_raises_type_error():
    with pytest.raises(TypeError, match="not set"):
        rewrite(set())


def test_orphan_result_of_bytes_raises_type_error():
    policy = Policy(repairs={"orphan-results"})
    with pytest.raises(TypeError, match="type bytes"):
        rewrite([{"role": "tool", "content": b"a"}], policy=policy)


def test_circular_reference_raises_value_error():
    request = build_request("DU")
    request["messages"].append(request)
    with pytest.raises(ValueError, match="contains itself"):
        rewrite(request)


def test_lone_surrogate_in_tool_call_is_replaced():
    request = build_request("UCT")
    request["messages"][1]["tool_calls"][0]["function"]["arguments"] = '"\ud83d"'
    [call] = rewrite(request)["messages"][1]["tool_calls"]
    assert call["function"]["arguments"] == '"\ufffd"'


def test_model_name_does_not_select_policy():
    request = build_request("SUU", model="mistralai/Mistral-Nemo-Instruct-2407")
    assert rewrite(request) is request
