"""The repairs of calls and results give the documented output, on every API."""

import json
import re

import pytest

from devrole_middleware import Policy
from devrole_middleware.policy import REPAIR_NAMES
from devrole_middleware.repairs import REPAIRS
from devrole_middleware.repairs.tool_results import MISSING_RESULT

from ..support.conversations import APIS, get_items_field, rewrite_json
from ..support.histories import (
    build_call,
    build_calls,
    build_message,
    build_result,
    convert_history,
    flatten_history,
    format_history,
)
from ..support.rewriting import capture_report

USER = build_message("user", "u")
NEXT_USER = build_message("user", "v")
ANSWER = build_message("assistant", "a")
INSTRUCTION = build_message("system", "s")
RESULT_X = build_result("x", "rx")
RESULT_Y = build_result("y", "ry")

every_api = pytest.mark.parametrize("api", APIS)


def repair_history(repair, messages, api, **options):
    request = convert_history([USER, *messages], api, **options)
    return rewrite_json(request, api, Policy("keep", repairs={repair}))


def format_repaired_history(repair, messages, api, **options):
    text = format_history(repair_history(repair, messages, api, **options), api)
    return text.removeprefix("user: u | ").replace(MISSING_RESULT, "none")


def list_ids(request, api, kind):
    return [part[1] for part in flatten_history(request, api) if part[0] == kind]


def test_registry_has_every_repair_name():
    assert {repair.name for repair in REPAIRS} == {*REPAIR_NAMES, "alternate"}


@every_api
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {}),
        (" ", {}),
        ("null", {}),
        (None, {}),
        ('"{\\"key\\": 1}"', {"key": 1}),
        (json.dumps(json.dumps('{"key": 1}')), {"key": 1}),
        ('{"key": "unfini', {"_raw": '{"key": "unfini'}),
        ('{"a":1}{"b":"é"}', {"_raw": '{"a":1}{"b":"é"}'}),
        ("42", {"_raw": "42"}),
    ],
)
def test_tool_arguments_become_an_object(api, arguments, expected):
    calls = build_calls("x", build_call("y", arguments))
    actual = repair_history("tool-arguments", [calls, RESULT_X, RESULT_Y], api)
    texts = [text for kind, _, text in flatten_history(actual, api) if kind == "call"]
    assert list(map(json.loads, texts)) == [{"key": "k"}, expected]


def test_tool_arguments_keeps_deeply_nested_text():
    arguments = '{"a":' + "[" * 1_000_000
    actual = repair_history(
        "tool-arguments", [build_calls(build_call("x", arguments))], "chat"
    )
    assert json.loads(flatten_history(actual, "chat")[-1][2]) == {"_raw": arguments}


def test_tool_arguments_keeps_an_object_in_chat():
    messages = [build_calls(build_call("x", {"key": 1})), RESULT_X]
    assert (
        repair_history("tool-arguments", messages, "chat")["messages"][1:] == messages
    )


def test_changed_call_keeps_its_unknown_fields():
    call = build_call("x", "") | {"index": 0, "extra_content": {"signature": "s"}}
    actual = repair_history("tool-arguments", [build_calls(call)], "chat")
    expected = call | {"function": {"name": "lookup", "arguments": "{}"}}
    assert actual["messages"][1]["tool_calls"] == [expected]


@every_api
@pytest.mark.parametrize("call_id", [None, "call_0"])
def test_tool_call_ids_pairs_ambiguous_results_in_order(api, call_id):
    results = [build_result(call_id, text) for text in ("r1", "r2", "r3")]
    messages = [
        build_calls(call_id, call_id),
        *results[:2],
        build_calls(call_id),
        results[2],
    ]
    actual = repair_history("tool-call-ids", messages, api)
    call_ids = list_ids(actual, api, "call")
    assert list_ids(actual, api, "result") == call_ids
    assert len(set(filter(None, call_ids))) == 3
    assert (call_ids[0] == "call_0") == (call_id == "call_0")


@pytest.mark.parametrize(("api", "field"), [("chat", "name"), ("ollama", "tool_name")])
def test_result_without_id_is_paired_by_tool_name(api, field):
    calls = build_calls(build_call(None, name="first"), build_call(None, name="second"))
    results = [
        build_result(None, name, **{field: name}) for name in ("second", "first")
    ]
    actual = format_repaired_history("result-order", [calls, *results], api)
    assert actual.endswith("result: first | result: second")


@every_api
def test_short_call_ids_replaces_only_invalid_ids(api):
    original_ids = ["toolu_01Hq4ZmVx8PbN2cRt6", "abcDEF123", "call_0001"]
    results = [build_result(call_id, "r") for call_id in original_ids]
    actual = repair_history(
        "short-call-ids", [build_calls(*original_ids), *results], api
    )
    call_ids = list_ids(actual, api, "call")
    assert list_ids(actual, api, "result") == call_ids
    assert all(re.fullmatch("[0-9A-Za-z]{9}", call_id) for call_id in call_ids)
    assert call_ids[1] == "abcDEF123"


def test_derived_id_does_not_collide_with_an_earlier_id():
    first = repair_history("short-call-ids", [build_calls("abcDEF123", "x")], "chat")
    derived_id = list_ids(first, "chat", "call")[1]
    second = repair_history("short-call-ids", [build_calls(derived_id, "x")], "chat")
    assert len(set(list_ids(second, "chat", "call"))) == 2


@every_api
@pytest.mark.parametrize(
    ("repair", "messages", "expected"),
    [
        (
            "missing-results",
            [build_calls("x"), NEXT_USER],
            "call x | result x: none | user: v",
        ),
        (
            "missing-results",
            [build_calls("x", "y"), RESULT_Y],
            "call x | call y | result x: none | result y: ry",
        ),
        (
            "missing-results",
            [build_calls("x"), ANSWER, NEXT_USER],
            "call x | result x: none | assistant: a | user: v",
        ),
        (
            "missing-results",
            [build_calls("x"), INSTRUCTION, build_calls("y"), RESULT_Y],
            "call x | result x: none | system: s | call y | result y: ry",
        ),
        ("missing-results", [build_calls("x", "y")], "call x | call y"),
        (
            "result-order",
            [build_calls("x", "y"), RESULT_Y, RESULT_X],
            "call x | call y | result x: rx | result y: ry",
        ),
        (
            "result-order",
            [build_calls("x"), NEXT_USER, INSTRUCTION, RESULT_X],
            "call x | result x: rx | user: v | system: s",
        ),
        (
            "result-order",
            [build_calls("x"), INSTRUCTION, RESULT_X],
            "call x | result x: rx | system: s",
        ),
        (
            "result-order",
            [build_calls("x"), RESULT_X, build_result("x", "again")],
            "call x | result x: rx+again",
        ),
        (
            "result-order",
            [
                build_calls("x", "y"),
                RESULT_X,
                build_calls("z"),
                RESULT_Y,
                build_result("z", "rz"),
            ],
            "call x | call y | result x: rx | call z | result z: rz"
            " | user: <tool_result>\nry\n</tool_result>",
        ),
        (
            "parallel-calls",
            [build_calls("x", "y", content="a"), RESULT_Y, RESULT_X, NEXT_USER],
            "assistant: a | call x | result x: rx | call y | result y: ry | user: v",
        ),
        (
            "parallel-calls",
            [build_calls("x", "y"), RESULT_Y],
            "call x | result x: none | call y | result y: ry",
        ),
        (
            "parallel-calls",
            [build_calls("x", "y"), ANSWER, RESULT_X, RESULT_Y],
            "call x | result x: rx | call y | assistant: a | result y: ry",
        ),
        ("parallel-calls", [build_calls("x", "y")], "call x | call y"),
        (
            "misplaced-results",
            [build_calls("x", "y"), RESULT_Y, RESULT_X],
            "call x | call y | result y: ry | result x: rx",
        ),
        (
            "misplaced-results",
            [build_calls("x", "y"), RESULT_Y, NEXT_USER, RESULT_X],
            "call x | call y | result x: rx | result y: ry | user: v",
        ),
        (
            "call-text-reasoning",
            [build_calls("x", content="a", reasoning_content="r"), RESULT_X],
            "reasoning: r+a | call x | result x: rx",
        ),
        (
            "call-text-reasoning",
            [build_calls("x", content="a"), RESULT_X],
            "assistant: a | call x | result x: rx",
        ),
    ],
)
@pytest.mark.parametrize("merges_user_messages", [False, True])
def test_repair_gives_expected_history(
    api, repair, messages, expected, merges_user_messages
):
    options = {"merges_user_messages": merges_user_messages}
    assert format_repaired_history(repair, messages, api, **options) == expected


@every_api
def test_call_text_gets_its_own_turn(api):
    actual = repair_history("call-text", [build_calls("x", content="a"), RESULT_X], api)
    # Servers would merge the two Responses items again, without a turn between them.
    separator = "user:   | " if api == "responses" else ""
    expected = f"user: u | assistant: a | {separator}call x | result x: rx"
    assert format_history(actual, api) == expected
    assert len(actual[get_items_field(api)]) == 4 + bool(separator)


@every_api
def test_call_text_ignores_whitespace(api):
    messages = [build_calls("x", content="\n\n"), RESULT_X]
    assert repair_history("call-text", messages, api) == convert_history(
        [USER, *messages], api
    )


@pytest.mark.parametrize("api", ["chat", "messages"])
@pytest.mark.parametrize("repair", ["parallel-calls", "call-text"])
def test_every_piece_of_a_split_turn_keeps_its_weight(api, repair):
    request = convert_history([USER, build_calls("x", "y", content="a"), RESULT_X], api)
    request["messages"][1]["weight"] = 0
    items = rewrite_json(request, api, Policy(repairs={repair}))["messages"]
    assert [item["weight"] for item in items if item["role"] == "assistant"] == [0, 0]


def test_mixed_results_splits_results_from_text():
    messages = [build_calls("x"), RESULT_X, NEXT_USER]
    actual = repair_history(
        "mixed-results", messages, "messages", merges_user_messages=True
    )
    block_types = [
        [block["type"] for block in item["content"]] for item in actual["messages"][2:]
    ]
    assert block_types == [["tool_result"], ["text"]]


def test_result_order_keeps_cache_control_and_message_fields():
    messages = [USER, build_calls("x"), RESULT_X, RESULT_X]
    request = convert_history(messages, "messages")
    request["messages"][3]["content"][0]["cache_control"] = {"type": "ephemeral"}
    request["messages"][3]["tag"] = 1
    actual = rewrite_json(request, "messages", Policy(repairs={"result-order"}))
    expected = request["messages"][3]
    expected["content"][0]["content"] = "rx\n\nrx"
    assert actual["messages"][2:] == [expected]


@pytest.mark.parametrize(
    ("item", "result"),
    [
        ({"type": "item_reference", "id": "1"}, {"type": "function_call_output"}),
        (
            {"type": "local_shell_call", "call_id": "z"},
            {"type": "local_shell_call_output"},
        ),
    ],
)
def test_results_of_unreadable_calls_are_not_moved(item, result):
    request = convert_history([USER, build_calls("x", "y"), RESULT_X], "responses")
    request["input"].insert(1, item)
    request["input"].insert(4, result | {"call_id": "z", "output": "rz"})
    policy = Policy(repairs={"result-order", "missing-results", "parallel-calls"})
    assert rewrite_json(request, "responses", policy) == request


def test_legacy_calls_converts_function_call():
    function = {"name": "lookup", "arguments": "{}"}
    messages = [
        build_message("assistant", None, function_call=function),
        build_message("function", "r", name="lookup"),
    ] * 2
    actual = repair_history("legacy-calls", messages, "chat")
    call_ids = list_ids(actual, "chat", "call")
    assert len(set(call_ids)) == 2
    assert actual["messages"][3:] == [
        build_calls(build_call(call_ids[1], "{}"), content=None),
        build_result(call_ids[1], "r", name="lookup"),
    ]


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_legacy_calls_converts_custom_call(api):
    call = {
        "id": "x",
        "type": "custom",
        "custom": {"name": "lookup", "input": '+ "a"\n'},
    }
    request = convert_history([USER, build_calls(call), RESULT_X], api)
    if api == "responses":
        request["input"][-1]["type"] = "custom_tool_call_output"
    function_call = build_call("x", r'{"input":"+ \"a\"\n"}')
    expected = convert_history([USER, build_calls(function_call), RESULT_X], api)
    assert rewrite_json(request, api, Policy(repairs={"legacy-calls"})) == expected


def test_legacy_calls_adds_missing_call_type():
    call = build_call("x")
    untyped_call = {"id": "x", "function": call["function"]}
    actual = repair_history("legacy-calls", [build_calls(untyped_call)], "chat")
    assert actual["messages"][1]["tool_calls"] == [call]


@every_api
def test_report_names_only_repairs_that_changed_something(api):
    calls = build_calls(build_call("x", "{"), "y")
    request = convert_history([USER, calls, RESULT_Y, RESULT_X], api)
    policy = Policy(repairs={"tool-arguments", "result-order", "missing-results"})
    assert set(capture_report(request, api, policy).repaired) == {
        "tool-arguments",
        "result-order",
    }


@every_api
def test_default_policy_repairs_nothing(api):
    messages = [USER, build_calls(build_call("x", "{"), "y", "z"), RESULT_Y, RESULT_X]
    request = convert_history(messages, api)
    assert rewrite_json(request, api) == request


@every_api
@pytest.mark.parametrize(
    "item",
    [
        1,
        None,
        {},
        {"role": {}},
        {"role": "assistant", "tool_calls": [1, {"function": 2}], "function_call": 3},
        {"role": "assistant", "tool_calls": [{}], "content": [1, {"type": "tool_use"}]},
        {"role": "user", "content": [{"type": "tool_result", "content": [1]}]},
        {"type": "reasoning", "summary": 1, "content": [1]},
    ],
    ids=str,
)
def test_malformed_item_loses_no_other_text(api, item):
    request = convert_history([USER, build_calls("x"), RESULT_X, NEXT_USER], api)
    request[get_items_field(api)].insert(2, item)
    repairs = set(REPAIR_NAMES) - {"unsupported-reasoning"}
    actual = json.dumps(rewrite_json(request, api, Policy(repairs=repairs)))
    assert all(text in actual for text in ('"u', "rx", 'v"'))


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_placeholder_is_not_credited_to_an_answered_call_with_its_id(api):
    messages = [
        USER,
        build_calls(build_call("same"), build_call("same")),
        build_result(None, "first"),
        NEXT_USER,
    ]
    policy = Policy(repairs={"missing-results", "result-order"})
    actual = rewrite_json(convert_history(messages, api), api, policy)
    text = str(actual)
    assert text.index("first") < text.index(MISSING_RESULT)
    assert rewrite_json(actual, api, policy) == actual
