"""Finds the runs of instructions in a conversation, and the turns beside each run.

Those turns are the run's neighbours, with one exception. Nothing may separate a tool
call from its result, so a run among calls counts as following their last result:

    U C S T D T A   ->   one run, S and D, between the second T and A
"""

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


def extract_runs(conversation: Conversation) -> tuple[list[Part], list[Run]]:
    """Return the parts that are not instructions, and the runs in order.

    The first run precedes the first turn, unless the conversation is a continuation.
    Only that run can be empty.
    """
    parse_instruction = conversation.dialect.parse_instruction
    other_parts: list[Part] = []
    runs = []
    instructions: list[Instruction] = []
    is_leading = not conversation.context.is_continuation
    previous = None
    start = 0
    parts_before_results = None
    for part in conversation.parts:
        kind = part.kind
        if kind is INSTRUCTION or kind is EXEMPT:
            instruction = None if kind is EXEMPT else parse_instruction(part)  # type: ignore[arg-type]
            if instruction is None:
                other_parts.append(part)
            else:
                instruction.offset = len(other_parts)
                instructions.append(instruction)
            continue
        if instructions or is_leading:
            if is_leading:
                ends_run = True
            elif kind in CLIENT_KINDS:
                ends_run = not is_in_result_item(part)
            elif previous is None or previous.kind in CLIENT_KINDS:
                ends_run = True
            else:
                if parts_before_results is None:
                    parts_before_results = _find_parts_before_results(conversation)
                ends_run = part not in parts_before_results
            if ends_run:
                runs.append(Run(instructions, previous, part, start, len(other_parts)))
                instructions = []
                is_leading = False
        other_parts.append(part)
        previous = part
        start = len(other_parts)
    if instructions or is_leading:
        runs.append(Run(instructions, previous, None, start, len(other_parts)))
    return other_parts, runs


def _find_parts_before_results(conversation: Conversation) -> set[Part]:
    """Return the model's parts that lie between a call and a result."""
    parts: set[Part] = set()
    for exchange in conversation.exchanges:
        client_turns = [part for part in exchange.client if part.kind in CLIENT_KINDS]
        if not client_turns or client_turns[0].kind is not RESULT:
            continue
        for index, part in enumerate(exchange.model):
            if part.calls or part.opaque_call_ids:
                parts.update(exchange.model[index + 1 :])
                break
    return parts
