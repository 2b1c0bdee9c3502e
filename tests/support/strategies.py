"""Hypothesis strategies for conversations, policies and encodings of a JSON value."""

import json
from itertools import product

from hypothesis import strategies as st

from devrole_middleware import Policy
from devrole_middleware.policy import PLACEMENTS, REPAIR_NAMES

from .conversations import build_request

runs = st.text("SSDDLNIKX", max_size=3)
_tool_steps = st.one_of(
    st.builds("C{}T".format, runs),
    st.builds("P{}T{}T".format, runs, runs),
    # On Responses and Messages, the parts of one turn may be separate items.
    st.builds("C{}A{}CTT".format, runs, runs),
    st.builds("CA{}CTT".format, runs),
    st.sampled_from(["CT", "PTT", "ACT", "PTOT"]),
)
steps = st.builds(
    "{}{}".format, st.sampled_from("UUUBWAAEO") | _tool_steps, runs | st.just("")
)
shapes = st.builds(
    lambda first, rest: first + "".join(rest), runs, st.lists(steps, max_size=5)
)

# The repairs of tool histories have their own generator, in histories.py.
TURN_REPAIRS = REPAIR_NAMES[: REPAIR_NAMES.index("tool-arguments")]
placements = st.sampled_from(PLACEMENTS)
policies = st.builds(Policy, placements) | st.builds(
    Policy,
    placements,
    system_role=st.booleans(),
    alternate=st.booleans(),
    stored=st.booleans(),
    repairs=st.just(TURN_REPAIRS) | st.frozensets(st.sampled_from(TURN_REPAIRS)),
)

_STORES = ({}, {"store": False}, {"previous_response_id": "resp_1"})
_INSTRUCTIONS = ({}, {"instructions": "<Z0>"}, {"instructions": ""})
TOP_FIELDS = {
    "chat": [{}],
    "ollama": [{}],
    "responses": [
        store | instructions for store, instructions in product(_STORES, _INSTRUCTIONS)
    ],
    "messages": [
        {},
        {"system": "<Z0>"},
        {"system": [{"type": "text", "text": "<Z0>", "cache_control": {}}]},
    ],
}


def requests(api):
    return st.builds(
        lambda role_sequence, top: build_request(role_sequence, api, **top),
        shapes,
        st.sampled_from(TOP_FIELDS[api]),
    )


json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["role", "type", "text", "messages", "content"])
            | st.text(max_size=4),
            inner,
            max_size=3,
        )
    ),
    max_leaves=6,
)


def encode_with_random_format(value, rng):
    """Encode `value` with random whitespace, escapes, key order and duplicate keys."""

    def draw_whitespace():
        return rng.choice(["", "", " ", "\r\n\t"])

    def escape_character(char):
        if ord(char) < 0x10000 and rng.random() < 0.2:
            return rng.choice(["\\u%04x", "\\u%04X"]) % ord(char)
        return json.dumps(char, ensure_ascii=rng.random() < 0.5)[1:-1]

    def draw_overridden_value(value):
        return [] if isinstance(value, list) else rng.choice(["system", 7, [], None])

    def encode_value(value):
        if isinstance(value, str):
            text = '"' + "".join(map(escape_character, value)) + '"'
        elif isinstance(value, list):
            text = "[" + draw_whitespace() + ",".join(map(encode_value, value)) + "]"
        elif isinstance(value, dict):
            members = rng.sample(list(value.items()), len(value))
            overridden_members = [
                (key, draw_overridden_value(value[key]))
                for key in value
                if rng.random() < 0.05
            ]
            text = (
                "{"
                + draw_whitespace()
                + ",".join(
                    f"{encode_value(k)}:{encode_value(v)}"
                    for k, v in overridden_members + members
                )
                + "}"
            )
        else:
            text = json.dumps(value)
        return draw_whitespace() + text + draw_whitespace()

    return encode_value(value).encode()
