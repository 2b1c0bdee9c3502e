"""Notes in turns that already hold other notes, media or results."""

import pytest

from devrole_middleware import Policy

from ..support.conversations import (
    APIS,
    build_request,
    find_markers,
    format_messages,
    get_items_field,
    rewrite_json,
)

NOTE_POLICY = Policy("inline", note="[{text}]")


@pytest.mark.parametrize("api", APIS)
def test_leading_image_precedes_a_later_image_in_the_same_turn(api):
    result = rewrite_json(build_request("IUI", api), api, NOTE_POLICY)
    markers = find_markers(result[get_items_field(api)][-1])
    assert markers == ["U1", "I2a", "I0b", "I2b"]


@pytest.mark.parametrize("api", APIS)
def test_each_of_many_user_turns_keeps_its_own_notes(api):
    policy = Policy("inline", note="[{text}]", system_role=False)
    result = rewrite_json(build_request("SUSASUSASUSUS", api), api, policy)
    turns = ["".join(find_markers(line)) for line in format_messages(result)]
    assert turns == ["S0U1S2", "A3", "S4U5S6", "A7", "S8U9S10U11S12"]


def test_system_field_of_an_unstored_continuation_goes_into_the_opening_result():
    request = build_request("OSU", "responses", instructions="<Z0>")
    request |= {"previous_response_id": "resp_1", "store": False}
    policy = Policy(note="[{text}]", system_role=False)
    assert format_messages(rewrite_json(request, "responses", policy)) == [
        "function_call_output: <O0>\n\n[<Z0>\n\n<S1>]",
        "user: <U2>",
    ]


def test_result_with_an_empty_block_list_takes_a_note():
    request = build_request("UCTS")
    request["messages"][2]["content"] = []
    result = rewrite_json(request, policy=NOTE_POLICY)
    assert result["messages"][2]["content"] == [{"type": "text", "text": "[<S3>]"}]
