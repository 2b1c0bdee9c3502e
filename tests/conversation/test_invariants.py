"""The guarantees of docs/rewriting.md, as properties, on every API."""

import asyncio
import io
import json
import random
import re
from copy import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devrole_middleware import DevRoleMiddleware, DevRoleWSGIMiddleware, Policy, rewrite

from ..support import strategies
from ..support.adapters import ADAPTERS
from ..support.conversations import (
    APIS,
    INSTRUCTION_ROLES,
    PATHS,
    build_request,
    encode_json,
    find_markers,
    format_messages,
    get_items_field,
    rewrite_json,
)

pytestmark = pytest.mark.parametrize("api", APIS)


def is_exempt(item):
    return "tools" in item or "tool_addition" in json.dumps(item)


def get_role_sequence(body, api):
    """Return the role sequence of `body`, less its exempt items."""

    def get_role_code(item):
        text = json.dumps(item)
        if re.search('tool_call_id|function_call_output|"tool_result', text):
            return "O" if "lost0" in text else "T"
        return (
            "C"
            if "call0" in text
            else {"user": "U", "assistant": "A"}.get(item["role"], "S")
        )

    return "".join(
        get_role_code(item)
        for item in body[get_items_field(api)]
        if not is_exempt(item)
    )


@given(data=st.data(), policy=strategies.policies)
def test_no_text_is_lost_and_turns_keep_their_order(api, data, policy):
    request = data.draw(strategies.requests(api))
    actual = rewrite_json(request, api, policy)
    may_be_copied = (
        request.get("instructions") and policy.stored and "store" not in request
    )
    assert sorted(
        set(find_markers(actual)) if may_be_copied else find_markers(actual)
    ) == sorted(find_markers(request))
    turns = [
        [marker for marker in find_markers(body) if marker[0] in "UBWAT"]
        for body in (request, actual)
    ]
    assert turns[0] == turns[1]
    exempt = [
        [item for item in body[get_items_field(api)] if is_exempt(item)]
        for body in (request, actual)
    ]
    assert exempt[0] == exempt[1]


@given(data=st.data(), placement=strategies.placements)
def test_repair_that_changes_nothing_does_not_affect_placement(api, data, placement):
    """With no repair, a long conversation is parsed only around its instructions."""
    first, second = data.draw(strategies.shapes), data.draw(strategies.shapes)
    role_sequence = first + "UA" * 2 * len(first + second) + second
    top_fields = data.draw(st.sampled_from(strategies.TOP_FIELDS[api]))
    request = build_request(role_sequence, api, **top_fields)
    policy = Policy(placement, repairs={"encrypted-reasoning"})
    assert rewrite_json(request, api, placement) == rewrite_json(request, api, policy)


@given(data=st.data(), policy=strategies.policies)
def test_no_text_is_invented(api, data, policy):
    policy = replace(policy, note="{text}")
    text = " ".join(
        format_messages(rewrite_json(data.draw(strategies.requests(api)), api, policy))
    )
    assert not re.sub(r"<\w+>|</tool_result>|\w+: |\[\w+\]|\(\w+\||[)\s]", "", text)


@given(
    data=st.data(),
    placement=st.sampled_from(["hoist", "inline"]),
    system_role=st.booleans(),
)
def test_alternate_gives_alternating_turns(api, data, placement, system_role):
    policy = Policy(
        placement,
        system_role=system_role,
        alternate=True,
        repairs=strategies.TURN_REPAIRS,
    )
    request = data.draw(
        strategies.requests(api).filter(lambda body: "previous_response_id" not in body)
    )
    after = re.sub(
        "C[AC]*T+", "", get_role_sequence(rewrite_json(request, api, policy), api)
    )  # as Mistral's templates count
    assert re.fullmatch("S?(UA)*U?|A", after), after


@given(
    data=st.data(),
    placement=st.sampled_from(["hoist", "inline", "hoist-all"]),
    system_role=st.booleans(),
)
def test_only_a_leading_system_prompt_remains(api, data, placement, system_role):
    actual = rewrite_json(
        data.draw(strategies.requests(api)),
        api,
        Policy(placement, system_role=system_role),
    )
    if "previous_response_id" in actual:  # a note would be stored at each turn
        actual.pop("instructions", None)
    roles = ["system"] * ("instructions" in actual or "system" in actual)
    roles += [
        item.get("role") for item in actual[get_items_field(api)] if not is_exempt(item)
    ]
    assert not set(roles[system_role:]) & set(INSTRUCTION_ROLES)
    assert "developer" not in roles


@given(
    turns=st.lists(st.sampled_from(["U", "B", "A", "CT", "X"])),
    rng=st.integers().map(random.Random),
    placement=strategies.placements,
)
@pytest.mark.parametrize("send_request", ADAPTERS)
def test_unchanged_request_keeps_bytes_and_headers(
    api, send_request, turns, rng, placement
):
    request = strategies.encode_with_random_format(
        build_request(("" if api == "messages" else "S") + "".join(turns), api), rng
    )
    actual = send_request(
        request, PATHS[api], {"content-digest": "sha-256=:x:"}, policy=placement
    )
    assert actual.body == request
    assert actual.headers == {
        "content-length": str(len(request)),
        "content-digest": "sha-256=:x:",
    }


@given(
    role_sequence=strategies.shapes,
    policy=strategies.policies,
    name=st.text(max_size=5).map("x{}".format),
    value=strategies.json_values,
    number=st.sampled_from(
        ["1.50", "1E+2", "-0", "0.1000000000000000055", "1e999", "9" * 5000]
    ),
)
def test_unknown_fields_and_number_literals_are_kept(
    api, role_sequence, policy, name, value, number
):
    request = build_request(
        role_sequence + "AUD", api, **{name: value, "seed": "NUMBER"}
    )
    for item in request[get_items_field(api)][-3:-1]:
        item |= {name: value, "weight": "NUMBER"}
    actual = rewrite(
        encode_json(request).replace(b'"NUMBER"', number.encode()), api, policy
    )
    assert (
        len(
            re.findall(
                rb'"(?:seed|weight)": ?' + re.escape(number.encode()) + rb"[,}]", actual
            )
        )
        == 3
    )
    body = json.loads(actual, parse_int=lambda digits: int(digits[:99]))
    assert [
        each[name] for each in (body, *body[get_items_field(api)]) if name in each
    ] == [value] * 3


@given(data=st.data(), policy=strategies.policies)
def test_rewriting_twice_equals_rewriting_once(api, data, policy):
    once = rewrite(encode_json(data.draw(strategies.requests(api))), api, policy)
    assert rewrite(once, api, policy) == once


@given(
    data=st.data(),
    policy=strategies.policies.filter(
        lambda policy: policy.placement not in ("rename", "keep", "off")
    ),
)
def test_results_follow_calls_and_no_prefill_is_created(api, data, policy):
    request = data.draw(strategies.requests(api))
    before, after = (
        get_role_sequence(request, api),
        get_role_sequence(rewrite_json(request, api, policy), api),
    )
    assert not re.search("[^CT]T|CA*[US]", after.replace("O", "")), after
    assert before.endswith("A") or not after.endswith("A")


@given(
    data=st.data(),
    role_sequence=strategies.shapes,
    new_steps=st.lists(strategies.steps, max_size=3),
    policy=strategies.policies,
)
@pytest.mark.parametrize("placement", ["inline", "hoist"])
def test_growing_conversation_keeps_its_prefix(
    api, placement, data, role_sequence, new_steps, policy
):
    top_level_fields = data.draw(st.sampled_from(strategies.TOP_FIELDS[api]))
    first = data.draw(strategies.runs) + "U"
    later = [
        role_sequence,
        role_sequence + "A" + data.draw(strategies.runs) + "".join(new_steps),
    ]
    if placement == "hoist":
        later = [re.sub("[DL]", "S", each) for each in later]
    policy = replace(policy, placement=placement)
    old, new = (
        format_messages(
            rewrite_json(
                build_request(first + each, api, **top_level_fields), api, policy
            )
        )
        for each in later
    )
    if old[-1].startswith(
        "assistant: "
    ):  # the next response may be joined to this prefill
        new[len(old) - 1] = new[len(old) - 1][: len(old[-1])]
    assert new[: len(old)] == old


@given(data=st.data(), policy=strategies.policies)
def test_response_is_not_intercepted(api, data, policy):
    body, response, received_callbacks = (
        encode_json(data.draw(strategies.requests(api))),
        iter([b"chunk"]),
        [],
    )

    async def asgi_app(scope, receive, send):
        received_callbacks.append(send)

    async def receive():
        return {"type": "http.request", "body": body}

    send, scope = (
        object(),
        {"type": "http", "method": "POST", "path": PATHS[api], "headers": []},
    )
    asyncio.run(DevRoleMiddleware(asgi_app, policy=policy)(scope, receive, send))
    assert received_callbacks == [send]

    environ = {
        "REQUEST_METHOD": "POST",
        "PATH_INFO": PATHS[api],
        "CONTENT_LENGTH": str(len(body)),
    }
    wsgi = DevRoleWSGIMiddleware(
        lambda _, start: received_callbacks.append(start) or response, policy=policy
    )
    assert wsgi(environ | {"wsgi.input": io.BytesIO(body)}, send) is response
    assert received_callbacks == [send, send]
    assert list(response) == [b"chunk"]
