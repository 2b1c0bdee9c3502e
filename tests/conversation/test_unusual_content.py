"""A valid request stays valid, and a malformed item does not stop the rewrite."""

import json

import pytest

from devrole_middleware import Policy, rewrite

from ..support.conversations import (
    APIS,
    build_request,
    encode_json,
    find_markers,
    get_items_field,
    rewrite_json,
)
from ..support.rewriting import (
    CACHED,
    UNTAGGED_NOTES,
    build_text_block,
    capture_report,
    format_rewritten_request,
    rewrite_chat_messages,
)

NON_APPENDABLE_CONTENTS = [
    {"height": 1},
    7,
    True,
    ["a", "b"],
    [{"type": "tool_reference"}],
    [build_text_block("a"), {"type": "search_result"}],
]


def build_request_with_result(api, content):
    body = build_request("DUCTS", api)
    result = body[get_items_field(api)][3]
    result_record = result["content"][0] if api == "messages" else result
    result_record["output" if api == "responses" else "content"] = content
    return body, result


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("content", NON_APPENDABLE_CONTENTS, ids=str)
def test_note_follows_non_appendable_result(api, content):
    body, result = build_request_with_result(api, content)
    actual = rewrite_json(body, api, UNTAGGED_NOTES)
    assert actual[get_items_field(api)][-2] == result
    assert actual[get_items_field(api)][-1]["content"] == "<S4>"
    assert "developer" not in json.dumps(actual)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize(
    "content", [None, "", [], [build_text_block("a")], [{"type": "image"}]], ids=str
)
def test_note_is_appended_to_result(api, content):
    body, _ = build_request_with_result(api, content)
    last = rewrite_json(body, api, UNTAGGED_NOTES)[get_items_field(api)][-1]
    assert "call0" in json.dumps(last)
    assert find_markers(last) == ["S4"]
    assert ("\\n" in json.dumps(last)) == bool(content)


@pytest.mark.parametrize("earlier_turns", ["", "UA" * 10], ids=["short", "long"])
@pytest.mark.parametrize("role_sequence", ["UCTS", "UCST", "UCDTS"])
@pytest.mark.parametrize(
    ("caller", "item_count"), [("direct", 3), ("code_execution_20260120", 4)]
)
def test_anthropic_result_for_program_is_not_appendable(
    earlier_turns, role_sequence, caller, item_count
):
    body = build_request(earlier_turns + role_sequence, "messages")
    body["messages"][len(earlier_turns) + 1]["content"][0]["caller"] = {"type": caller}
    items = rewrite_json(body, "messages")["messages"]
    assert len(items) == len(earlier_turns) + item_count


def test_responses_result_for_direct_caller_is_appendable():
    body = build_request("UCTS", "responses")
    body["input"][2]["caller"] = {"type": "direct"}
    assert format_rewritten_request(body, "responses").endswith("T2+[S3]")


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("content", [{"a": 1}, 7, ["a"]], ids=str)
def test_note_skips_non_appendable_user_turn(api, content):
    body = build_request("USUASU", api)
    for index in (0, 5):
        body[get_items_field(api)][index]["content"] = content
    actual = [
        item["content"]
        for item in rewrite_json(body, api, UNTAGGED_NOTES)[get_items_field(api)]
    ]
    assert actual == [content, "<S1>\n\n<U2>", "<A3>", "<S4>", content]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "malformed_value",
    [
        None,
        1.5,
        "text",
        {"role": 7},
        {"role": "system", "content": 7},
        {"role": "narrator"},
    ],
    ids=str,
)
def test_malformed_item_does_not_prevent_rewrite(api, malformed_value):
    body = build_request("DUSAU", api)
    body[get_items_field(api)].insert(4, malformed_value)
    actual = rewrite_json(body, api, UNTAGGED_NOTES)
    assert actual[get_items_field(api)][-2] == malformed_value
    assert actual[get_items_field(api)][-4]["content"] == "<U1>\n\n<S2>"


def test_malformed_instruction_block_is_kept():
    for malformed_value in (
        {"type": "text", "text": {"value": "a"}},
        {"text": "a"},
        7,
        {},
    ):
        assert rewrite_chat_messages(
            ("user", "u"),
            ("system", [build_text_block("s"), malformed_value]),
            policy=UNTAGGED_NOTES,
        )[0]["content"] == [
            build_text_block("u\n\ns"),
            malformed_value,
        ]


def test_empty_blocks_are_dropped_and_bare_string_is_text():
    assert (
        rewrite_chat_messages(
            ("user", "u"),
            ("system", [build_text_block(""), build_text_block(None), "s"]),
            policy=UNTAGGED_NOTES,
        )[0]["content"]
        == "u\n\ns"
    )


def test_bare_string_block_in_turn_is_kept():
    assert rewrite_chat_messages(
        ("user", [build_text_block("u"), "v"]), ("system", "s"), policy=UNTAGGED_NOTES
    )[0]["content"] == [
        build_text_block("u"),
        "v",
        build_text_block("\n\ns"),
    ]


@pytest.mark.parametrize("api", APIS)
def test_instruction_without_content_field_is_exempt(api):
    body = build_request("USU", api)
    body[get_items_field(api)][1] = {"role": "system", "parts": [build_text_block("s")]}
    assert rewrite_json(body, api) == body


def test_instruction_with_only_name_is_empty():
    assert rewrite_json(
        {
            "messages": [
                {"role": "system", "name": "n"},
                *build_request("SU")["messages"],
            ]
        }
    ) == {"messages": build_request("SU")["messages"]}


def test_ollama_route_leaves_block_content_unchanged():
    body = build_request("BK")
    assert rewrite_json(body, "ollama") == body


def test_ollama_route_does_not_append_note_to_parts_message():
    body = {
        "messages": [{"role": "user", "parts": []}, {"role": "system", "content": "s"}]
    }
    assert rewrite_json(body, "ollama", UNTAGGED_NOTES)["messages"] == [
        body["messages"][0],
        {"role": "user", "content": "s"},
    ]


def test_ollama_instruction_keeps_string_content_and_images():
    body = build_request("SIUCTI", "ollama")
    body["messages"][0] |= {"content": "x-anthropic-billing-header: a=1;", **CACHED}
    system_message, user, _, result, last = rewrite_json(
        body, "ollama", UNTAGGED_NOTES
    )["messages"]
    assert system_message == {
        "role": "system",
        "content": "x-anthropic-billing-header: a=1;\n\n<I1a>",
    }
    assert user == {"role": "user", "content": "<U2>", "images": ["<I1b>"]}
    assert (result["content"], last) == (
        "<T4>\n\n<I5a>",
        {"role": "user", "content": "", "images": ["<I5b>"]},
    )


@pytest.mark.parametrize(
    ("escaped_text", "expected"),
    [
        (rb"a\ud83d", "a\ufffd"),
        (rb"\uDE00\uD83D\uD83D\uDE00\ude00", "\ufffd\ufffd😀\ufffd"),
        (rb"\\ud83d\ude00", "\\ud83d\ufffd"),
        (rb"\\\ud83d\\ude00", "\\\ufffd\\ude00"),
    ],
)
@pytest.mark.parametrize("bom", [b"", b"\xef\xbb\xbf"])
def test_lone_surrogate_is_replaced_unless_placement_is_off(
    escaped_text, expected, bom
):
    body = bom + encode_json(build_request("U")).replace(b"<U0>", escaped_text)
    assert (
        json.loads(rewrite(body, policy="rename"))["messages"][0]["content"] == expected
    )
    assert rewrite(body, policy="off") == body
    assert rewrite(body.replace(b"messages", b"other")) == body.replace(
        b"messages", b"other"
    )


@pytest.mark.parametrize(
    ("turn_ttl", "note_ttl", "expected_ttl"),
    [
        ("1h", None, "1h"),
        ("5m", "1h", "1h"),
        (None, "4m", None),
        ("90s", "2m", "2m"),
        ("61m", "1h", "61m"),
        ("60s", "1m", "1m"),
    ],
)
def test_longer_cache_ttl_wins(turn_ttl, note_ttl, expected_ttl):
    def build_cache_fields(ttl):
        return {"cache_control": {"type": "ephemeral"} | ({"ttl": ttl} if ttl else {})}

    actual = rewrite_chat_messages(
        ("user", [build_text_block("u", **build_cache_fields(turn_ttl))]),
        ("system", [build_text_block("s", **build_cache_fields(note_ttl))]),
        policy=UNTAGGED_NOTES,
    )
    assert actual[0]["content"] == [
        build_text_block("u\n\ns", **build_cache_fields(expected_ttl))
    ]
    actual = rewrite_chat_messages(
        ("user", "u"),
        (
            "system",
            [
                build_text_block("s", **build_cache_fields(turn_ttl)),
                build_text_block("t", **build_cache_fields(note_ttl)),
            ],
        ),
        policy=UNTAGGED_NOTES,
    )
    assert actual[0]["content"] == [
        build_text_block("u\n\ns\n\nt", **build_cache_fields(expected_ttl))
    ]
    body = build_request("UCTK", "messages")
    body["messages"][2]["content"][0] |= build_cache_fields(turn_ttl)
    body["messages"][3]["content"][0] |= build_cache_fields(note_ttl)
    assert (
        rewrite_json(body, "messages")["messages"][2]["content"][0]["cache_control"]
        == build_cache_fields(expected_ttl)["cache_control"]
    )


def test_last_effort_moves_to_top_level_output_config():
    body = build_request(
        "USAUSS", "messages", output_config={"effort": "max", "format": {"a": 1}}
    )
    for index, effort in ((1, "high"), (4, "low"), (5, None)):
        body["messages"][index]["output_config"] = {"effort": effort}
    assert rewrite_json(body, "messages")["output_config"] == {
        "effort": "low",
        "format": {"a": 1},
    }
    assert capture_report(body, "messages").not_carried == ()


def test_output_config_is_not_added_without_effort():
    assert "output_config" not in rewrite_json(
        build_request("US", "messages"), "messages"
    )


def test_malformed_system_field_is_kept():
    body = build_request("DU", "messages", system={"a": 1})
    for policy in (UNTAGGED_NOTES, Policy(system_role=False, note="{text}")):
        assert rewrite_json(body, "messages", policy) == body | {
            "messages": [{"role": "user", "content": "<D0>\n\n<U1>"}]
        }


def test_image_in_system_field_is_kept():
    image = {"type": "image"}
    assert rewrite_json(build_request("DU", "messages", system=[image]), "messages")[
        "system"
    ] == [build_text_block("<D0>"), image]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("target", [b"text", b"type", b"call0", b"ephemeral"])
def test_invalid_utf_8_loses_no_text(api, target):
    body = encode_json(build_request("UKCTL", api)).replace(
        b'"' + target, b'"\xff' + target
    )
    actual = rewrite(body, api, Policy(alternate=True, repairs=["orphan-results"]))
    assert sorted(find_markers(actual.decode(errors="replace"))) == sorted(
        find_markers(body.decode(errors="replace"))
    )


def test_result_inside_instruction_is_not_moved():
    body = build_request("UO", "messages")
    body["messages"][1]["role"] = "system"
    assert rewrite_json(body, "messages") == body
