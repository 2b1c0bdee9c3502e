"""`rewrite()` with the real `datasets` and `pandas` libraries."""

import datasets
import pytest

from devrole_middleware import Policy, rewrite

from ..support.conversations import build_request
from ..support.rewriting import build_text_block


def build_messages(role_sequence):
    return build_request(role_sequence)["messages"]


def remove_nulls(messages):
    return [
        {name: value for name, value in message.items() if value is not None}
        for message in messages
    ]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("is_iterable", [False, True])
def test_map_rewrites_each_row_under_its_own_default(batched, is_iterable):
    placements = {
        "UADUA": "inline",
        "SUA": "inline",
        "UADU": "hoist",
        "UCTDA": "inline",
    }
    rows = [{"system": None, "messages": build_messages(each)} for each in placements]
    dataset = datasets.Dataset.from_list(rows)
    if is_iterable:
        dataset = dataset.to_iterable_dataset()
    actual = [
        remove_nulls(row["messages"]) for row in dataset.map(rewrite, batched=batched)
    ]
    assert actual == [
        rewrite(build_messages(role_sequence), "chat", placement)
        for role_sequence, placement in placements.items()
    ]


@pytest.mark.parametrize("batched", [False, True])
def test_map_rewrites_preference_columns(batched):
    row = {
        "prompt": build_messages("DUU"),
        "chosen": build_messages("AA"),
        "rejected": build_messages("A"),
        "score": 0.5,
    }
    dataset = datasets.Dataset.from_list([row] * 2).map(
        rewrite, batched=batched, fn_kwargs={"policy": Policy("inline", alternate=True)}
    )
    assert dataset[1] == row | {
        "prompt": [
            {"role": "system", "content": "<D0>"},
            {"role": "user", "content": "<U1>\n\n<U2>"},
        ],
        "chosen": [{"role": "assistant", "content": "<A0>\n\n<A1>"}],
    }


@pytest.mark.parametrize("batched", [False, True])
def test_map_keeps_content_type_of_block_list_column(batched):
    dataset = datasets.Dataset.from_list([{"messages": build_messages("LB")}])
    new_dataset = dataset.map(rewrite, batched=batched)
    assert new_dataset.features == dataset.features
    assert new_dataset[0]["messages"][0] == {
        "role": "system",
        "content": [build_text_block("<L0a>\n\n<L0b>")],
    }


def test_map_converts_block_list_column_under_text_blocks_repair():
    dataset = datasets.Dataset.from_list([{"messages": build_messages("B")}])
    policy = Policy(repairs={"text-blocks"})
    new_dataset = dataset.map(rewrite, fn_kwargs={"policy": policy})
    assert new_dataset[0]["messages"] == [{"role": "user", "content": "<B0>"}]


def test_map_clears_system_column_that_became_note():
    dataset = datasets.Dataset.from_list(
        [{"system": "s", "messages": build_messages("U")}]
    )
    policy = Policy(system_role=False, note="{text}")
    assert dataset.map(rewrite, fn_kwargs={"policy": policy})[0] == {
        "system": None,
        "messages": [{"role": "user", "content": "s\n\n<U0>"}],
    }


def test_map_does_not_decode_other_columns():
    undecoded_columns = []

    def rewrite_and_record(row):
        new_row = rewrite(row)
        undecoded_columns.extend(new_row.keys_to_format)
        return new_row

    dataset = datasets.Dataset.from_list([{"image": b"a", **build_request("DU")}])
    assert dataset.map(rewrite_and_record)[0]["messages"][0]["role"] == "system"
    assert undecoded_columns == ["image"]


def test_rewrite_rejects_pandas_objects_and_whole_dataset():
    dataset = datasets.Dataset.from_list([{"messages": build_messages("DU")}])
    frame = dataset.to_pandas()
    for value in (frame.iloc[0], frame.iloc[0].to_dict(), frame, dataset):
        with pytest.raises(ValueError, match="expected a list of messages"):
            rewrite(value)
