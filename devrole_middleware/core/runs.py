"""Finds the runs of instructions in a conversation, and the turns beside each run.

Those turns are the run's neighbours, with one exception. Nothing may separate a tool
call from its result, so a run among calls counts as following their last result:

    U C S T D T A   ->   one run, S and D, between the second T and A

Only the turn after a run is parsed, to see whether it is a result, so the work grows
with the number of instructions and not of turns. The turn before a run matters only to
a note, so `placement` parses it on demand.
"""

import re
from collections.abc import Iterator

from msgspec import Struct

from .conversation import Instruction, Turn, TurnKind
from .dialects import Dialect
from .records import Item

# Twice as fast as `[SDx]+`, because `re` searches for a leading character class.
_find_instruction_spans = re.compile("[SDx][SDx]*").finditer
_search_turn = re.compile("[^SDx]|$").search
_search_client_turn = re.compile("[UT$]").search

_END_CODE = "$"  # appended to a role sequence, so it is at index -1 too
_RESULT_KINDS = frozenset({TurnKind.RESULT, TurnKind.RESULT_AND_USER})
_UNPARSED_TURN = Turn(TurnKind.UNPARSED)
_MODEL_TURN = Turn(TurnKind.MODEL)
_TURN_BY_ROLE_CODE = {
    _END_CODE: Turn(TurnKind.BOUNDARY),
    **dict.fromkeys("UT", _UNPARSED_TURN),
    **dict.fromkeys("ACR", _MODEL_TURN),
}


class Run(Struct, gc=False):
    instructions: list[Instruction]
    previous_index: int
    previous_turn: Turn
    next_index: int
    next_turn: Turn
    user_turn_candidates: list[Instruction] | None = None


def iter_runs(
    dialect: Dialect,
    items: list[Item],
    role_sequence: str,
    *,
    is_continuation: bool = False,
    leading_instructions: list[Instruction] | None = None,
) -> Iterator[Run]:
    """Yield the runs of `items` in order.

    Args:
        leading_instructions: If given, even empty, the first run is at index 0 and
            begins with these.
    """
    role_sequence += _END_CODE
    run_end_index = -1  # the last run includes every instruction before this index
    searched_index = -1  # no call before this index awaits a result
    if leading_instructions is not None and role_sequence[0] not in "SDx":
        first_turn = _get_turn(dialect, items, role_sequence, 0)
        leading_run = Run(
            leading_instructions, -1, _TURN_BY_ROLE_CODE[_END_CODE], 0, first_turn
        )
        if is_continuation:
            _extend_past_results(dialect, items, role_sequence, leading_run)
        run_end_index = leading_run.next_index
        yield leading_run

    for match in _find_instruction_spans(role_sequence):
        start, end = match.span()
        if end <= run_end_index:
            continue
        instructions = _parse_instructions(dialect, items, role_sequence, start, end)
        if start == 0 and leading_instructions is not None:
            instructions[:0] = leading_instructions
        elif not instructions:
            continue
        previous_turn = _TURN_BY_ROLE_CODE[role_sequence[start - 1]]
        next_turn = _get_turn(dialect, items, role_sequence, end)
        run = Run(instructions, start - 1, previous_turn, end, next_turn)
        if (
            previous_turn is next_turn is _MODEL_TURN
            and end > searched_index
            and _follows_call(dialect, items, role_sequence, run_end_index, start)
        ):
            searched_index = _extend_to_results(dialect, items, role_sequence, run)
        if run.next_turn.kind in _RESULT_KINDS and (start > 0 or is_continuation):
            _extend_past_results(dialect, items, role_sequence, run)
        run_end_index = run.next_index
        yield run


def find_next_turn(role_sequence: str, index: int) -> int:
    """Return the index of the first turn after `index`, or the sequence's length."""
    return _search_turn(role_sequence, index + 1).start()  # type: ignore[union-attr]


def _parse_instructions(
    dialect: Dialect, items: list[Item], role_sequence: str, start: int, end: int
) -> list[Instruction]:
    instructions = []
    for index in range(start, end):
        if role_sequence[index] in "SD":
            instruction = dialect.parse_instruction(items[index], index)
            if instruction:
                instructions.append(instruction)
    return instructions


def _get_turn(
    dialect: Dialect, items: list[Item], role_sequence: str, index: int
) -> Turn:
    turn = _TURN_BY_ROLE_CODE[role_sequence[index]]
    return dialect.parse_turn(items, index) if turn is _UNPARSED_TURN else turn


def _follows_call(
    dialect: Dialect, items: list[Item], role_sequence: str, min_index: int, start: int
) -> bool:
    """Return whether the model's turn has a call between `min_index` and `start`.

    An earlier run has searched below `min_index`; a second search would be quadratic.
    """
    for index in reversed(range(max(min_index, 0), start)):
        if role_sequence[index] in "UT":
            break
        if role_sequence[index] in "ACR" and dialect.get_tool_call_ids(items[index]):
            return True
    return False


def _extend_to_results(
    dialect: Dialect, items: list[Item], role_sequence: str, run: Run
) -> int:
    """Extend `run` to the results that end the model's turn, if it has any.

    Returns the index of the first turn that is not the model's.
    """
    match = _search_client_turn(role_sequence, run.next_index)
    index = match.start()  # type: ignore[union-attr]
    turn = _get_turn(dialect, items, role_sequence, index)
    if turn.kind in _RESULT_KINDS:
        run.instructions += _parse_instructions(
            dialect, items, role_sequence, run.next_index, index
        )
        run.next_index = index
        run.next_turn = turn
    return index


def _extend_past_results(
    dialect: Dialect, items: list[Item], role_sequence: str, run: Run
) -> None:
    start = run.next_index
    while run.next_turn.kind in _RESULT_KINDS:
        run.previous_index = run.next_index
        run.previous_turn = run.next_turn
        run.next_index = find_next_turn(role_sequence, run.next_index)
        run.next_turn = _get_turn(dialect, items, role_sequence, run.next_index)
    run.instructions += _parse_instructions(
        dialect, items, role_sequence, start, run.next_index
    )
