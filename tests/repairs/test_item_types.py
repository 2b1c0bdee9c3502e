"""Each type of Responses item in the `openai` SDK 3.77, and unknown types."""

import pytest

from devrole_middleware import Policy

from ..support.conversations import build_request, format_messages, rewrite_json

TEXT_RESULT_TYPES = """function_call_output custom_tool_call_output
    local_shell_call_output apply_patch_call_output"""
NON_APPENDABLE_RESULT_TYPES = """computer_call_output shell_call_output
    tool_search_output clock_call_output program_output mcp_approval_response
    video_metadata_call_output video_read_call_output future_output"""
CALL_TYPES = """function_call custom_tool_call computer_call local_shell_call shell_call
    apply_patch_call tool_search_call clock_call program mcp_approval_request
    video_metadata_call video_read_call item_reference future_call"""
OTHER_TURN_TYPES = """file_search_call web_search_call code_interpreter_call
    image_generation_call mcp_call reasoning compaction future_item"""
EXEMPT_TYPES = """additional_tools mcp_list_tools compaction_trigger
    configuration_update reasoning_deadline current_time_reminder"""


def rewrite_item_types(*types):
    """Rewrite items of `types` after a user turn. None is a late system message."""
    items = [
        {"type": each, "output": "out"} if each else {"role": "system", "content": "s"}
        for each in types
    ]
    body = {"input": [{"role": "user", "content": "u"}, *items]}
    return format_messages(rewrite_json(body, "responses", Policy(note="{text}")))[1:]


@pytest.mark.parametrize("item_type", TEXT_RESULT_TYPES.split())
def test_note_is_appended_to_text_result(item_type):
    assert rewrite_item_types("function_call", None, item_type) == [
        "function_call: out",
        f"{item_type}: out\n\ns",
    ]


@pytest.mark.parametrize("item_type", NON_APPENDABLE_RESULT_TYPES.split())
def test_note_follows_non_appendable_result(item_type):
    assert rewrite_item_types("function_call", None, item_type) == [
        "function_call: out",
        f"{item_type}: out",
        "user: s",
    ]


@pytest.mark.parametrize("item_type", CALL_TYPES.split() + OTHER_TURN_TYPES.split())
def test_note_moves_to_result_only_after_call(item_type):
    actual = rewrite_item_types(
        item_type, None, "function_call", "function_call_output"
    )
    assert (
        ("user: s" not in actual)
        == actual[-1].endswith("\n\ns")
        == (item_type in CALL_TYPES.split())
    )


@pytest.mark.parametrize("item_type", EXEMPT_TYPES.split())
def test_exempt_item_is_not_turn(item_type):
    body = build_request("DUDU", "responses", store=False)
    body["input"][0:0] = body["input"][3:3] = [{"type": item_type}]
    actual = format_messages(rewrite_json(body, "responses"))
    assert actual == [
        "[instructions] <D0>\n\n<D2>",
        f"{item_type}: ",
        "user: <U1>",
        f"{item_type}: ",
        "user: <U3>",
    ]


@pytest.mark.parametrize("item_type", ["message", "", None])
def test_role_classifies_item_without_type(item_type):
    body = build_request("DU", "responses")
    body["input"][0]["type"] = item_type
    assert format_messages(rewrite_json(body, "responses")) == [
        "system: <D0>",
        "user: <U1>",
    ]
