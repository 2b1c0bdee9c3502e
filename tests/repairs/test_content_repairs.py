"""The repairs of content types, reasoning, effort levels and images."""

import pytest

from devrole_middleware import ConfigError, Policy
from devrole_middleware.apis import DIALECTS
from devrole_middleware.repairs.content import REMOVED_IMAGE
from devrole_middleware.repairs.tool_results import MOVED_IMAGE

from ..support.conversations import APIS, build_request, get_items_field, rewrite_json
from ..support.histories import (
    IMAGE,
    build_calls,
    build_message,
    build_result,
    convert_history,
    flatten_history,
)
from ..support.rewriting import build_text_block, capture_report

USER = build_message("user", "u")
TEXT_BLOCKS = [build_text_block("a"), build_text_block("b")]
THINKING_BLOCK = {"type": "thinking", "thinking": "r"}
SUMMARY = [{"type": "summary_text", "text": text} for text in "rs"]
QWEN_LEVELS = {"low", "medium", "xhigh"}

every_api = pytest.mark.parametrize("api", APIS)


def repair_item(repair, item, api="chat"):
    request = {get_items_field(api): [USER, item]}
    return rewrite_json(request, api, Policy(repairs={repair}))[get_items_field(api)][
        -1
    ]


def repair_history(repair, messages, api):
    return rewrite_json(convert_history(messages, api), api, Policy(repairs={repair}))


@pytest.mark.parametrize(
    ("repair", "fields", "expected"),
    [
        ("content-types", {"reasoning": "r"}, {"reasoning": "r", "content": ""}),
        ("content-types", {"content": None}, {"content": ""}),
        (
            "content-types",
            {"content": "a", "name": None, "reasoning_content": None, "tool_calls": []},
            {"content": "a"},
        ),
        ("content-types", build_calls("x", content=None, refusal=None), None),
        ("null-fields", build_calls("x", content=None, refusal=None), build_calls("x")),
        ("text-blocks", {"content": TEXT_BLOCKS}, {"content": "a\n\nb"}),
        ("text-blocks", {"content": [*TEXT_BLOCKS, IMAGE]}, None),
        ("result-blocks", {"content": TEXT_BLOCKS}, None),
        ("reasoning-fields", {"reasoning": "r"}, {"reasoning_content": "r"}),
        (
            "reasoning-fields",
            {"reasoning": "r", "reasoning_content": "r"},
            {"reasoning_content": "r"},
        ),
        (
            "reasoning-fields",
            {"content": [THINKING_BLOCK, *TEXT_BLOCKS]},
            {"content": TEXT_BLOCKS, "reasoning_content": "r"},
        ),
        (
            "reasoning-fields",
            {"content": [THINKING_BLOCK | {"thinking": TEXT_BLOCKS}]},
            {"content": "", "reasoning_content": "a\n\nb"},
        ),
        ("reasoning-rename", {"reasoning_content": "r"}, {"reasoning": "r"}),
        ("missing-reasoning", {"content": "a"}, None),
        (
            "missing-reasoning",
            build_calls("x"),
            build_calls("x", reasoning_content=" "),
        ),
        (
            "missing-reasoning",
            build_calls("x", reasoning="r"),
            build_calls("x", reasoning_content="r"),
        ),
        (
            "unsupported-reasoning",
            {"content": [THINKING_BLOCK, *TEXT_BLOCKS], "reasoning": "r"},
            {"content": TEXT_BLOCKS},
        ),
        (
            "encrypted-reasoning",
            {"content": [{"type": "redacted_thinking", "data": "d"}, THINKING_BLOCK]},
            {"content": [THINKING_BLOCK]},
        ),
    ],
)
def test_repair_gives_expected_chat_message(repair, fields, expected):
    """An `expected` of None means that the message is unchanged."""
    actual = repair_item(repair, {"role": "assistant", **fields})
    assert actual == {"role": "assistant", **(expected or fields)}


@every_api
@pytest.mark.parametrize(
    ("repair", "content", "expected"),
    [
        ("content-types", None, ""),
        ("content-types", {"count": 1.50}, '{"count": 1.5}'),
        ("result-blocks", TEXT_BLOCKS, "a\n\nb"),
    ],
)
def test_result_content_becomes_a_string(api, repair, content, expected):
    actual = repair_history(repair, [build_calls("x"), build_result("x", content)], api)
    assert actual == convert_history(
        [build_calls("x"), build_result("x", expected)], api
    )


def test_text_blocks_keeps_replayed_responses_message_a_list():
    blocks = [{"type": "output_text", "text": text, "annotations": []} for text in "ab"]
    item = build_message(
        "assistant", blocks, type="message", id="m", status="completed"
    )
    expected = item | {"content": [blocks[0] | {"text": "a\n\nb"}]}
    assert repair_item("text-blocks", item, "responses") == expected
    assert repair_item("text-blocks", expected, "responses") == expected


def test_text_blocks_lets_ollama_instruction_be_hoisted():
    request = {"messages": [USER, build_message("developer", TEXT_BLOCKS)]}
    policy = Policy(repairs={"text-blocks"})
    actual = rewrite_json(request, "ollama", policy)["messages"]
    assert actual == [build_message("system", "a\n\nb"), USER]
    assert capture_report(request, "ollama", policy).repaired == ("text-blocks",)


def test_reasoning_fields_uses_thinking_on_ollama():
    message = build_message("assistant", "a", reasoning_content="r")
    expected = build_message("assistant", "a", thinking="r")
    assert repair_item("reasoning-fields", message, "ollama") == expected


@pytest.mark.parametrize(("summary", "text"), [(SUMMARY, "r\n\ns"), ([], "")])
def test_reasoning_fields_copies_summary_to_content(summary, text):
    item = {"type": "reasoning", "summary": summary, "encrypted_content": "e"}
    expected = item | {"content": [{"type": "reasoning_text", "text": text}]}
    assert repair_item("reasoning-fields", item, "responses") == expected


def test_lossy_repairs_remove_responses_reasoning():
    item = {"type": "reasoning", "summary": SUMMARY}
    encrypted_item = item | {"encrypted_content": "e"}
    assert repair_item("encrypted-reasoning", encrypted_item, "responses") == item
    assert repair_item("unsupported-reasoning", encrypted_item, "responses") == USER


@every_api
@pytest.mark.parametrize(
    ("level", "accepted_levels", "expected"),
    [
        ("high", QWEN_LEVELS, "xhigh"),
        ("max", QWEN_LEVELS, "xhigh"),
        ("minimal", {"none", *QWEN_LEVELS}, "low"),
        ("medium", QWEN_LEVELS, "medium"),
        ("low", {"none", "high"}, "high"),
        ("ultra", QWEN_LEVELS, "ultra"),
        ("high", set(), ""),
    ],
)
def test_effort_becomes_nearest_accepted_level(api, level, accepted_levels, expected):
    converter = DIALECTS[api]
    request = build_request("U", api, **converter.build_effort_fields(level))
    policy = Policy(repairs={"reasoning-effort"}, effort_levels=accepted_levels)
    assert converter.get_effort_level(rewrite_json(request, api, policy)) == expected


def test_effort_of_a_system_entry_is_repaired():
    request = build_request("US", "messages", output_config={"format": 1})
    request["messages"][1]["output_config"] = {"effort": "high"}
    actual = rewrite_json(request, "messages", Policy(effort_levels=QWEN_LEVELS))
    assert actual["output_config"] == {"format": 1, "effort": "xhigh"}


def test_policy_rejects_unknown_effort_level():
    with pytest.raises(ConfigError, match=r"effort level.*hihg"):
        Policy(effort_levels=["hihg"])


def list_texts(request, api):
    """List the kind and text of each part, with Ollama's paragraphs unjoined."""
    return [
        (kind, text.replace("\n\n", ""))
        for kind, _, text in flatten_history(request, api)
        if kind != "call"
    ]


IMAGE_RESULTS = [
    build_calls("x", "y"),
    build_result("x", [build_text_block("a"), IMAGE]),
    build_result("y", [IMAGE]),
]


@every_api
def test_result_images_move_to_one_user_turn(api):
    actual = repair_history("result-images", IMAGE_RESULTS, api)
    *results, user_turn = actual[get_items_field(api)]
    assert list_texts({get_items_field(api): results}, api) == [
        ("result", f"a{MOVED_IMAGE}"),
        ("result", MOVED_IMAGE),
    ]
    assert user_turn["role"] == "user"
    assert len(user_turn.get("images") or user_turn["content"]) == 2


@every_api
def test_unsupported_images_keeps_only_the_newly_attached_image(api):
    picture = build_message("user", [IMAGE])
    actual = repair_history(
        "unsupported-images", [picture, *IMAGE_RESULTS, picture], api
    )
    assert list_texts(actual, api) == [
        ("user", REMOVED_IMAGE),
        ("result", f"a{REMOVED_IMAGE}"),
        ("result", REMOVED_IMAGE),
        ("user", "(image)"),
    ]


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_text_blocks_joins_the_placeholder_of_a_removed_image(api):
    messages = [build_message("user", [IMAGE]), build_message("assistant", "a"), USER]
    policy = Policy(repairs={"unsupported-images", "text-blocks"})
    actual = rewrite_json(convert_history(messages, api), api, policy)
    assert actual["messages"][0]["content"] == REMOVED_IMAGE


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_text_blocks_makes_a_string_of_an_empty_list(api):
    assert repair_item("text-blocks", build_message("user", []), api)["content"] == ""
