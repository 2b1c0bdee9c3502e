"""Finds the runs of instructions in a conversation, and the turns beside each run.

Those turns are the run's neighbours, with one exception. Nothing may separate a tool
call from its result, so a run among calls counts as following their last result:

    U C S T D T A   ->   one run, S and D, between the second T and A
"""

from collections.abc import Iterator

from msgspec import Struct

from .exchanges import Conversation
from .model import (
    CLIENT_KINDS,
    EXEMPT,
    INSTRUCTION,
    RESULT,
    Instruction,
    Part,
    is_in_result_item,
)

_NON_TURN_KINDS = frozenset({INSTRUCTION, EXEMPT})


class Run(Struct, gc=False):
    """Instructions, and the turns beside them; None at an end of the conversation.

    Attributes:
        start, end: The offsets between those turns, in the list of the parts that are
            not instructions. Only exempt items lie between the two.
    """

    instructions: list[Instruction]
    previous: Part | None
    next: Part | None
    start: int
    end: int


def extract_instructions(
    conversation: Conversation,
) -> tuple[list[Part], list[Instruction]]:
    """Split the parts into the others and the instructions that are not exempt."""
    other_parts: list[Part] = []
    instructions = []
    for part in conversation.parts:
        if part.kind is INSTRUCTION:
            instruction = conversation.dialect.parse_instruction(part)  # type: ignore[arg-type]
            if instruction is not None:
                instruction.offset = len(other_parts)
                instructions.append(instruction)
                continue
        other_parts.append(part)
    return other_parts, instructions


def iter_runs(
    conversation: Conversation, parts: list[Part], instructions: list[Instruction]
) -> Iterator[Run]:
    """Yield the runs of `instructions`. `parts` are the conversation's other parts.

    The first run precedes the first turn, unless the conversation is a continuation.
    Only that run can be empty.
    """
    run = None
    if not conversation.context.is_continuation:
        run = Run([], None, None, 0, len(parts))
        for index, part in enumerate(parts):
            if part.kind not in _NON_TURN_KINDS:
                run.next = part
                run.end = index
                break
    pending_parts = None
    for instruction in instructions:
        if run is not None and instruction.offset <= run.end:
            run.instructions.append(instruction)
            continue
        if run is not None:
            yield run
        start = instruction.offset
        while start and parts[start - 1].kind in _NON_TURN_KINDS:
            start -= 1
        run = Run(
            [instruction], parts[start - 1] if start else None, None, start, len(parts)
        )
        for end in range(instruction.offset, len(parts)):
            part = parts[end]
            if part.kind in _NON_TURN_KINDS:
                continue
            if part.kind in CLIENT_KINDS:
                is_pending = is_in_result_item(part)
            elif run.previous is None or run.previous.kind in CLIENT_KINDS:
                is_pending = False
            else:
                if pending_parts is None:
                    pending_parts = _find_parts_before_results(parts)
                is_pending = part in pending_parts
            if not is_pending:
                run.next = part
                run.end = end
                break
            run.previous = part
            run.start = end + 1
    if run is not None:
        yield run


def _find_parts_before_results(parts: list[Part]) -> set[Part]:
    """Return the model's parts that lie between a call and a result."""
    found_parts: set[Part] = set()
    parts_after_call: list[Part] | None = None
    for part in parts:
        if part.kind in CLIENT_KINDS:
            if parts_after_call and part.kind is RESULT:
                found_parts.update(parts_after_call)
            parts_after_call = None
        elif parts_after_call is not None:
            parts_after_call.append(part)
        elif part.calls or part.opaque_call_ids:
            parts_after_call = []
    return found_parts
