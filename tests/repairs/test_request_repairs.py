"""`metadata-fields` and `empty-system`, on bytes and on Python objects."""

import json

import pytest

from devrole_middleware import ConfigError, Policy, rewrite

USER = {"role": "user", "content": "Hi"}
METADATA = {
    "client_metadata": {"turn": "1"},
    "metadata": {"user_id": "a"},
    "prompt_cache_key": "key",
    "prompt_cache_retention": "24h",
    "safety_identifier": "a",
    "store": False,
    "user": "a",
}


@pytest.fixture(params=["bytes", "objects"])
def rewrite_body(request):
    def rewrite_body(body, api, **policy_fields):
        policy = Policy(**policy_fields)
        if request.param == "objects":
            return rewrite(body, api, policy)
        return json.loads(rewrite(json.dumps(body).encode(), api, policy))

    return rewrite_body


def build_body(api, *items, **fields):
    return {"input" if api == "responses" else "messages": [*items, USER], **fields}


@pytest.mark.parametrize("api", ["chat", "responses", "messages", "ollama"])
@pytest.mark.parametrize("name", METADATA)
def test_only_the_named_field_is_removed(rewrite_body, api, name):
    body = build_body(api, **METADATA, response_format={"type": "json_object"})
    expected = {field: body[field] for field in body if field != name}
    for _ in range(3):  # the scanner builds a Struct for names that recur
        assert rewrite_body(body, api, metadata_fields={name}) == expected


def test_repair_with_no_names_keeps_store_and_the_limit(rewrite_body):
    body = build_body("chat", **METADATA, max_tokens=5)
    actual = rewrite_body(body, "chat", repairs={"metadata-fields"})
    assert actual == build_body("chat", store=False, max_tokens=5)


def test_value_that_affects_storage_is_kept(rewrite_body):
    fields = {"store": True, "prompt_cache_retention": "in_memory"}
    body = build_body("responses", **fields)
    assert rewrite_body(body, "responses", metadata_fields=set(fields)) == body


@pytest.mark.parametrize(
    ("name", "other_name"),
    [("max_tokens", "max_completion_tokens"), ("max_completion_tokens", "max_tokens")],
)
@pytest.mark.parametrize(("other_limit", "expected"), [(None, 5), (7, 7)])
def test_output_limit_is_renamed(rewrite_body, name, other_name, other_limit, expected):
    body = build_body("chat", **{name: 5, other_name: other_limit})
    actual = rewrite_body(body, "chat", metadata_fields={name})
    assert actual == build_body("chat", **{other_name: expected})


def test_output_limit_of_another_api_is_kept(rewrite_body):
    body = build_body("messages", max_tokens=5)
    assert rewrite_body(body, "messages", metadata_fields={"max_tokens"}) == body


@pytest.mark.parametrize(
    "names", [{"response_format"}, {"max_tokens", "max_completion_tokens"}]
)
def test_invalid_metadata_fields_are_rejected(names):
    with pytest.raises(ConfigError):
        Policy(metadata_fields=names)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize("content", ["", " \n", None, [{"type": "text", "text": ""}]])
def test_blank_instruction_is_removed(rewrite_body, api, content):
    body = build_body(api, {"role": "system", "content": content})
    assert rewrite_body(body, api, repairs={"empty-system"}) == build_body(api)


@pytest.mark.parametrize(
    ("api", "field"), [("responses", "instructions"), ("messages", "system")]
)
def test_blank_system_field_is_removed(rewrite_body, api, field):
    body = build_body(api, **{field: ""})
    assert rewrite_body(body, api, repairs={"empty-system"}) == build_body(api)


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "system", "content": "Be brief."}, USER],
        [{"role": "system", "content": "", "tools": [{"type": "function"}]}, USER],
    ],
)
def test_instruction_with_text_or_fields_is_kept(rewrite_body, messages):
    body = {"messages": messages}
    assert rewrite_body(body, "chat", repairs={"empty-system"}) == body


@pytest.mark.parametrize("repairs", [{"empty-system"}, {"empty-system", "user-first"}])
def test_conversation_of_empty_instructions_becomes_a_blank_turn(rewrite_body, repairs):
    messages = [{"role": "system", "note": None}, {"role": "system", "content": ""}]
    actual = rewrite_body({"messages": messages}, "chat", repairs=repairs)
    assert actual == {"messages": [{"role": "user", "content": " "}]}


def test_repair_of_a_top_level_field_leaves_a_string_input_as_it_is(rewrite_body):
    body = {"input": "Hi", "user": "a", "reasoning": {"effort": "max"}}
    actual = rewrite_body(
        body, "responses", repairs={"metadata-fields"}, effort_levels={"high"}
    )
    assert actual == {"input": "Hi", "reasoning": {"effort": "high"}}
