"""The guarantees hold for the repairs of tool histories, alone and combined."""

import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devrole_middleware import Policy, rewrite
from devrole_middleware.policy import REPAIR_NAMES
from devrole_middleware.repairs import LOSSY_REPAIR_NAMES
from devrole_middleware.repairs.content import REMOVED_IMAGE
from devrole_middleware.repairs.tool_results import MISSING_RESULT, MOVED_IMAGE

from ..support.conversations import APIS, encode_json, find_markers, rewrite_json
from ..support.histories import (
    IMAGE_DATA,
    HistoryGenerator,
    convert_history,
    flatten_history,
)

pytestmark = pytest.mark.parametrize("api", APIS)

seeds = st.integers(0, 2**32)
PAIRING_REPAIRS = {"tool-call-ids", "orphan-results", "result-order", "missing-results"}
# The other repairs change valid histories too, for backends that cannot render those.
DEFECT_REPAIRS = PAIRING_REPAIRS | {
    "tool-arguments",
    "legacy-calls",
    "content-types",
    "reasoning-fields",
}


def generate_policy(seed, required_repairs=frozenset()):
    """Enable one repair, a random subset, or all of them."""
    generator = random.Random(seed)
    count = generator.choice([1, 4, 12, len(REPAIR_NAMES)])
    return Policy(
        generator.choice(["hoist", "inline", "rename", "keep"]),
        alternate=generator.random() < 0.3,
        stored=False,
        repairs={*generator.sample(REPAIR_NAMES, count), *required_repairs},
        note="{text}",
    )


def generate_request(seed, api, exchange_count=4, **options):
    messages = HistoryGenerator(seed, **options).add_exchanges(exchange_count)
    return convert_history(messages, api, merges_user_messages=seed % 2)


@given(seed=seeds)
def test_only_lossy_repairs_lose_content(api, seed):
    policy = generate_policy(seed)
    request = generate_request(seed, api)
    actual = rewrite_json(request, api, policy)
    expected_markers = find_markers(request)
    if "unsupported-reasoning" in policy.repairs:
        expected_markers = [each for each in expected_markers if each[0] != "R"]
    assert sorted(find_markers(actual)) == sorted(expected_markers)
    if LOSSY_REPAIR_NAMES.isdisjoint(policy.repairs):
        image_count = json.dumps(request).count(IMAGE_DATA)
        assert json.dumps(actual).count(IMAGE_DATA) == image_count


@given(seed=seeds)
def test_only_the_listed_placeholders_are_added(api, seed):
    actual = rewrite_json(generate_request(seed, api), api, generate_policy(seed))
    text = "".join(text for _, _, text in flatten_history(actual, api))
    for placeholder in (MISSING_RESULT, MOVED_IMAGE, REMOVED_IMAGE, "(image)"):
        text = text.replace(placeholder, "")
    assert not re.sub(r'</?\w+>|_raw|key|[][{}":\\\s]', "", text)


@given(seed=seeds)
def test_second_rewrite_changes_nothing(api, seed):
    policy = generate_policy(seed)
    body = rewrite(encode_json(generate_request(seed, api)), api, policy)
    assert rewrite(body, api, policy) == body


@given(seed=seeds)
def test_growing_conversation_keeps_its_prefix(api, seed):
    policy = generate_policy(seed)
    old_parts, new_parts = (
        flatten_history(
            rewrite_json(generate_request(seed, api, count), api, policy), api
        )
        for count in (3, 5)
    )
    assert new_parts[: len(old_parts)] == old_parts


@given(seed=seeds)
def test_every_result_directly_follows_its_own_call(api, seed):
    policy = generate_policy(seed, PAIRING_REPAIRS)
    actual = rewrite_json(generate_request(seed, api), api, policy)
    pending_calls = []
    call_ids = []
    for kind, call_id, text in flatten_history(actual, api):
        if kind == "call":
            pending_calls.append((call_id, find_markers(text)[0][1:]))
            call_ids.append(call_id)
        elif kind == "result":
            expected_id, number = pending_calls.pop(0)
            assert call_id == expected_id
            text = text.rpartition("</assistant_text>\n\n")[2]
            assert text.startswith((f"<T{number}a>", f"<T{number}b>", MISSING_RESULT))
        else:
            assert not pending_calls
    assert not pending_calls
    assert all(call_ids)
    assert len(set(call_ids)) == len(call_ids)


@given(seed=seeds)
def test_conversation_never_newly_ends_on_the_model(api, seed):
    actual = rewrite_json(generate_request(seed, api), api, generate_policy(seed))
    assert flatten_history(actual, api)[-1][0] in ("user", "result", "system")


@given(seed=seeds)
def test_valid_history_keeps_its_bytes(api, seed):
    body = encode_json(generate_request(seed, api, has_defects=False))
    assert rewrite(body, api, Policy("keep", repairs=DEFECT_REPAIRS)) is body
