"""Differential properties: the JSON encoding of a body must not change its rewrite."""

import json
from codecs import BOM_UTF8

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devrole_middleware import rewrite

from ..support import strategies
from ..support.adapters import send_asgi_request
from ..support.conversations import (
    APIS,
    PATHS,
    build_request,
    encode_json,
    get_items_field,
    rewrite_json,
)

pytestmark = pytest.mark.parametrize("api", APIS)

KNOWN_NAMES = """role type content text tools cache_control clear_at output tool_calls
    name model store system instructions conversation messages"""
field_names = st.sampled_from(KNOWN_NAMES.split()) | st.text(max_size=3)


def iter_objects(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from iter_objects(inner)


@given(
    data=st.data(),
    policy=strategies.policies,
    rng=st.randoms(use_true_random=True),
    bom=st.booleans(),
)
def test_json_formatting_does_not_change_result(api, data, policy, rng, bom):
    body = data.draw(strategies.requests(api)) | {
        "metadata": build_request("UDU", api),
        "user": "é😀\\",
    }
    actual = rewrite(
        BOM_UTF8 * bom + strategies.encode_with_random_format(body, rng), api, policy
    )
    assert json.loads(actual) == rewrite_json(body, api, policy)


@given(
    data=st.data(),
    policy=strategies.policies,
    rng=st.randoms(use_true_random=True),
    changes=st.lists(
        st.tuples(field_names, strategies.json_values), min_size=1, max_size=3
    ),
)
def test_wrong_type_gives_normal_result_or_no_change(api, data, policy, rng, changes):
    body = json.loads(encode_json(data.draw(strategies.requests(api))))
    for name, value in changes:
        data.draw(st.sampled_from(list(iter_objects(body))))[name] = json.loads(
            encode_json(value)
        )
    original = strategies.encode_with_random_format(body, rng)
    reports = []
    actual = send_asgi_request(
        original, PATHS[api], policy=policy, on_rewrite=reports.append
    ).body
    assert actual == original or json.loads(actual) == rewrite_json(body, api, policy)
    assert len(reports) == (actual != original)


@given(value=strategies.json_values, garbage=st.binary(max_size=20))
def test_non_request_body_is_unchanged(api, value, garbage):
    valid_body = encode_json(build_request("UDU", api))
    for body in (
        encode_json(value),
        encode_json({get_items_field(api): [1, value]}),
        garbage,
        valid_body[: -1 - len(garbage)],
        valid_body + b"x" + garbage,
    ):
        assert rewrite(body, api) == body


@pytest.mark.parametrize(
    "names",
    [["new"], ["__class__", "learned_0"], ['a"b', "é", ""], list(map(str, range(500)))],
)
def test_result_is_independent_of_earlier_field_names(api, names):
    body = build_request("UDU", api, **dict.fromkeys(names, 1))
    body[get_items_field(api)][0] |= dict.fromkeys(names, 2)
    first_result = rewrite(encode_json(body), api)
    rewrite(encode_json(build_request("UDU", api, aaa=0, zzz=0)), api)
    assert rewrite(encode_json(body), api) == first_result
    assert b"developer" not in first_result
    assert all(
        json.loads(first_result)[name]
        == 1
        == json.loads(first_result)[get_items_field(api)][-2][name] - 1
        for name in names
    )
