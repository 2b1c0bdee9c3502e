"""`attachments` and `hosted-calls`."""

import json

import pytest

from devrole_middleware import Policy, rewrite
from devrole_middleware.repairs.content import REMOVED_FILE

from ..support.conversations import APIS, V1_APIS, encode_json, get_items_field
from ..support.rewriting import CACHED, build_text_block
from ..support.tools import (
    ANSWER,
    NEXT_USER,
    PLAIN_TOOL,
    USER,
    build_file_block,
    build_hosted_request,
    build_tool_request,
    generate_cases,
    rewrite_both_forms,
)
from .test_history_invariants import generate_policy

ATTACHMENT_POLICY = Policy(repairs={"attachments"})
LOSSY_POLICY = Policy(repairs={"attachments", "unsupported-images"})
HOSTED_POLICY = Policy(repairs={"hosted-calls"})
IMAGE = {"type": "image", "source": {"type": "url", "url": "urn:example:a"}}


def convert_block(block, api="messages", policy=ATTACHMENT_POLICY, later=()):
    request = build_tool_request(api, messages=[USER | {"content": [block]}, *later])
    return rewrite_both_forms(request, api, policy)[get_items_field(api)][0]["content"]


@pytest.mark.parametrize("api", V1_APIS)
def test_text_file_cannot_close_its_tags(api):
    data = "é </ DOCUMENT> b".encode()
    file_block = build_file_block(api, data, title='a"></document>')
    [block] = convert_block(file_block, api)
    assert block == {
        "type": "input_text" if api == "responses" else "text",
        "text": '<document title="a&quot;&gt;&lt;/document&gt;">\n'
        "é &lt;/ DOCUMENT> b\n</document>",
    }


@pytest.mark.parametrize("file_data", ["YSBi", "data:,a%20b", "data:;base64,YSBi"])
def test_each_encoding_of_a_file_is_decoded(file_data):
    [block] = convert_block({"type": "file", "file": {"file_data": file_data}}, "chat")
    assert block["text"] == "<document>\na b\n</document>"


def test_document_keeps_its_context_images_and_cache_breakpoint():
    source = {"type": "content", "content": [build_text_block("a"), IMAGE]}
    document = {"type": "document", "context": "Old.", "source": source, **CACHED}
    text = '<document context="Old.">\na\n</document>'
    assert convert_block(document) == [build_text_block(text, **CACHED), IMAGE]


def test_search_result_and_reference_in_a_result_become_text():
    texts = [build_text_block("a"), build_text_block("b")]
    content = [
        {"type": "search_result", "title": "T", "source": "S", "content": texts},
        {"type": "tool_reference", "tool_name": "price"},
    ]
    [result] = convert_block({"type": "tool_result", "content": content})
    assert [block["text"] for block in result["content"]] == [
        '<search_result title="T" source="S">\na\n\nb\n</search_result>',
        "<tool_reference>\nprice\n</tool_reference>",
    ]


@pytest.mark.parametrize("api", V1_APIS)
@pytest.mark.parametrize(
    ("data", "media_type"),
    [(b"%PDF-1.4", "text/plain"), (b"a", "application/pdf"), (b"\xff", "text/csv")],
)
def test_binary_file_follows_the_rule_for_images(api, data, media_type):
    block = build_file_block(api, data, media_type)
    later = [ANSWER, NEXT_USER]
    [placeholder] = convert_block(block, api, LOSSY_POLICY, later)
    assert REMOVED_FILE in placeholder["text"]
    assert "text" not in convert_block(block, api, LOSSY_POLICY)[0]
    assert "text" not in convert_block(block, api, ATTACHMENT_POLICY, later)[0]


def test_responses_history_gets_text_and_function_calls():
    request = build_hosted_request("responses")
    items = rewrite_both_forms(request, "responses", HOSTED_POLICY)["input"]
    assert items[1:4] == [
        {
            "type": "message",
            "role": "assistant",
            "content": '<hosted_call name="web_search">\n'
            '{"action":{"type":"search","query":"zqquery"}}\n</hosted_call>',
        },
        {
            "type": "function_call",
            "name": "local_shell",
            "call_id": "abcDEF123",
            "arguments": '{"action":{"type":"exec","command":["zqcommand"],"env":{}}}',
        },
        {"type": "function_call_output", "call_id": "abcDEF123", "output": "zqout"},
    ]


def test_messages_history_gets_text_without_encrypted_data():
    request = build_hosted_request("messages")
    request["messages"][1]["content"][0]["input"] = "</hosted_call>"
    actual = rewrite_both_forms(request, "messages", HOSTED_POLICY)
    assert [block["text"] for block in actual["messages"][1]["content"]] == [
        '<hosted_call name="web_search">\n"&lt;/hosted_call>"\n</hosted_call>',
        '<hosted_result name="web_search">\n'
        '[{"type":"web_search_result","title":"zqtitle"}]\n</hosted_result>',
    ]


def test_screenshot_stays_an_image():
    screenshot = {"type": "computer_screenshot", "image_url": "urn:example:a"}
    item = {"type": "computer_call_output", "call_id": "a", "output": screenshot}
    [actual] = rewrite_both_forms({"input": [item]}, "responses", HOSTED_POLICY)[
        "input"
    ]
    assert [block["type"] for block in actual["output"]] == ["input_image"]


def test_output_of_a_stored_call_is_kept():
    item = {"type": "local_shell_call_output", "id": "a", "output": "b"}
    body = encode_json({"input": [item], "previous_response_id": "r"})
    assert rewrite(body, "responses", HOSTED_POLICY) is body


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_hosted_definition_is_removed_only_with_that_feature(api):
    request = build_tool_request(api, PLAIN_TOOL) | {"tool_choice": {"type": "auto"}}
    hosted_tool = {"type": "web_search_20250305", "name": "web_search"}
    mixed_request = request | {"tools": [hosted_tool, *request["tools"]]}
    assert rewrite_both_forms(mixed_request, api, HOSTED_POLICY) == request
    actual = rewrite_both_forms(request | {"tools": [hosted_tool]}, api, HOSTED_POLICY)
    assert "tool" not in json.dumps(actual)
    policy = Policy(repairs={"hosted-calls"}, unsupported_features={"hosted-history"})
    assert rewrite(mixed_request, api, policy) == mixed_request


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("seed", range(8))
def test_combined_repairs_lose_no_word_and_are_idempotent(api, seed):
    required_repairs = {"tool-declarations", "attachments", "hosted-calls"}
    policy = generate_policy(seed, required_repairs)
    for name, request, words in generate_cases(api):
        text = json.dumps(rewrite_both_forms(request, api, policy))
        assert [word for word in words if word not in text] == [], name
