import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devrole_middleware.apis import DIALECTS
from devrole_middleware.fitting.learning.synthetic import (
    MAX_OBJECT_COUNT,
    build_synthetic_request,
)
from devrole_middleware.fitting.probes import (
    MARKER_PATTERN,
    build_probe_request,
    find_markers,
)
from devrole_middleware.request import parse_request

USER = {"role": "user", "content": "Hi"}
FIELD_NAMES = re.findall(
    r"\w+",
    """role type content text output name id call_id tool_call_id tool_use_id
    tool_calls function function_call arguments input reasoning thinking summary effort
    signature source image_url images cache_control status tool_name
    custom caller clear_at SECRET""",
)
SCALARS = [
    *("SECRET", '{"SECRET": "SECRET"}', '"SECRET"', '{"SECRET', "", None, 31337, True),
    *("user", "assistant", "tool", "text", "function", "tool_use", "tool_result"),
    *(
        "custom",
        "function_call",
        "custom_tool_call",
        "function_call_output",
        "thinking",
    ),
]
JSON_VALUES = st.recursive(
    st.sampled_from(SCALARS),
    lambda values: (
        st.lists(values, max_size=3)
        | st.dictionaries(st.sampled_from(FIELD_NAMES), values, max_size=5)
    ),
    max_leaves=8,
)
ITEMS = st.builds(
    lambda role, fields: {"role": role} | fields,
    st.sampled_from(["system", "user", "assistant", "tool"]),
    st.dictionaries(st.sampled_from(FIELD_NAMES), JSON_VALUES, max_size=6),
)


def build_synthetic_body(body, api="chat"):
    request = parse_request(json.dumps(body).encode(), DIALECTS[api])
    synthetic_request = build_synthetic_request(request)
    return synthetic_request and synthetic_request.body


def build_synthetic_messages(*messages):
    return build_synthetic_body({"messages": messages})["messages"]


def build_call(call_id="a", arguments="{}"):
    function = {"name": "run", "arguments": arguments}
    call = {"id": call_id, "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@given(st.sampled_from(list(DIALECTS)), st.lists(ITEMS, max_size=3), JSON_VALUES)
def test_no_client_value_is_copied(api, items, value):
    fields = "system instructions tools reasoning reasoning_effort think user SECRET"
    fields += " metadata client_metadata prompt_cache_key store max_tokens"
    body = dict.fromkeys(fields.split(), value) | {DIALECTS[api].items_field: items}
    assert not re.search("SECRET|31337", json.dumps(build_synthetic_body(body, api)))


@pytest.mark.parametrize("api", DIALECTS)
def test_no_value_of_a_tool_loop_is_copied(api):
    text = json.dumps(build_probe_request("KUXTLAU", api))
    text = re.sub(r"mark\w+|call\d+|weather|Weather|Oslo|city", "SECRET", text)
    synthetic_request = build_synthetic_body(json.loads(text), api)
    assert "SECRET" not in json.dumps(synthetic_request)
    assert "Oslo" in json.dumps(synthetic_request)


def add_client_fields(value):
    """Give every object in `value` a secret in each field that it lacks."""
    if isinstance(value, list):
        return [add_client_fields(element) for element in value]
    if not isinstance(value, dict):
        return value
    structural_names = {"role", "type", "tool_calls", "function"}
    secrets = dict.fromkeys(set(FIELD_NAMES) - structural_names, "SECRET")
    return secrets | {name: add_client_fields(value[name]) for name in value}


@pytest.mark.parametrize("api", DIALECTS)
def test_no_name_or_other_field_of_any_object_is_copied(api):
    body = add_client_fields(build_probe_request("KUXTLAU", api))
    synthetic_request = build_synthetic_body(body, api)
    assert "SECRET" not in json.dumps(synthetic_request)
    assert "speaker0" in json.dumps(synthetic_request)
    assert len(find_markers(synthetic_request)) >= 7


def test_distinct_speakers_get_distinct_names():
    messages = [USER | {"name": name} for name in ("Ann", "Bo", "Ann")]
    names = [message["name"] for message in build_synthetic_messages(*messages)]
    assert names == ["speaker0", "speaker1", "speaker0"]


@pytest.mark.parametrize("api", DIALECTS)
def test_structure_is_kept_and_each_text_has_its_own_marker(api):
    def normalize_request(request):
        text = MARKER_PATTERN.sub("TEXT", json.dumps(request, sort_keys=True))
        return re.sub(r'"c\w{3}\d{5}"', "ID", text).replace(" ", "")

    request = build_probe_request("KUAELXTUPTTOS", api)
    synthetic_request = build_synthetic_body(request, api)
    markers = find_markers(synthetic_request)
    assert len(set(markers)) == len(markers) > 8
    assert normalize_request(synthetic_request) == re.sub(
        "(TEXT)+", "TEXT", normalize_request(request)
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"path": "/"}', '{"city":"Oslo"}'),
        ("{}", "{}"),
        ("", ""),
        (None, None),
        ('{"path": "/', '{"city": "Oslo'),
        ("[1]", "[]"),
        (json.dumps('{"path": "/"}'), json.dumps('{"city": "Oslo"}')),
        ({"path": "/"}, {"city": "Oslo"}),
    ],
)
def test_defect_of_arguments_is_kept(arguments, expected):
    [message] = build_synthetic_messages(build_call(arguments=arguments))
    assert message["tool_calls"][0]["function"]["arguments"] == expected
    assert message["content"] is None


def test_ids_keep_their_length_form_and_equality():
    ids = ["AbCdEfG12", "call_1234", "toolu_" + "x" * 24, "AbCdEfG12", ""]
    messages = build_synthetic_messages(*map(build_call, ids))
    actual = [message["tool_calls"][0]["id"] for message in messages]
    assert actual == ["c00000000", "c_0000001", "c_" + "2".zfill(28), "c00000000", ""]


def test_reasoning_and_billing_line_get_no_marker():
    system = [{"type": "text", "text": "x-anthropic-billing-header: 1"}]
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "abc"}
    messages = [USER, {"role": "assistant", "content": [thinking]}]
    request = build_synthetic_body({"system": system, "messages": messages}, "messages")
    assert len(find_markers(request)) == 1
    assert request["messages"][1]["content"][0]["thinking"] == "Thinking."


def test_other_parameters_are_not_copied():
    body = {"input": [USER], "reasoning": {"effort": "high", "summary": "auto"}}
    request = build_synthetic_body(
        body | {"store": True, "temperature": 9}, "responses"
    )
    del request["input"]
    assert request == {
        "max_output_tokens": 1,
        "store": False,
        "reasoning": {"effort": "high"},
    }


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("responses", {"input": [USER], "previous_response_id": "resp_1"}),
        ("chat", {"messages": []}),
        ("chat", {"messages": [[USER]]}),
        ("chat", {"messages": [USER] * (MAX_OBJECT_COUNT + 1)}),
    ],
)
def test_irreproducible_request_has_no_synthetic_request(api, body):
    assert build_synthetic_body(body, api) is None
