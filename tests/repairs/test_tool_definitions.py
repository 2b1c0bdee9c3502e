"""`tool-schemas`, `tool-choice` and `tool-declarations`."""

import json
from copy import deepcopy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devrole_middleware import Policy, rewrite
from devrole_middleware.apis import DIALECTS
from devrole_middleware.policy import FEATURES_BY_REPAIR
from devrole_middleware.repairs.schemas import SCHEMA_LABEL

from ..support.conversations import APIS, encode_json, get_items_field
from ..support.rewriting import capture_report
from ..support.tools import (
    ANSWER,
    NEXT_USER,
    PLAIN_TOOL,
    SCHEMAS,
    STRING,
    USER,
    build_declaring_request,
    build_object,
    build_tool,
    build_tool_request,
    convert_tool,
    rewrite_both_forms,
)

SCHEMA_POLICY = Policy(repairs={"tool-schemas"})
DECLARATION_POLICY = Policy("inline", repairs={"tool-declarations"})
KEYWORDS = [
    *("type", "description", "properties", "required", "items", "prefixItems", "a"),
    *("anyOf", "oneOf", "allOf", "not", "enum", "const", "pattern", "maxLength"),
    *("minimum", "$ref", "$defs", "additionalProperties"),
]
SCALARS = [
    *(True, False, None, 5, 3000, "string", "array", "object", "", '"\\', r"^\d$"),
    *("#", "#/$defs/a", "#/properties/a", "#/properties/a/items/0", "#/$defs", "urn:a"),
]
VALUES = st.recursive(
    st.sampled_from(SCALARS),
    lambda values: (
        st.lists(values, max_size=3)
        | st.dictionaries(st.sampled_from(KEYWORDS), values, max_size=4)
    ),
    max_leaves=12,
)


def repair_function(schema, *features, **fields):
    policy = Policy(repairs={"tool-schemas"}, unsupported_features=set(features))
    request = build_tool_request("chat", build_tool(schema, **fields))
    return rewrite_both_forms(request, "chat", policy)["tools"][0]["function"]


def parse_excerpt(function):
    return json.loads(function["description"].partition(SCHEMA_LABEL)[2])


def list_tool_names(request, api):
    return [DIALECTS[api].get_tool_name(tool) for tool in request["tools"]]


@pytest.mark.parametrize(
    ("feature", "schema", "expected"),
    [
        ("boolean-schemas", True, {}),
        ("boolean-schemas", {"anyOf": [False]}, {"anyOf": [{"not": {}}]}),
        (
            "boolean-schemas",
            {"items": True, "additionalProperties": False, "const": {"items": True}},
            {"items": {}, "additionalProperties": False, "const": {"items": True}},
        ),
        (
            "boolean-schemas",
            {"prefixItems": [STRING], "items": False},
            {"prefixItems": [STRING], "maxItems": 1},
        ),
        (
            "invalid-keywords",
            {"properties": [], "description": None, "default": None},
            {"properties": {}, "default": None},
        ),
        (
            "invalid-keywords",
            {"properties": {"b": {"required": True}, "c": {"required": False}}},
            {"properties": {"b": {}, "c": {}}, "required": ["b"]},
        ),
        (
            "null-in-enum",
            {"type": "string", "enum": ["b", None]},
            {"type": "string", "enum": ["b"]},
        ),
        (
            "unanchored-patterns",
            {"description": "Id.", "pattern": "b+"},
            {"description": 'Id. Must match: {"pattern":"b+"}'},
        ),
        ("unanchored-patterns", {"pattern": r"^\d$"}, {"pattern": r"^\d$"}),
        (
            "extended-patterns",
            {"pattern": "^(?!b)c$"},
            {"description": 'Must match: {"pattern":"^(?!b)c$"}'},
        ),
        (
            "overflowing-counts",
            {"minLength": 3000, "maxLength": 2**31},
            {"minLength": 3000, "description": 'Must match: {"maxLength":2147483648}'},
        ),
        (
            "large-counts",
            {"minItems": 1999, "maxItems": 2000},
            {"minItems": 1999, "description": 'Must match: {"maxItems":2000}'},
        ),
        (
            "unresolved-references",
            {"$ref": "urn:example:b"},
            {"description": 'Must match: {"$ref":"urn:example:b"}'},
        ),
        ("missing-items", {"type": "array"}, {"type": "array", "items": {}}),
        (
            "missing-items",
            {"type": "array", "prefixItems": [STRING]},
            {"type": "array", "items": [STRING]},
        ),
        ("missing-descriptions", {}, {"description": ""}),
    ],
)
def test_rejected_schema_gets_an_equivalent(feature, schema, expected):
    function = repair_function(build_object(a=schema), feature)
    assert function == build_tool(build_object(a=expected))["function"]


@pytest.mark.parametrize("schema", [{}, None, {"type": "object", "properties": None}])
def test_null_description_and_empty_parameters_are_completed(schema):
    function = repair_function(schema, description=None)
    assert (function["description"], function["parameters"]) == ("", build_object())


def test_reference_to_the_root_points_to_a_copy():
    function = repair_function(build_object(a={"$ref": "#"}), "unresolved-references")
    schema = build_object(a={"$ref": "#/$defs/Parameters0"})
    assert function["parameters"] == schema | {"$defs": {"Parameters0": schema}}


def test_only_the_dropped_parameters_and_their_definitions_are_described():
    used = {"a/b": build_object(next={"$ref": "#/$defs/C"}), "C": STRING}
    dropped = {"to": {"$ref": "#/$defs/a~1b"}}
    schema = build_object(plain=STRING, kind={"const": 1}, **dropped)
    schema["$defs"] = used | {"Unused": STRING}
    function = repair_function(schema, "$ref")
    assert function["parameters"] == schema
    assert function["description"].startswith("Counts. ")
    assert parse_excerpt(function) == {"properties": dropped, "$defs": used}


def test_exponentially_nested_references_are_written_once():
    definitions = {"d200": STRING}
    for index in range(200):
        reference = {"$ref": f"#/$defs/d{index + 1}"}
        definitions[f"d{index}"] = build_object(a=reference, b=reference)
    properties = {f"p{index}": {"$ref": "#/$defs/d0"} for index in range(200)}
    schema = {"properties": properties, "$defs": definitions}
    assert parse_excerpt(repair_function(schema, "$ref")) == schema


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("name", SCHEMAS)
def test_other_tools_keep_their_bytes(api, name):
    request = build_tool_request(api, PLAIN_TOOL, build_tool(SCHEMAS[name], "other"))
    body = json.dumps(request, separators=(" , ", " : ")).encode()
    actual = rewrite(body, api, SCHEMA_POLICY)
    assert json.dumps(request["tools"][0], separators=(" , ", " : ")).encode() in actual
    assert json.loads(actual)["tools"][1] != request["tools"][1]
    assert rewrite(request, api, SCHEMA_POLICY)["tools"][0] is request["tools"][0]
    assert capture_report(request, api, SCHEMA_POLICY).repaired == ("tool-schemas",)


@pytest.mark.parametrize("api", APIS)
def test_supported_schema_keeps_the_request(api):
    policy = Policy(repairs={"tool-schemas"}, unsupported_features={"boolean-schemas"})
    body = encode_json(build_tool_request(api, build_tool(SCHEMAS["reference"])))
    assert rewrite(body, api, policy) is body


def test_list_of_the_same_length_gets_its_own_result():
    for value in ("zqair", "zqsea", "zqair"):
        function = repair_function(build_object(a={"const": value}), "const")
        assert value in function["description"]


def test_result_shares_nothing_with_a_later_one():
    request = build_tool_request("chat", build_tool(SCHEMAS["const"]))
    rewrite(request, "chat", SCHEMA_POLICY)["tools"][0].clear()
    assert rewrite(request, "chat", SCHEMA_POLICY)["tools"][0]["function"]


def test_python_function_as_a_tool_is_kept():
    request = {"messages": [USER], "tools": [len]}
    assert rewrite(request, "chat", SCHEMA_POLICY) == request


@given(
    api=st.sampled_from(APIS),
    values=st.lists(VALUES, min_size=4, max_size=4),
    features=st.sets(st.sampled_from(FEATURES_BY_REPAIR["tool-schemas"]), max_size=6),
)
def test_any_schema_is_repaired_once_and_stays_small(api, values, features):
    schema = build_object(a=values[0], type=values[1]) | {"$defs": {"a": values[2]}}
    tools = [build_tool(schema), build_tool(values[3], description=values[0])]
    request = build_tool_request(api, *tools)
    request["tools"].append(values[1])
    policy = Policy(repairs={"tool-schemas"}, unsupported_features=features)
    actual = rewrite_both_forms(request, api, policy)
    assert rewrite(actual, api, policy) == actual
    assert len(encode_json(actual)) < 12 * len(encode_json(request))


@pytest.mark.parametrize("api", APIS)
def test_named_choice_becomes_a_required_call_of_only_that_tool(api):
    tool = build_tool(build_object(), "price")
    deferred_tool = build_tool(build_object(), "price")
    request = build_tool_request(api, PLAIN_TOOL, deferred_tool)
    request["tools"][1]["defer_loading"] = True
    request |= DIALECTS[api].build_tool_choice("price")
    expected_choice = "required"
    if api == "messages":
        request["tool_choice"]["disable_parallel_tool_use"] = True
        expected_choice = {"type": "any", "disable_parallel_tool_use": True}
    actual = rewrite_both_forms(request, api, Policy(repairs={"tool-choice"}))
    assert actual["tools"] == [convert_tool(api, tool)]
    assert actual["tool_choice"] == expected_choice


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("choice", ["auto", {"type": "any"}, {"name": "missing"}, 7])
def test_other_choice_is_kept(api, choice):
    body = encode_json(build_tool_request(api, PLAIN_TOOL) | {"tool_choice": choice})
    assert rewrite(body, api, Policy(repairs={"tool-choice"})) is body


@pytest.mark.parametrize("api", APIS)
def test_declared_tool_comes_last_and_its_text_is_a_note(api):
    actual = rewrite_both_forms(build_declaring_request(api), api, DECLARATION_POLICY)
    assert list_tool_names(actual, api) == ["stock", "zqprice"]
    items = actual[get_items_field(api)]
    assert [item["role"] for item in items] == ["user", "assistant", "user"]
    assert "<system-reminder>\\nzqnotice" in json.dumps(items[-1])
    assert "zqprice" not in json.dumps(items)


@pytest.mark.parametrize("api", APIS)
def test_conversation_keeps_its_prefix_after_a_declaration(api):
    request = build_declaring_request(api)
    longer_request = deepcopy(request)
    longer_request[get_items_field(api)] += [ANSWER, USER]
    expected = rewrite(request, api, DECLARATION_POLICY)
    expected[get_items_field(api)] += [ANSWER, USER]
    assert rewrite(longer_request, api, DECLARATION_POLICY) == expected


def test_additions_and_removals_apply_in_order():
    def build_change(block_type, name):
        return {"type": block_type, "tool": {"type": "tool_reference", "name": name}}

    tools = [{"name": name, "defer_loading": True} for name in "abcd"]
    changes = [
        *(build_change("tool_addition", name) for name in "ab"),
        *(build_change("tool_removal", name) for name in "bc"),
        build_change("tool_addition", "c"),
    ]
    entry = {"role": "system", "content": changes}
    request = {"messages": [USER, entry], "tools": tools}
    assert rewrite_both_forms(request, "messages", DECLARATION_POLICY) == {
        "messages": [USER],
        "tools": [{"name": "a"}, {"name": "c"}, tools[3]],
    }


def test_later_definition_replaces_a_function_but_not_a_namespace():
    def build_item(description):
        tools = [
            {"type": tool_type, "name": "a", "description": description}
            for tool_type in ("function", "namespace")
        ]
        return {"type": "additional_tools", "role": "developer", "tools": tools}

    request = {"input": [build_item("old"), USER, build_item("new"), build_item("new")]}
    actual = rewrite_both_forms(request, "responses", DECLARATION_POLICY)
    assert [tool["description"] for tool in actual["tools"]] == ["new", "old", "new"]
    assert actual["input"] == [USER]


def test_declared_tool_gets_its_schema_repaired():
    entry = {"role": "system", "tools": [build_tool(build_object(a=True))]}
    policy = Policy(repairs={"tool-declarations", "tool-schemas"})
    [tool] = rewrite_both_forms({"messages": [entry, USER]}, "chat", policy)["tools"]
    assert tool["function"]["parameters"] == build_object(a={"description": ""})


def test_batch_shares_no_declared_tool_between_conversations():
    entry = {"role": "system", "tools": [PLAIN_TOOL]}
    body = encode_json({"messages": [[entry, USER], [NEXT_USER]]})
    assert rewrite(body, "chat", DECLARATION_POLICY) is body
