"""Each kind of row, through `devrole rewrite` and through `rewrite()`."""

import json

import pytest

from devrole_middleware import Policy, rewrite

from ..support.conversations import build_request, encode_json, rewrite_json
from ..support.processes import QWEN, TEMPLATES, run_cli
from ..support.rewriting import build_text_block

NOTE = "<system-reminder>\n{}\n</system-reminder>"


def build_messages(role_sequence):
    return build_request(role_sequence)["messages"]


def build_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def get_roles(messages):
    return "".join(message["role"][0].upper() for message in messages)


def rewrite_with_command(row, *, alternate=False, placement=None):
    flags = ["--alternate"] if alternate else []
    flags += ["--policy", placement] if placement else []
    process = run_cli("rewrite", *flags, stdin=encode_json(row))
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def rewrite_with_function(row, *, alternate=False, placement=None):
    policy = Policy(placement or "inline", alternate=True) if alternate else placement
    new_row = rewrite(row, policy=policy)
    assert json.loads(rewrite(encode_json(row), policy=policy)) == new_row
    return new_row


@pytest.fixture(params=[rewrite_with_command, rewrite_with_function])
def rewrite_row(request):
    return request.param


@pytest.mark.parametrize(
    ("role_sequence", "columns", "expected_roles"),
    [
        ("UADUA", {}, "UAUA"),
        ("UADUC", {}, "UAUA"),
        ("UADU", {"weight": 1}, "UAU"),
        ("UADU", {"chosen": "a", "rejected": "b"}, "UAU"),
        ("UADU", {}, "SUAU"),
        ("UADU", {"weight": None, "chosen": None}, "SUAU"),
    ],
)
def test_only_training_row_defaults_to_inline(
    rewrite_row, role_sequence, columns, expected_roles
):
    row = rewrite_row({"messages": build_messages(role_sequence), **columns})
    assert get_roles(row["messages"]) == expected_roles
    assert "<D2>" in row["messages"][0 if expected_roles[0] == "S" else 2]["content"]


def test_message_weight_marks_training_row(rewrite_row):
    messages = build_messages("UADU")
    messages[1]["weight"] = 0
    assert get_roles(rewrite_row({"messages": messages})["messages"]) == "UAU"


def test_responses_row_that_ends_on_call_is_training_row(rewrite_row):
    row = build_request("UADUC", "responses")
    assert rewrite_row(row) == rewrite_json(row, "responses", "inline")


def test_explicit_placement_applies_to_training_row(rewrite_row):
    row = rewrite_row({"messages": build_messages("UADUA")}, placement="hoist")
    assert get_roles(row["messages"]) == "SUAUA"


@pytest.mark.parametrize(
    "template", [QWEN, TEMPLATES / "qwen3_vl.jinja"], ids=["qwen", "vl"]
)
def test_template_does_not_hoist_in_training_row(template):
    process = run_cli(
        "rewrite", "--template", template, stdin=encode_json(build_request("UADUA"))
    )
    assert get_roles(json.loads(process.stdout)["messages"]) == "UAUA"


@pytest.mark.parametrize(
    ("weights", "expected_weights"),
    [((0, 1), [0, 1]), ((1, 0), [1, 0]), ((0, None), [0, None]), ((1, 1), [1])],
)
def test_only_assistant_turns_of_equal_weight_are_joined(
    rewrite_row, weights, expected_weights
):
    answers = [build_message("assistant", "a", weight=weight) for weight in weights]
    row = rewrite_row({"messages": [*build_messages("U"), *answers]}, alternate=True)
    assert [
        message.get("weight")
        for message in row["messages"]
        if message["role"] == "assistant"
    ] == expected_weights


def test_blank_assistant_turn_is_masked_in_weighted_row(rewrite_row):
    messages = build_messages("UCTUA")
    messages[-1]["weight"] = 1
    row = rewrite_row({"messages": messages}, alternate=True)
    assert row["messages"][3] == build_message("assistant", " ", weight=0)


UNMASKABLE_ROWS = [
    {"messages": build_messages("DUCTUA")},
    {"messages": [each | {"weight": None} for each in build_messages("DUCTUA")]},
    {"conversations": build_messages("DUCTUA")},
    {"prompt": build_messages("DU"), "completion": build_messages("CTUA")},
]


@pytest.mark.parametrize("row", UNMASKABLE_ROWS)
def test_command_reports_row_with_unmasked_blank_turn(row):
    process = run_cli("rewrite", "--alternate", stdin=encode_json(row))
    assert (process.returncode, process.stdout.encode()) == (1, encode_json(row))
    assert "line 1: `alternate` needs a blank assistant turn" in process.stderr


@pytest.mark.parametrize("row", UNMASKABLE_ROWS)
def test_function_warns_of_row_with_unmasked_blank_turn(row):
    reports = []
    with pytest.warns(UserWarning, match="blank assistant turn") as records:
        new_row = rewrite(row, policy=Policy(alternate=True), on_rewrite=reports.append)
    assert new_row is row
    assert (records[0].filename, reports) == (__file__, [])


def test_request_with_explicit_api_gets_blank_turn():
    request = rewrite(build_request("UCTUA"), "chat", Policy(alternate=True))
    assert get_roles(request["messages"]) == "UATAUA"


def test_prompt_column_may_get_blank_turn(rewrite_row):
    row = {"prompt": build_messages("UCTU"), "completion": build_messages("A")}
    assert get_roles(rewrite_row(row, alternate=True)["prompt"]) == "UATAU"


@pytest.mark.parametrize(
    "system",
    [None, "", [], "<S0>", [build_text_block("<S0>")], "source-v2", 7],
    ids=str,
)
def test_system_column_does_not_select_messages_api(rewrite_row, system):
    row = rewrite_row({"system": system, "messages": build_messages("SDUA")})
    assert row["system"] == system
    assert row["messages"][0] == build_message("system", "<S0>\n\n<D1>")


@pytest.mark.parametrize(
    "columns",
    [
        {"system": "<S0>", "max_tokens": 1},
        {"options": ["a", "b"], "think": "step by step"},
        {"options": {"A": "a"}, "keep_alive": None},
        {"url": "https://example.com", "body": "text", "params": {"a": 1}},
        {"input": "text", "prompt": "text", "conversation": [{"id": 1}]},
    ],
    ids=str,
)
def test_other_columns_do_not_change_chat_row(rewrite_row, columns):
    messages = [each | {"images": None} for each in build_messages("SLUA")]
    messages[2]["clear_at"] = None
    messages[3]["content"] = [{"type": "thinking", "thinking": "t", "signature": "s"}]
    expected = rewrite_json({"messages": messages})
    assert expected["messages"][0]["role"] == "system"
    assert rewrite_row({"messages": messages, **columns}) == expected | columns


@pytest.mark.parametrize(
    ("api", "row"),
    [
        ("messages", build_request("UDU", "messages", system="Be brief.")),
        ("messages", build_request("SU", "messages", system="a", max_tokens=1)),
        ("messages", build_request("UCTD", "messages")),
        ("messages", build_request("IU", "messages")),
        ("ollama", build_request("IU", "ollama")),
        ("responses", build_request("UDU", "responses")),
        ("responses", build_request("UDU", "responses", messages=None)),
        ("chat", build_request("UCTD", system="Be brief.")),
    ],
)
def test_api_is_detected_from_exclusive_value(rewrite_row, api, row):
    assert rewrite_row(row) == rewrite_json(row, api) != row


@pytest.mark.parametrize("name", ["conversations", "conversation", "prompt"])
def test_conversation_column_is_rewritten(rewrite_row, name):
    row = rewrite_row({"id": 1, name: build_messages("DUADUA")})
    assert list(row) == ["id", name]
    assert row[name] == rewrite(build_messages("DUADUA"), policy="inline")


@pytest.mark.parametrize("prompt_name", ["prompt", "messages"])
@pytest.mark.parametrize("names", [["completion"], ["chosen", "rejected"]])
def test_completion_gets_no_opening_turn(rewrite_row, prompt_name, names):
    completions = {name: build_messages("ADUA") for name in names}
    row = {prompt_name: build_messages("DUU"), **completions}
    row = rewrite_row(row, alternate=True)
    assert get_roles(row[prompt_name]) == "SU"
    for name in names:
        assert get_roles(row[name]) == "AUA"
        assert row[name][1]["content"] == NOTE.format("<D1>") + "\n\n<U2>"


@pytest.mark.parametrize("placement", [None, "hoist"])
def test_instruction_in_completion_never_enters_shared_prompt(rewrite_row, placement):
    prompt = build_messages("SU")
    row = {
        "prompt": prompt,
        "chosen": build_messages("DA"),
        "rejected": build_messages("A"),
    }
    assert rewrite_row(row, placement=placement) == row | {
        "chosen": [build_message("user", NOTE.format("<D0>")), row["chosen"][1]]
    }


def test_prefilled_prompt_is_not_joined_to_completion(rewrite_row):
    row = {"prompt": build_messages("UA"), "completion": build_messages("A")}
    assert rewrite_row(row, alternate=True) == row


@pytest.mark.parametrize("prompt", ["<U1>", None, build_messages("DU")], ids=str)
def test_columns_that_repeat_the_prompt_are_whole_conversations(rewrite_row, prompt):
    names = ("messages", "chosen", "rejected")
    row = {"prompt": prompt} | {name: build_messages("DUA") for name in names}
    row = rewrite_row(row)
    expected = [build_message("system", "<D0>"), *build_messages("DUA")[1:]]
    assert [row[name] for name in names] == [expected] * 3


@pytest.mark.parametrize("columns", [{"prompt": "Hi"}, {"question": "Hi"}])
def test_answer_to_text_prompt_is_completion(rewrite_row, columns):
    row = columns | {"chosen": build_messages("A"), "rejected": build_messages("A")}
    assert rewrite_row(row, alternate=True) == row


def test_conversations_that_share_greeting_get_opening_turn(rewrite_row):
    row = {"chosen": build_messages("AUA"), "rejected": build_messages("AUC")}
    row = rewrite_row(row, alternate=True)
    assert get_roles(row["chosen"]) == get_roles(row["rejected"]) == "UAUA"


@pytest.mark.parametrize("name", ["completion", "chosen"])
def test_second_rewrite_of_completion_changes_nothing(rewrite_row, name):
    row = rewrite_row({"prompt": "Hi", name: build_messages("ADA")}, alternate=True)
    assert get_roles(row[name]) == "AUA"
    assert rewrite_row(row, alternate=True) == row


def test_row_with_list_of_conversations_is_not_batch(rewrite_row):
    row = {"prompt": build_messages("D"), "rejected": [build_messages("A")]}
    assert get_roles(rewrite_row(row)["prompt"]) == "S"


def test_openai_preference_row_is_rewritten(rewrite_row):
    row = {
        "input": {"messages": build_messages("DUADU"), "tools": []},
        "preferred_output": build_messages("AA"),
        "non_preferred_output": build_messages("A"),
    }
    assert rewrite_row(row, alternate=True) == row | {
        "input": rewrite(row["input"], "chat", "inline"),
        "preferred_output": [build_message("assistant", "<A0>\n\n<A1>")],
    }


def test_input_object_without_messages_leaves_the_api_unchanged(rewrite_row):
    request = build_request("DUCTS", "messages")
    metadata = {"input": {"question": "q"}}
    assert rewrite_row(request | metadata) == rewrite(request, "messages") | metadata


def test_result_in_completion_may_answer_call_in_prompt():
    messages = build_messages("UCTAOA")
    row = {"prompt": messages[:2], "completion": messages[2:]}
    row = rewrite(row, policy=Policy("inline", repairs={"orphan-results"}))
    assert get_roles(row["completion"]) == "TAUA"


def test_call_ids_agree_across_prompt_and_completion():
    messages = json.loads(json.dumps(build_messages("UCTCTA")).replace("call0", "id-"))
    row = {"prompt": messages[:2], "completion": messages[2:]}
    policy = Policy("inline", repairs={"short-call-ids"})
    row = rewrite(row, policy=policy)
    assert row["prompt"] + row["completion"] == rewrite(messages, policy=policy)
    assert len(row["completion"][0]["tool_call_id"]) == 9


def test_split_turn_keeps_its_weight():
    messages = build_messages("UPTTA")
    messages[1] |= {"content": "text", "weight": 0}
    policy = Policy("inline", repairs={"parallel-calls", "call-text"})
    new_messages = rewrite({"messages": messages}, policy=policy)["messages"]
    weights = [
        each.get("weight") for each in new_messages if each["role"] == "assistant"
    ]
    assert weights == [0, 0, 0, None]


def test_conversation_with_own_system_message_is_not_completion(rewrite_row):
    prompt = build_messages("U")
    row = {
        "prompt": prompt,
        "chosen": prompt + build_messages("DA"),
        "rejected": prompt + build_messages("A"),
    }
    row = rewrite_row(row, placement="hoist")
    assert get_roles(row["chosen"]) == "SUA"
    assert rewrite_row(row) == row
