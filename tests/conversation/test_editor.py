"""The rules of docs/rewriting.md, with one example each."""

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
    BILLING,
    CACHED,
    UNTAGGED_NOTES,
    build_text_block,
    capture_report,
    rewrite_chat_messages,
    rewrite_sequence,
)


@pytest.mark.parametrize(
    ("role_sequence", "placement", "expected"),
    [
        ("DSUDSU", "hoist", "system: S1+D0+D3 | user: U2+[S4]+U5"),
        ("USDSU", "hoist", "system: D2 | user: U0+[S1+S3]+U4"),
        ("UCDT", "hoist", "system: D2 | user: U0 | assistant:  | tool: T3"),
        ("UPSTSTS", "hoist", "user: U0 | assistant:  | tool: T3 | tool: T5+[S2+S4+S6]"),
        (
            "UCSCTT",
            "hoist",
            "user: U0 | assistant:  | assistant:  | tool: T4 | tool: T5+[S2]",
        ),
        ("UCST", "hoist-only", "user: U0 | assistant:  | tool: T3 | system: S2"),
        ("UAN", "hoist", "user: U0 | assistant: A1 | user: []"),
        ("NUNU", "hoist", "user: U1 | user: U3"),
        ("SDN", "hoist", "system: S0 | user: [D1]"),
        ("D", "hoist", "system: D0"),
        (
            "UCTI",
            "hoist",
            "user: U0 | assistant:  | tool: T2+[I3a] | user: (image_url|)",
        ),
        ("SIU", "hoist", "system: S0+I1a | user: U2(image_url|)"),
        ("UXS", "hoist", "user: U0+[S2] | system: "),
        ("XDU", "hoist", "system: D1 | system:  | user: U2"),
        ("SDUDU", "inline", "system: S0+D1 | user: U2+[D3]+U4"),
        ("USUSUAU", "hoist", "user: U0+[S1]+U2+[S3]+U4 | assistant: A5 | user: U6"),
        ("USWSW", "hoist", "user: U0+[S1] | user: W2+[S3]+W4"),
        ("ASUSU", "hoist", "assistant: A0 | user: [S1]+U2+[S3]+U4"),
        ("UXSU", "hoist", "user: U0+[S2]+U3 | system: "),
        (
            "UCASCTT",
            "hoist",
            "user: U0 | assistant:  | assistant: A2 | assistant:  | tool: T5 | "
            "tool: T6+[S3]",
        ),
        (
            "UCXASCTT",
            "inline",
            "user: U0 | assistant:  | system:  | assistant: A3 | assistant:  | "
            "tool: T6 | tool: T7+[S4]",
        ),
        (
            "UCTASCT",
            "hoist",
            "user: U0 | assistant:  | tool: T2 | assistant: A3 | user: [S4] | "
            "assistant:  | tool: T6",
        ),
        (
            "UCSAU",
            "hoist",
            "user: U0 | assistant:  | user: [S2] | assistant: A3 | user: U4",
        ),
        ("SO", "hoist", "system: S0 | tool: O1"),
        ("DO", "hoist", "system: D0 | tool: O1"),
        (
            "UAXSXA",
            "hoist",
            "user: U0 | assistant: A1 | system:  | user: [S3] | system:  | "
            "assistant: A5",
        ),
        ("USSU", "hoist-only", "user: U0 | system: S1+S2 | user: U3"),
        ("UXSSU", "hoist-only", "user: U0 | system:  | system: S2+S3 | user: U4"),
        ("UID", "hoist-only", "system: D2 | user: U0 | system: I1a(image_url|)"),
        (
            "SDUSUCTS",
            "hoist-all",
            "system: S0+S3+S7+D1 | user: U2 | user: U4 | assistant:  | tool: T6",
        ),
        ("UAS", "hoist-all", "user: U0 | assistant: A1 | user: [S2]"),
        ("SDUD", "rename", "system: S0 | system: D1 | user: U2 | system: D3"),
    ],
)
def test_placement_gives_expected_conversation(role_sequence, placement, expected):
    assert rewrite_sequence(role_sequence, placement=placement) == expected


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("role_sequence", "policy_fields", "expected"),
    [
        ("UBU", {"alternate": True}, "user: U0+B1+U2"),
        (
            "USUAUU",
            {"alternate": True},
            "user: U0+[S1]+U2 | assistant: A3 | user: U4+U5",
        ),
        (
            "SUADU",
            {"system_role": False},
            "user: [S0+D3]+U1 | assistant: A2 | user: U4",
        ),
        ("SAU", {"system_role": False}, "user: [S0] | assistant: A1 | user: U2"),
        ("SD", {"system_role": False}, "user: [S0+D1]"),
        ("SUDU", {"system_role": False, "alternate": True}, "user: [S0+D2]+U1+U3"),
    ],
)
def test_policy_requirements_give_expected_conversation(
    api, role_sequence, policy_fields, expected
):
    assert rewrite_sequence(role_sequence, api, **policy_fields) == expected


def test_alternate_does_not_merge_unknown_item_type():
    body = build_request("UUU", "responses")
    body["input"][1]["type"] = "not_a_message"
    assert rewrite_json(body, "responses", Policy(alternate=True)) == body


@pytest.mark.parametrize(
    ("api", "field"), [("responses", "instructions"), ("messages", "system")]
)
def test_system_field_becomes_note_without_system_role(api, field):
    assert (
        rewrite_sequence("U", api, top={field: "top"}, system_role=False)
        == "user: [top]+U0"
    )


@pytest.mark.parametrize(
    ("api", "field"), [("responses", "instructions"), ("messages", "system")]
)
def test_only_instruction_becomes_user_turn_beside_system_field(api, field):
    assert (
        rewrite_sequence("D", api, top={field: "top"}) == f"[{field}] top | user: [D0]"
    )


def test_string_input_receives_note_without_system_role():
    actual = rewrite_json(
        {"instructions": "top", "input": "Hi"},
        "responses",
        Policy(system_role=False, note="{text}"),
    )
    assert actual == {
        "input": [{"type": "message", "role": "user", "content": "top\n\nHi"}]
    }


@pytest.mark.parametrize(
    ("role_sequence", "top", "stored", "expected"),
    [
        ("DU", {}, False, "[instructions] D0 | user: U1"),
        ("DU", {"instructions": "top"}, False, "[instructions] top+D0 | user: U1"),
        ("DU", {"instructions": ""}, True, "system: D0 | user: U1"),
        ("SU", {"instructions": None}, True, "system: S0 | user: U1"),
        ("SU", {"store": False}, True, "system: S0 | user: U1"),
        ("DU", {"previous_response_id": None}, True, "system: D0 | user: U1"),
        (
            "DUD",
            {"conversation": {"id": "c"}, "store": False},
            True,
            "user: [D0]+U1+[D2]",
        ),
        ("D", {"conversation": "c"}, True, "user: [D0]"),
        ("DD", {"generate": False}, True, "system: D0+D1"),
        (
            "DD",
            {"prompt_cache_options": {"prewarm": False}},
            True,
            "system: D0 | user: [D1]",
        ),
        ("DO", {"conversation": "c"}, True, "function_call_output: O1+[D0]"),
        (
            "UDU",
            {"instructions": [{"text": "top"}]},
            False,
            "[instructions] top | user: U0+[D1]+U2",
        ),
    ],
)
def test_responses_system_location_depends_on_storage(
    role_sequence, top, stored, expected
):
    assert (
        rewrite_sequence(role_sequence, "responses", top=top, stored=stored) == expected
    )


def test_fold_keeps_billing_line_and_cached_text_as_blocks():
    actual = rewrite_chat_messages(
        ("system", "a"),
        (
            "system",
            [
                build_text_block(BILLING),
                build_text_block("b", **CACHED),
                build_text_block("c"),
            ],
        ),
        ("developer", "d"),
        ("user", "u"),
    )
    assert actual[0]["content"] == [
        build_text_block("a\n\n"),
        build_text_block(BILLING),
        build_text_block("\n\nb", **CACHED),
        build_text_block("\n\nc\n\nd"),
    ]


def test_note_keeps_cache_control_when_joined():
    policy = Policy(note="[{text}]")
    assert rewrite_chat_messages(
        ("user", "u"), ("system", [build_text_block("s", **CACHED)]), policy=policy
    )[0]["content"] == [build_text_block("u\n\n[s]", **CACHED)]


def test_note_is_own_block_beside_image():
    policy = Policy(note="[{text}]")
    image = {"type": "image_url"}
    assert rewrite_chat_messages(("user", [image]), ("system", "s"), policy=policy)[0][
        "content"
    ] == [image, build_text_block("\n\n[s]")]
    actual = rewrite_chat_messages(
        ("assistant", "a"), ("system", "s"), ("user", [image]), policy=policy
    )
    assert actual[1]["content"] == [build_text_block("[s]\n\n"), image]


def test_note_replaces_null_content():
    policy = Policy(note="[{text}]")
    assert (
        rewrite_chat_messages(("user", None), ("system", "s"), policy=policy)[0][
            "content"
        ]
        == "[s]"
    )


def test_note_template_keeps_special_characters_literal():
    text = '{text} {0} %s "\\" \x1b[2J \u2028 😀'
    actual = rewrite_chat_messages(
        ("user", text), ("system", text), policy=Policy(note='{"a": "\\{text}"} {b}')
    )
    assert actual[0]["content"] == f'{text}\n\n{{"a": "\\{text}"}} {{b}}'


@pytest.mark.parametrize("api", APIS)
def test_exempt_tool_items_are_unchanged(api):
    body = build_request("XDUXS", api)
    exempt_item = body[get_items_field(api)][0]
    actual = rewrite_json(body, api)
    assert actual != body
    assert actual[get_items_field(api)].count(exempt_item) == 2


def test_note_is_not_appended_to_billing_block():
    policy = Policy(note="[{text}]")
    assert rewrite_chat_messages(
        ("user", [build_text_block(BILLING)]), ("system", "s"), policy=policy
    )[0]["content"] == [
        build_text_block(BILLING),
        build_text_block("\n\n[s]"),
    ]


def test_note_is_not_prepended_to_billing_block():
    policy = Policy(note="[{text}]")
    actual = rewrite_chat_messages(
        ("assistant", "a"),
        ("system", "s"),
        ("user", [build_text_block(BILLING)]),
        policy=policy,
    )
    assert actual[1]["content"] == [
        build_text_block("[s]\n\n"),
        build_text_block(BILLING),
    ]


def test_fold_keeps_each_billing_block():
    actual = rewrite_chat_messages(
        ("system", [build_text_block(BILLING), build_text_block(BILLING)]),
        ("system", "s"),
        ("user", "u"),
    )
    assert actual[0]["content"] == [
        build_text_block(BILLING),
        build_text_block(BILLING),
        build_text_block("\n\ns"),
    ]


def test_escaped_billing_line_is_recognized():
    escaped = encode_json(build_request("SSU")).replace(
        b"<S0>", b"\\u0078" + BILLING[1:].encode()
    )
    assert json.loads(rewrite(escaped))["messages"][0]["content"] == [
        build_text_block(BILLING),
        build_text_block("\n\n<S1>"),
    ]


def test_blocks_with_conflicting_fields_are_not_joined():
    actual = rewrite_chat_messages(
        ("user", [build_text_block("u", citations=[1])]),
        ("system", [build_text_block("s", citations=[2])]),
        policy=UNTAGGED_NOTES,
    )
    assert actual[0]["content"] == [
        build_text_block("u", citations=[1]),
        build_text_block("\n\ns", citations=[2]),
    ]


def test_blocks_with_distinct_fields_are_joined():
    actual = rewrite_chat_messages(
        ("user", [build_text_block("u", citations=[1])]),
        ("system", [build_text_block("s", other=2, gone=None)]),
        policy=UNTAGGED_NOTES,
    )
    assert actual[0]["content"] == [build_text_block("u\n\ns", citations=[1], other=2)]


def test_message_cache_control_moves_to_last_text_block():
    body = build_request("SLU")
    body["messages"][1] |= CACHED
    assert rewrite_json(body)["messages"][0] == {
        "role": "system",
        "content": [
            build_text_block("<S0>\n\n<L1a>"),
            build_text_block("\n\n<L1b>", **CACHED),
        ],
    }


def test_message_cache_control_moves_to_last_image_block():
    body = build_request("UI")
    body["messages"][1] |= CACHED
    assert (
        rewrite_json(body)["messages"][0]["content"][1]
        == body["messages"][1]["content"][1] | CACHED
    )


def test_note_keeps_cache_control_in_tool_result():
    body = build_request("UCTK")
    assert rewrite_json(body, policy=UNTAGGED_NOTES)["messages"][2]["content"] == [
        build_text_block("<T2>\n\n<K3>", **CACHED)
    ]
    assert capture_report(body).not_carried == ()


def test_note_is_plain_text_in_function_result():
    body = build_request("UCTK")
    body["messages"][2]["role"] = "function"
    assert (
        rewrite_json(body, policy=UNTAGGED_NOTES)["messages"][2]["content"]
        == "<T2>\n\n<K3>"
    )
    assert capture_report(body).not_carried == ("cache_control",)


def test_new_responses_items_and_blocks_have_types():
    body = build_request("KDUAK", "responses")
    system_item, *_, note = rewrite_json(body, "responses", UNTAGGED_NOTES)["input"]
    block = {"type": "input_text", "text": "<K4>", **CACHED}
    assert note == {"type": "message", "role": "user", "content": [block]}
    assert (system_item["type"], [each["type"] for each in system_item["content"]]) == (
        "message",
        ["input_text"] * 2,
    )


def test_hoist_only_copy_of_unstored_instruction_is_note():
    assert (
        rewrite_sequence("USDU", "responses", "hoist-only", {"instructions": "top"})
        == "[instructions] top+D2 | user: U0+[S1+D2]+U3"
    )


def test_chat_batch_is_rewritten_by_row():
    rows = [build_request("DU")["messages"], 7, build_request("U")["messages"]]
    assert rewrite_json({"messages": rows})["messages"] == [
        rewrite_json(build_request("DU"))["messages"],
        *rows[1:],
    ]


def test_batch_is_unchanged_on_messages_api():
    rows = [build_request("DU")["messages"], 7, build_request("U")["messages"]]
    assert rewrite_json({"messages": rows}, "messages") == {"messages": rows}


def test_anthropic_result_receives_note_and_cache_control():
    result = rewrite_json(
        build_request("UCTK", "messages"), "messages", UNTAGGED_NOTES
    )["messages"][-1]
    assert result["content"] == [
        {
            "type": "tool_result",
            "tool_use_id": "call00010",
            "content": "<T2>\n\n<K3>",
            **CACHED,
        }
    ]


@pytest.mark.parametrize(
    ("role_sequence", "order"),
    [("UCTS", ["T2", "U9", "S3"]), ("UCST", ["T3", "S2", "U9"])],
)
def test_note_keeps_order_with_text_after_anthropic_result(role_sequence, order):
    body = build_request(role_sequence, "messages")
    body["messages"][role_sequence.index("T")]["content"].append(
        build_text_block("<U9>")
    )
    assert find_markers(rewrite_json(body, "messages")) == ["U0", *order]


def test_clear_at_entry_expires_at_next_user_message():
    body = build_request("USAUS", "messages")
    for entry in body["messages"][1::3]:
        entry["clear_at"] = "next_user_message"
    assert find_markers(rewrite_json(body, "messages")) == ["U0", "A2", "U3", "S4"]


def test_clear_at_never_does_not_expire():
    body = build_request("USAUS", "messages")
    body["messages"][4]["clear_at"] = "next_user_message"
    body["messages"][1]["clear_at"] = "never"
    assert find_markers(rewrite_json(body, "messages")) == [
        "U0",
        "S1",
        "A2",
        "U3",
        "S4",
    ]


def test_clear_at_applies_to_leading_entry():
    body = build_request("SUSA", "messages")
    for entry in body["messages"][::2]:
        entry["clear_at"] = "next_user_message"
    assert find_markers(rewrite_json(body, "messages")) == ["U1", "S2", "A3"]


def test_merged_user_turns_keep_every_block():
    image = {"type": "image_url"}
    policy = UNTAGGED_NOTES
    actual = rewrite_chat_messages(
        ("user", ""),
        ("system", [image]),
        ("user", [build_text_block("a"), build_text_block("b")]),
        ("system", [image]),
        policy=policy,
    )
    assert actual == [
        {
            "role": "user",
            "content": [build_text_block("a"), build_text_block("b"), image, image],
        }
    ]


def test_folded_system_message_keeps_every_image():
    image = {"type": "image_url"}
    assert (
        rewrite_chat_messages(
            ("user", "u"), ("system", [image]), ("system", [image]), policy="hoist-only"
        )[1]["content"]
        == [image] * 2
    )


def test_merged_ollama_turns_keep_every_image():
    assert find_markers(rewrite_json(build_request("UIUIU", "ollama"), "ollama")) == [
        "U0",
        "I1a",
        "U2",
        "I3a",
        "U4",
        "I1b",
        "I3b",
    ]


def test_leading_run_is_appended_to_anthropic_system_field():
    assert (
        rewrite_sequence("SDU", "messages", top={"system": "top"})
        == "[system] top+S0+D1 | user: U2"
    )


def test_rename_does_not_fold():
    assert (
        rewrite_sequence("DDDU", placement="rename")
        == "system: D0 | system: D1 | system: D2 | user: U3"
    )


def test_note_keeps_cache_control_in_responses_result():
    output = rewrite_json(
        build_request("UCTK", "responses"), "responses", UNTAGGED_NOTES
    )["input"][-1]["output"]
    assert output == [{"type": "input_text", "text": "<T2>\n\n<K3>", **CACHED}]
