"""Long conversations in which every step needs a repair or a note."""

from devrole_middleware import Policy
from tests.support.conversations import APIS, build_request, get_items_field
from tests.support.faulty_histories import (
    EVERY_REPAIR,
    build_calls,
    build_faulty_steps,
    build_results,
)

from .bodies import encode_sample


def _build_items(api, role_sequence):
    return build_request(role_sequence, api)[get_items_field(api)]


def build_faulty_history(api, item_count):
    step_count = item_count // len(build_faulty_steps(api, 0))
    items = [{"role": "user", "content": "Start."}]
    for index in range(step_count):
        items += build_faulty_steps(api, index)
    return items


def build_reversed_results(api, item_count):
    """Return one turn of parallel calls, whose results are in reverse order."""
    call_ids = [f"call-{index}" for index in range(item_count // 2)]
    return [
        {"role": "user", "content": "Start."},
        *build_calls(api, call_ids),
        *build_results(api, call_ids[::-1]),
    ]


def build_repeated_ids(api, item_count):
    step = [*build_calls(api, ["call_0"]), *build_results(api, ["call_0"])]
    return [{"role": "user", "content": "Start."}, *step * (item_count // 2)]


def build_unanswered_calls(api, item_count):
    return [{"type": "function_call"}, {"role": "system", "content": "a"}] * item_count


def build_long_id_results(api, item_count):
    """Return a call with a long id, and many results that have none."""
    results = [{"role": "tool", "content": "ok"}] * item_count
    return [*build_calls(api, ["a" * 20 * item_count]), *results]


def build_wide_assistant_run(api, item_count):
    """Return adjacent assistant turns, the first of which has many fields."""
    turn = {"role": "assistant", "content": "a"}
    fields = {f"field{index}": 1 for index in range(item_count)}
    return [turn | fields, *[turn] * item_count]


def _create_sequence_builder(role_sequence):
    def build_items(api, item_count):
        repeat_count = item_count // len(role_sequence)
        return _build_items(api, "U" + role_sequence * repeat_count)

    return build_items


def _create_distinct_field_builder(role):
    def build_items(api, item_count):
        return [
            {"role": role, "content": [{"type": "text", "text": "a", f"x{index}": 1}]}
            for index in range(item_count)
        ]

    return build_items


# Conversations on which a naive implementation is quadratic: (API, policy, builder).
SCALING_CASES = {
    "calls with no result": ("responses", "hoist", build_unanswered_calls),
    "folded block fields": (
        "responses",
        "hoist",
        _create_distinct_field_builder("developer"),
    ),
    "merged user turns": (
        "chat",
        Policy(alternate=True),
        _create_distinct_field_builder("user"),
    ),
    "instructions": ("chat", "inline", _create_sequence_builder("ADU")),
    "notes between user turns": ("ollama", "hoist", _create_sequence_builder("IU")),
    "notes between assistant turns": (
        "messages",
        "hoist",
        _create_sequence_builder("AS"),
    ),
    "merged assistant turns": (
        "responses",
        EVERY_REPAIR,
        _create_sequence_builder("AE"),
    ),
    "orphan results": ("messages", EVERY_REPAIR, _create_sequence_builder("OS")),
    "blank turns": ("chat", EVERY_REPAIR, _create_sequence_builder("ACTU")),
    "a long id and many results": ("chat", EVERY_REPAIR, build_long_id_results),
    "many fields in an assistant run": ("chat", EVERY_REPAIR, build_wide_assistant_run),
    **{
        f"{name}, {api}": (api, EVERY_REPAIR, build_items)
        for name, build_items in (
            ("every fault", build_faulty_history),
            ("reversed results", build_reversed_results),
            ("repeated ids", build_repeated_ids),
        )
        for api in APIS
    },
}


def build_history_sample(api, build_items, item_count):
    items = build_items(api, item_count)
    return encode_sample({"store": False, get_items_field(api): items}, api)
