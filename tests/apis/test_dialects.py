"""The converters between the chat format and each API."""

import pytest

from devrole_middleware import Policy
from devrole_middleware.apis import DIALECTS
from devrole_middleware.errors import RequestError
from devrole_middleware.request import parse_request
from devrole_middleware.role_sequence import format_role_sequence

from ..support.conversations import APIS, build_request, encode_json
from ..support.rewriting import build_text_block

FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {
    "id": "c",
    "type": "function",
    "function": {"name": "f", "arguments": '{"a":1}'},
}
PARSED_CALL = CALL | {"function": {"name": "f", "arguments": {"a": 1}}}
SYSTEM, USER = (
    {"role": "system", "content": "s"},
    {"role": "user", "content": [build_text_block("u")]},
)
RESULT = {"role": "tool", "tool_call_id": "c", "content": "t"}
CHAT = [
    SYSTEM,
    USER,
    {"role": "assistant", "content": "a", "tool_calls": [CALL]},
    RESULT,
]
REQUESTS = {
    "chat": {"messages": CHAT, "max_tokens": 7, "tools": TOOLS},
    "responses": {
        "input": [
            {"type": "message", **SYSTEM},
            {
                "type": "message",
                "role": "user",
                "content": [{"type": "input_text", "text": "u"}],
            },
            {"type": "message", "role": "assistant", "content": "a"},
            {"type": "function_call", "call_id": "c", **CALL["function"]},
            {"type": "function_call_output", "call_id": "c", "output": "t"},
        ],
        "max_output_tokens": 7,
        "store": False,
        "tools": [{"type": "function", **FUNCTION}],
    },
    "messages": {
        "system": "s",
        "messages": [
            USER,
            {
                "role": "assistant",
                "content": [
                    build_text_block("a"),
                    {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "c", "content": "t"}
                ],
            },
        ],
        "max_tokens": 7,
        "tools": [
            {"name": "f", "description": "d", "input_schema": {"type": "object"}}
        ],
    },
    "ollama": {
        "messages": [
            SYSTEM,
            USER,
            CHAT[2] | {"tool_calls": [PARSED_CALL]},
            RESULT,
        ],
        "stream": False,
        "options": {"num_predict": 7},
        "tools": TOOLS,
    },
}


@pytest.mark.parametrize("api", APIS)
def test_from_chat_builds_native_request(api):
    assert DIALECTS[api].from_chat(CHAT, TOOLS, 7) == REQUESTS[api]
    minimal_request = DIALECTS[api].from_chat([SYSTEM], [], 7)
    assert (
        "tools" in minimal_request,
        len(minimal_request[DIALECTS[api].items_field]),
    ) == (False, 1)
    textless_request = DIALECTS[api].from_chat(
        [CHAT[2] | {"content": ""}, {"role": "assistant", "content": ""}], [], 7
    )
    assert (
        "text" in str(textless_request),
        len(textless_request[DIALECTS[api].items_field]),
    ) == (False, 2)


def test_to_chat_gives_template_input():
    def convert_to_chat(api, **changes):
        return DIALECTS[api].to_chat(REQUESTS[api] | changes)

    answer = {"role": "assistant", "content": "a"}
    assert convert_to_chat("chat") == (CHAT, TOOLS)
    assert convert_to_chat("responses") == (
        [SYSTEM, USER, answer, CHAT[2] | {"content": ""}, RESULT],
        TOOLS,
    )
    assert convert_to_chat("messages") == (
        [
            SYSTEM,
            USER,
            answer | {"content": [build_text_block("a")], "tool_calls": [PARSED_CALL]},
            RESULT,
        ],
        TOOLS,
    )
    assert convert_to_chat("responses", input="u", instructions="s", tools=None) == (
        [SYSTEM, USER | {"content": "u"}],
        [],
    )

    custom = {"type": "custom_tool_call", "call_id": "c", "name": "f", "input": "i"}
    [calls, image_message], tools = convert_to_chat(
        "responses",
        input=[
            {"type": "reasoning"},
            {"id": "1"},
            custom,
            custom,
            {"role": "user", "content": [{}]},
        ],
        tools=[{"type": "web_search"}, {"name": "f"}],
    )
    assert (
        calls["tool_calls"]
        == [CALL | {"function": {"name": "f", "arguments": {"input": "i"}}}] * 2
    )
    assert image_message["content"] == [{"type": "image"}]
    assert [tool["function"] for tool in tools] == [
        {"name": "f", "description": "", "parameters": {}}
    ]
    thinking_message = {"role": "assistant", "content": [{"type": "thinking"}]}
    assert convert_to_chat(
        "messages", messages=[thinking_message, answer], system=None, tools=None
    ) == (
        [answer],
        [],
    )


def build_chat_response(reason, content="a"):
    return {"choices": [{"finish_reason": reason, "message": {"content": content}}]}


OUTPUT = [
    {"type": "reasoning", "content": [build_text_block("r")]},
    *[
        {
            "type": "message",
            "content": [build_text_block("a"), {}, build_text_block("b")],
        }
    ]
    * 2,
]
USAGE = {
    "input_tokens": 1,
    "cache_read_input_tokens": 2,
    "cache_creation_input_tokens": 4,
}


@pytest.mark.parametrize(
    ("api", "response", "expected"),
    [
        (
            "chat",
            build_chat_response("length") | {"usage": {"prompt_tokens": 3}},
            ("a", True, 3),
        ),
        ("chat", build_chat_response("error", None), ("", False, 0)),
        ("chat", build_chat_response("content_filter"), ("a", False, 0)),
        (
            "responses",
            {"status": "completed", "output": OUTPUT, "usage": USAGE},
            ("abab", True, 1),
        ),
        ("responses", {"status": "incomplete", "output": []}, ("", False, 0)),
        (
            "messages",
            {"content": [build_text_block("a")], "usage": USAGE},
            ("a", True, 7),
        ),
        ("messages", {"content": []}, ("", True, 0)),
        (
            "ollama",
            {"message": {"content": "a"}, "done": True, "prompt_eval_count": 3},
            ("a", True, 3),
        ),
        ("ollama", {"message": {"content": ""}, "done": False}, ("", False, 0)),
    ],
)
def test_parse_completion_reads_text_and_usage(api, response, expected):
    assert DIALECTS[api].parse_completion(response) == expected


def test_error_body_has_the_format_of_the_api():
    def build_error(api, status):
        return DIALECTS[api].build_error_body(RequestError(status, "c", "m"))

    assert build_error("chat", 499) == {
        "error": {
            "message": "m",
            "type": "invalid_request_error",
            "param": None,
            "code": "c",
        }
    }
    assert build_error("responses", 500)["error"]["type"] == "server_error"
    assert build_error("messages", 502) == {
        "type": "error",
        "error": {"type": "api_error", "message": "m"},
    }
    assert build_error("messages", 413)["error"]["type"] == "request_too_large"
    assert build_error("ollama", 400) == {"error": "m"}


def test_auth_headers_have_the_format_of_the_api():
    version = {"anthropic-version": "2023-06-01"}
    bearer = {"authorization": "Bearer k"}
    assert [DIALECTS["chat"].build_auth_headers(key) for key in ("", "k")] == [
        {},
        bearer,
    ]
    assert [DIALECTS["messages"].build_auth_headers(key) for key in ("", "k")] == [
        version,
        version | bearer | {"x-api-key": "k"},
    ]


def parse_responses_body(role_sequence="U", **fields):
    data = encode_json(build_request(role_sequence, "responses", **fields))
    return parse_request(data, DIALECTS["responses"]).body


def test_advice_names_each_known_cause():
    list_advice = DIALECTS["responses"].list_advice
    body = parse_responses_body("XU", previous_response_id="r")
    assert len(list_advice(body, Policy(stored=True))) == 1
    assert len(list_advice(body, Policy(stored=False))) == 2
    assert list_advice(parse_responses_body(), Policy(stored=False)) == []
    body = parse_responses_body(input=[{"type": "item_reference", "id": "a"}])
    assert "`store: false`" in list_advice(body, Policy(stored=False))[0]


@pytest.mark.parametrize(
    ("frame_type", "expected"), [("response.create", True), ("x", False)]
)
def test_only_response_create_frame_is_a_request(frame_type, expected):
    body = parse_responses_body(type=frame_type)
    assert DIALECTS["responses"].is_request(body) == expected


@pytest.mark.parametrize("api", APIS)
def test_role_sequence_is_the_same_on_each_api(api):
    assert (
        format_role_sequence(
            parse_request(encode_json(build_request("SDXUACT", api)), DIALECTS[api])
        )
        == "S D x U A C T"
    )
