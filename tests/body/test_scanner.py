"""The scanner's limits and its decoder cache."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from devrole_middleware import Policy, rewrite
from devrole_middleware.apis import DIALECTS
from devrole_middleware.body import scanner
from devrole_middleware.body.records import Record
from devrole_middleware.body.values import MAX_FIELD_COUNT, MAX_ITEM_COUNT
from devrole_middleware.policy import REPAIR_NAMES

from ..support.adapters import send_asgi_request
from ..support.conversations import build_request, encode_json, find_markers


@pytest.fixture(autouse=True)
def reset_scanner_cache(monkeypatch):
    for name, value in {
        "_default_decoder": None,
        "_observed_field_names": frozenset(),
        "_decoder_cache": {},
        "_seen_signatures": set(),
    }.items():
        monkeypatch.setattr(DIALECTS["chat"].scanner, name, value)


@pytest.mark.parametrize(
    "item", [b"{}", b"[]", b'{"role":"user","content":"a"}', b'{"\\"":0}']
)
def test_too_many_items_get_413(item):
    def build_body(count):
        return b'{"messages":[%b]}' % b",".join([item] * count)

    actual = send_asgi_request(build_body(MAX_ITEM_COUNT + 1))
    assert (actual.status, actual.error["code"]) == (413, "too_many_items")
    assert send_asgi_request(build_body(MAX_ITEM_COUNT)).status == 200
    with pytest.raises(ValueError, match="over 100,000"):
        rewrite(build_body(MAX_ITEM_COUNT + 1))


def test_too_many_fields_or_unusual_blocks_get_413():
    assert (
        send_asgi_request(
            build_body_with_names(*map(str, range(MAX_FIELD_COUNT - 2)))
        ).status
        == 200
    )
    assert (
        send_asgi_request(
            build_body_with_names(*map(str, range(MAX_FIELD_COUNT - 1)))
        ).error["code"]
        == "too_many_fields"
    )
    body = encode_json(build_request("US")).replace(
        b'"<S1>"', b"[%b0]" % (b"0," * MAX_ITEM_COUNT)
    )
    assert send_asgi_request(body).error["code"] == "too_many_items"


def test_the_rows_of_a_batch_share_the_limit():
    row = b"[%b]" % b",".join([b"{}"] * (MAX_ITEM_COUNT // 2))
    assert send_asgi_request(b'{"messages":[%b,%b]}' % (row, row)).status == 200
    assert send_asgi_request(b'{"messages":[%b,%b,[{}]]}' % (row, row)).status == 413


def build_body_with_names(*names):
    body = build_request("UDU", **dict.fromkeys(names, 1))
    body["messages"][0] |= dict.fromkeys(names, 2)
    return encode_json(body)


def test_unusual_names_leave_the_default_decoder_unchanged(monkeypatch):
    for number in range(300):
        rewrite(build_body_with_names(f"unusual{number}"))
    ordinary = encode_json(build_request("UDU", stream=True))
    rewrite(ordinary)
    width = len(
        DIALECTS["chat"].scanner.scan_body(ordinary).messages[0].__struct_fields__
    )
    for number in range(300, 310):
        rewrite(build_body_with_names(*(f"unusual{number}_{n}" for n in range(10))))
        with monkeypatch.context() as patch:
            patch.setattr(scanner, "defstruct", None)
            patch.setattr(scanner, "decode_object", None)
            assert (
                len(
                    DIALECTS["chat"]
                    .scanner.scan_body(ordinary)
                    .messages[0]
                    .__struct_fields__
                )
                == width
                < 12
            )


def test_decoder_for_a_recurring_name_is_cached(monkeypatch):
    body = build_body_with_names("zebra", "apple")
    [expected] = {rewrite(body, "chat") for _ in range(4)}
    monkeypatch.setattr(scanner, "decode_object", None)
    assert rewrite(body, "chat") == expected


def test_name_that_is_sent_once_builds_no_class(monkeypatch):
    def build_body(number):
        return encode_json(build_request("UDU", **{f"trace_{number}": 1}))

    expected = rewrite(build_body(0), "chat")
    monkeypatch.setattr(scanner, "defstruct", None)
    assert rewrite(build_body(1), "chat") == expected.replace(b"trace_0", b"trace_1")


def test_key_order_is_independent_of_other_clients():
    bodies = [
        build_body_with_names("zebra", "apple"),
        *(build_body_with_names("zebra", f"unusual{n}") for n in range(9)),
    ] * 40
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(rewrite, bodies))) == 10


@pytest.mark.parametrize(
    "names",
    [["b", "a"], ["__class__", "field_3"], ['a"b', "é", ""], list(map(str, range(99)))],
)
def test_any_names_are_kept(names):
    actual = json.loads(rewrite(build_body_with_names(*names)))
    assert [(actual[name], actual["messages"][1][name]) for name in names] == [
        (1, 2)
    ] * len(names)
    assert [item["role"] for item in actual["messages"]] == ["system", "user", "user"]
    body = build_request("SDUSU")
    body["messages"][1] |= dict.fromkeys(names, 3)
    system_message, joined = json.loads(rewrite(encode_json(body)))["messages"]
    assert system_message == {
        "role": "system",
        "content": "<S0>\n\n<D1>",
    } | dict.fromkeys(names, 3)
    assert joined.keys() == {"role", "content"}


def test_recurring_top_level_name_joins_the_default_decoder():
    scan = DIALECTS["chat"].scanner.scan_body
    for _ in range(2):
        assert isinstance(scan(build_body_with_names("novel")).messages[0], Record)
    assert (
        DIALECTS["chat"]
        .scanner._build_default_decoder()(encode_json(build_request("U", novel=1)))
        .messages[0]
        .role
        == "user"
    )


def test_non_utf8_role_is_opaque_with_any_cached_decoder():
    body = encode_json(build_request("DUA")).replace(b"assistant", b"\xff")
    first = rewrite(body)
    rewrite(body.replace(b"\xff", b"narrator"))
    assert rewrite(body) == first != body


@pytest.mark.parametrize("name", ["title", "__class__", 'a"b'])
def test_unknown_block_field_is_kept_with_any_cached_decoder(name):
    body = build_request("UCTS", "messages")
    body["messages"][2]["content"][0][name] = 1
    first = rewrite(encode_json(body), "messages")
    result_block = json.loads(first)["messages"][2]["content"][0]
    assert (result_block[name], find_markers(result_block)) == (1, ["T2", "S3"])
    wider_body = json.loads(json.dumps(body))
    wider_body["messages"][2]["content"][0] |= {"aaa": 0, "zzz": 0}
    rewrite(encode_json(wider_body), "messages")
    assert rewrite(encode_json(body), "messages") == first


def test_messages_blocks_are_typed_by_the_first_scan():
    data = encode_json(build_request("UCT", "messages"))
    [block] = DIALECTS["messages"].scanner.scan_body(data).messages[2].content
    assert (block.type, bytes(block.content)) == ("tool_result", b'"<T2>"')


@pytest.mark.parametrize("api", DIALECTS)
def test_malformed_item_survives_every_repair(api):
    body = build_request("UDU", api)
    body[DIALECTS[api].items_field].append(1)
    result = rewrite(encode_json(body), api, Policy(repairs=REPAIR_NAMES))
    assert json.loads(result)[DIALECTS[api].items_field][-1] == 1
