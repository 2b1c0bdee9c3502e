"""Placement with no JSON: runs in, a plan out."""

import pytest

from devrole_middleware import Policy
from devrole_middleware.core.content import Text
from devrole_middleware.core.conversation import (
    Instruction,
    RequestContext,
    SystemLocation,
    Turn,
    TurnKind,
)
from devrole_middleware.core.dialects import DIALECTS
from devrole_middleware.core.placement import (
    choose_action,
    plan_later_run,
    plan_leading_run,
)
from devrole_middleware.core.records import Item
from devrole_middleware.core.runs import Run, iter_runs

from ..support.conversations import build_request, encode_json

TURNS = {
    "^": Turn(TurnKind.BOUNDARY),
    "$": Turn(TurnKind.BOUNDARY),
    "A": Turn(TurnKind.MODEL),
    "U": Turn(TurnKind.USER, Item("user"), "text"),
    "u": Turn(TurnKind.USER, Item("user")),  # accepts no note, like t
    "T": Turn(TurnKind.RESULT, Item("tool"), "text"),
    "t": Turn(TurnKind.RESULT, Item("tool")),
}


def build_run(codes):
    """The first and last code are the adjacent turns. N is empty; I has an image."""
    instructions = [
        Instruction(
            index,
            Item("system" if code == "S" else "developer"),
            [Text(b"text")] * (code != "N"),
            ["image"] * (code == "I"),
        )
        for index, code in enumerate(codes[1:-1], 1)
    ]
    previous_index = -1 if codes[0] == "^" else 0
    return Run(
        instructions, previous_index, TURNS[codes[0]], len(codes) - 1, TURNS[codes[-1]]
    )


@pytest.mark.parametrize(
    ("codes", "placement", "context_fields", "expected"),
    [
        ("^SDNU", "inline", {}, "hoist hoist remove"),
        ("^SD$", "hoist", {}, "hoist inline"),
        ("^D$", "hoist", {}, "hoist"),
        ("^D$", "hoist", {"system_location": SystemLocation.FIELD}, "inline"),
        ("^SD$", "hoist", {"expects_answer": False}, "hoist hoist"),
        ("^DU", "hoist", {"is_continuation": True}, "inline"),
        (
            "^DU",
            "hoist",
            {"system_location": SystemLocation.UNSTORED_FIELD},
            "hoist_and_inline",
        ),
        ("USDINA", "hoist", {}, "inline hoist inline remove"),
        ("USDA", "inline", {}, "inline inline"),
        ("TSD$", "hoist-all", {}, "hoist hoist"),
        ("ADN$", "hoist", {}, "inline inline"),
        ("ADA", "hoist", {}, "inline"),
        ("ADU", "hoist-only", {}, "hoist"),
    ],
)
def test_choose_action_depends_on_position_and_policy(
    codes, placement, context_fields, expected
):
    run = build_run(codes)
    context = RequestContext(**context_fields)
    actions = [
        choose_action(instruction, run, Policy(placement), context)
        for instruction in run.instructions
    ]
    assert actions == expected.split()


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ("USU", "between_user_turns"),
        ("USu", "turn_end"),
        ("USA", "turn_end"),
        ("uSU", "turn_start"),
        ("uSu", "new_turn"),
        ("TSU", "result_end"),
        ("tSU", "turn_start"),
        ("tS$", "new_turn"),
        ("TIU", "result_end turn_start"),
        ("ASU", "turn_start"),
        ("AS$", "new_turn"),
    ],
)
def test_insertion_point_depends_on_adjacent_turns(codes, expected):
    run = build_run(codes)
    turns = {run.previous_index: run.previous_turn}
    if codes[0] != "A":
        run.previous_turn = Turn(TurnKind.UNPARSED)
    plan = plan_later_run(run, Policy(), RequestContext(), turns.pop)
    assert [insertion.point for insertion in plan.insertions] == expected.split()


def test_hoisting_parses_no_turn():
    run = build_run("UDU")
    run.previous_turn = Turn(TurnKind.UNPARSED)
    plan = plan_later_run(run, Policy(), RequestContext(), pytest.fail)
    assert (plan.hoisted, plan.insertions) == (run.instructions, [])


def test_system_prompt_puts_system_texts_before_developer_texts():
    run = build_run("^DSU")
    hoisted = build_run("UDU").instructions
    plan = plan_leading_run(run, hoisted, Policy(), RequestContext())
    assert plan.hoisted == [*reversed(run.instructions), *hoisted]


@pytest.mark.parametrize("api", DIALECTS)
@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ("SDUXSXA", [([0, 1], -1, 2), ([4], 2, 6)]),
        ("UCSTDA", [([2, 4], 3, 5)]),
        ("UCASASCTT", [([3, 5], 8, 9)]),
        ("UASASCT", [([2], 1, 3), ([4], 3, 5)]),
        ("UCSASAU", [([2], 1, 3), ([4], 3, 5)]),
        ("UXA", []),
    ],
)
def test_iter_runs_finds_instructions_and_adjacent_turns(api, codes, expected):
    dialect = DIALECTS[api]
    body = dialect.scanner.scan_body(encode_json(build_request(codes, api)))
    items = getattr(body, dialect.items_field)
    original_repr = repr(items)
    actual = [
        ([each.index for each in run.instructions], run.previous_index, run.next_index)
        for run in iter_runs(dialect, items, dialect.get_role_sequence(items))
    ]
    assert actual == expected
    assert repr(items) == original_repr
