"""The repairs of turns, of orphan results and of the system text."""

import pytest

from devrole_middleware import Policy, rewrite
from devrole_middleware.policy import REPAIR_NAMES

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
    build_text_block,
    capture_report,
    format_rewritten_request,
    rewrite_sequence,
)

ALTERNATE = Policy(alternate=True)
ORPHANS = Policy(repairs={"orphan-results"})


def format_codes(body, api, policy):
    """Rewrite `body`, and format each item as the codes of its markers.

    `_` is a blank user turn, and `a` a blank assistant turn.
    """

    def format_item(item):
        if item.get("content") == " ":
            return {"user": "_", "assistant": "a"}[item["role"]]
        return "".join(marker[0] for marker in find_markers(item)) or (
            "C" if "call0" in str(item) else "-"
        )

    actual = rewrite_json(body, api, policy)
    return " ".join(
        ["S"] * ("system" in actual)
        + [format_item(item) for item in actual[get_items_field(api)]]
    )


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("repair", "role_sequence", "expected"),
    [
        ("user-first", "SAU", "S _ A U"),
        ("user-first", "CT", "_ C T"),
        ("user-first", "O", "_ O"),
        ("user-first", "XAU", "- _ A U"),
        ("user-first", "SUA", "S U A"),
        ("user-first", "", ""),
        ("user-first", "X", "-"),
        ("empty-turns", "UEUEE", "U U"),
        ("empty-turns", "UCTAU", "U C T A U"),
        ("assistant-runs", "UAAAUAA", "U AAA U AA"),
        ("assistant-runs", "UAXAU", "U AA - U"),
        ("assistant-runs", "UACTAUU", "U A C T A U U"),
        ("orphan-results", "UOAU", "U O A U"),
        ("orphan-results", "UCOOTA", "U C T O O A"),
        ("orphan-results", "UCOSTU", "U C TS O U"),
        ("alternate", "AAUUXU", "_ AA UUU -"),
        ("alternate", "UCTUU", "U C T a UU"),
        ("alternate", "UACTAU", "U A _ C T A U"),
        ("alternate", "UAACT", "U AA _ C T"),
        ("alternate", "UCACTT", "U C A C T T"),
        ("alternate", "UWWU", "U a WW a U"),
        ("alternate", "ACT", "_ A _ C T"),
        ("alternate", "UCTXU", "U C T a - U"),
    ],
)
def test_repair_gives_expected_sequence(api, repair, role_sequence, expected):
    policy = ALTERNATE if repair == "alternate" else Policy(repairs={repair})
    body = build_request(role_sequence, api)
    assert format_codes(body, api, policy) == expected
    if "S" not in role_sequence:
        assert rewrite_json(body, api) == body
    if rewrite_json(body, api, policy) != rewrite_json(body, api):
        assert repair in capture_report(body, api, policy).repaired


@pytest.mark.parametrize("api", APIS)
def test_alternate_inserts_no_turn_before_pending_result(api):
    codes = format_codes(build_request("UPTUTU", api), api, ALTERNATE)
    assert codes.endswith("C T U T a U")


def test_user_first_adds_turn_to_lone_system_prompt():
    repairs = {"user-first"}
    assert rewrite_sequence("S", repairs=repairs) == "system: S0 | user:  "
    assert rewrite_sequence("SX", repairs=repairs) == "system: S0 | user:   | system: "
    assert (
        rewrite_sequence("", "messages", top={"system": "top"}, repairs=repairs)
        == "[system] top | user:  "
    )
    assert (
        rewrite_sequence("S", "responses", top={"generate": False}, repairs=repairs)
        == "system: S0"
    )


@pytest.mark.parametrize(
    ("api", "top"),
    [
        ("responses", {"previous_response_id": "r"}),
        ("messages", {"thread": {"type": "continue"}}),
    ],
)
def test_continuation_gets_no_first_turn_and_has_no_orphans(api, top):
    body = build_request("OA", api, **top)
    assert rewrite_json(body, api, Policy(repairs=REPAIR_NAMES)) == body


@pytest.mark.parametrize(
    ("turn", "is_kept"),
    [
        ({}, False),
        ({"content": None, "tool_calls": [], "refusal": None, "prefix": False}, False),
        (
            {
                "content": [build_text_block("")],
                "name": "n",
                "id": "1",
                "status": "completed",
                "phase": "p",
                **CACHED,
            },
            False,
        ),
        ({"content": " "}, True),
        ({"content": "", "reasoning_content": "Hm."}, True),
        ({"content": [{"type": "thinking"}]}, True),
        ({"content": 0}, True),
    ],
    ids=str,
)
def test_empty_turns_removes_only_turns_without_content(turn, is_kept):
    body = {
        "messages": [{"role": "user", "content": ""}, {"role": "assistant", **turn}]
    }
    assert (
        len(rewrite_json(body, policy=Policy(repairs={"empty-turns"}))["messages"])
        == 1 + is_kept
    )


def test_reasoning_item_prevents_removal_and_joining():
    body = build_request("UEEU", "responses")
    body["input"].insert(1, {"type": "reasoning"})
    assert format_codes(body, "responses", Policy(repairs={"empty-turns"})) == "U - - U"
    body = build_request("UAACT", "responses")
    body["input"][2:2] = body["input"][3:3] = [{"type": "reasoning"}]
    body["input"][3:5] = reversed(body["input"][3:5])
    assert (
        format_codes(body, "responses", Policy(repairs={"assistant-runs"}))
        == "U A - A - C T"
    )
    assert format_codes(body, "responses", ALTERNATE) == "U A _ - A _ - C T"


def test_joined_turns_keep_the_fields_of_both():
    first = {
        "role": "assistant",
        "content": "a",
        "reasoning_content": "r",
        "images": [1],
        "id": "1",
        "x": 1,
        "y": None,
    }
    second = {
        "role": "assistant",
        "content": "b",
        "reasoning_content": "s",
        "images": [2],
        "id": "2",
        "x": None,
        "y": "",
    }
    [joined] = rewrite_json(
        {"messages": [first, second]}, policy=Policy(repairs={"assistant-runs"})
    )["messages"]
    assert joined == first | {
        "content": "a\n\nb",
        "reasoning_content": "r\n\ns",
        "images": [1, 2],
        "id": "2",
        "y": "",
    }


def test_joined_responses_turns_are_output_text():
    body = build_request("UAA", "responses")
    body["input"][2] |= {"content": [{"type": "output_text", "text": "b"}], "id": "2"}
    joined = rewrite_json(body, "responses", ALTERNATE)["input"][1]
    assert joined == body["input"][2] | {
        "content": [{"type": "output_text", "text": "<A1>\n\nb"}]
    }


def test_alternate_separates_unjoinable_turns():
    body = build_request("UUUAA")
    body["messages"][1]["content"] = body["messages"][3]["content"] = {"a": 1}
    assert format_codes(body, "chat", ALTERNATE) == "U a - a U - _ A"


def test_alternate_joins_no_turns_across_system_message():
    assert (
        rewrite_sequence("USU", placement="rename", alternate=True)
        == "user: U0 | system: S1 | user: U2"
    )


@pytest.mark.parametrize("api", APIS)
def test_orphan_becomes_tagged_user_text(api):
    last = rewrite_json(build_request("UCTO", api), api, ORPHANS)[get_items_field(api)][
        -1
    ]
    assert (last["role"], last["content"]) == (
        "user",
        "<tool_result>\n<O3>\n</tool_result>",
    )


def test_orphan_keeps_images_and_json():
    def convert_orphan(api="chat", **fields):
        return rewrite_json({"messages": [{"role": "tool", **fields}]}, api, ORPHANS)[
            "messages"
        ][0]

    image = {"type": "image_url"}
    assert convert_orphan(content=[image, build_text_block("a")])["content"] == [
        build_text_block("<tool_result>\na\n</tool_result>"),
        image,
    ]
    assert (
        convert_orphan(content={"a": "é"})["content"]
        == '<tool_result>\n{"a": "\\u00e9"}\n</tool_result>'
    )
    assert convert_orphan("ollama", content="", images=["i"])["images"] == ["i"]


def test_result_is_no_orphan_if_call_id_is_unknown():
    for index, field in ((1, "tool_calls"), (2, "tool_call_id")):
        body = build_request("UCT")
        body["messages"][index][field] = [{"function": {}}] if index == 1 else None
        assert rewrite_json(body, policy=ORPHANS) == body
    for reference in ({"type": "item_reference", "id": "1"}, {"id": "1"}):
        body = build_request("UO", "responses")
        body["input"].insert(1, reference)
        assert rewrite_json(body, "responses", Policy(repairs=REPAIR_NAMES)) == body
    body = {"messages": [{"role": "function", "content": "f"}]}
    assert rewrite_json(body, policy=ORPHANS) == body


def test_message_with_results_and_text_is_split():
    body = build_request("UCTO", "messages")
    body["messages"][2]["content"][:0] = body["messages"].pop()["content"]
    body["messages"][2] |= {
        "content": [*body["messages"][2]["content"], build_text_block("<U9>")],
        "x": 1,
    }
    assert format_codes(body, "messages", ORPHANS) == "U C T OU"
    assert format_codes(body, "messages", ALTERNATE) == "U C OT a U"
    assert [
        item.get("x") for item in rewrite_json(body, "messages", ALTERNATE)["messages"]
    ] == [*[None] * 4, 1]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            [
                build_text_block(BILLING),
                build_text_block("a", **CACHED),
                {"type": "image"},
            ],
            [build_text_block("a", **CACHED), {"type": "image"}],
        ),
        (
            [build_text_block(f"{BILLING} cc_entry=cli\n\na", **CACHED)],
            [build_text_block("a", **CACHED)],
        ),
        (f"{BILLING}Be brief; be kind.", "Be brief; be kind."),
        (f"See {BILLING}", f"See {BILLING}"),
        ([build_text_block(f"See {BILLING}")], [build_text_block(f"See {BILLING}")]),
        ([build_text_block(BILLING)], None),
        (f"{BILLING}\n{BILLING}", None),
    ],
    ids=[
        "blocks",
        "joined by a line",
        "joined by nothing",
        "quoted",
        "quoted in a block",
        "alone",
        "twice",
    ],
)
def test_billing_line_removes_only_that_line(content, expected):
    policy = Policy(repairs={"billing-line"})
    assert (
        rewrite_json(
            build_request("U", "messages", system=content), "messages", policy
        ).get("system")
        == expected
    )
    body = {
        "messages": [
            {"role": "system", "content": content},
            {"role": "user", "content": BILLING},
        ]
    }
    assert [
        each["content"] for each in rewrite_json(body, policy=policy)["messages"]
    ] == [
        expected or "",
        BILLING,
    ]
    if content != expected:
        assert capture_report(body, policy=policy).repaired == ("billing-line",)


def test_item_types_adds_missing_type():
    body = {
        "input": [
            {"role": "user", "content": "u"},
            {"role": "assistant", "type": None},
            {"type": "reasoning"},
        ]
    }
    policy = Policy(repairs={"item-types"})
    assert [
        item["type"] for item in rewrite_json(body, "responses", policy)["input"]
    ] == [
        "message",
        "message",
        "reasoning",
    ]
    assert capture_report(body, "responses", policy).repaired == ("item-types",)
    assert rewrite_json(build_request("UA"), policy=policy) == build_request("UA")


def test_system_blocks_joins_system_prompt():
    policy = Policy(repairs={"system-blocks"})
    assert (
        rewrite_json(build_request("KDU"), policy=policy)["messages"][0]["content"]
        == "<K0>\n\n<D1>"
    )
    body = build_request(
        "U", "messages", system=[build_text_block("a"), build_text_block("b")]
    )
    assert rewrite_json(body, "messages", policy)["system"] == "a\n\nb"
    assert capture_report(body, "messages", policy).repaired == ("system-blocks",)
    for system in (
        [build_text_block("a", **CACHED)],
        [build_text_block(BILLING), build_text_block("b")],
        [build_text_block("a"), build_text_block("b"), {"type": "image"}],
    ):
        assert (
            rewrite_json(body | {"system": system}, "messages", policy)["system"]
            == system
        )
    two_blocks = {
        "messages": [
            {"role": "user", "content": [build_text_block("a"), build_text_block("b")]}
        ]
    }
    assert rewrite_json(two_blocks, policy=policy) == two_blocks


def test_off_repairs_nothing():
    assert (
        format_rewritten_request(build_request("AA"), placement="off", alternate=True)
        == "assistant: A0 | assistant: A1"
    )


@pytest.mark.parametrize("api", APIS)
def test_request_that_needs_no_repair_keeps_its_bytes(api):
    body = encode_json(build_request("UCTAUAU", api))
    repairs = set(REPAIR_NAMES) - {"missing-reasoning"}
    assert rewrite(body, api, Policy(alternate=True, repairs=repairs)) is body


def test_alternate_splits_only_mixed_messages():
    body = build_request("UCT", "messages")
    body["messages"][2]["content"].append(build_text_block("<U9>"))
    assert format_codes(body, "messages", ALTERNATE) == "U C T a U"
    body = build_request("UPTT", "messages")
    body["messages"][2]["content"] += body["messages"].pop()["content"]
    assert rewrite_json(body, "messages", ALTERNATE) == body
