"""Finds the runs of instructions in a conversation, and the turns beside each run.

Those turns are the run's neighbours, with one exception. Nothing may separate a tool
call from its result, so a run among calls counts as following their last result:

    U C S T D T A   ->   one run, S and D, between the second T and A
"""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from .exchanges import Conversation
from .model import (
    CLIENT_KINDS,
    INSTRUCTION,
    NON_TURN_KINDS,
    RESULT,
    USER,
    Instruction,
    Part,
)


class Run(Struct, gc=False):
    """Instructions, and the turns beside them; None at an end of the conversation.

    Attributes:
        end: The offset of `next`, in the list of the parts that are not instructions.
    """

    instructions: list[Instruction]
    previous: Part | None
    next: Part | None
    end: int

    def is_answered_turn(self) -> bool:
        """Return whether the model answers this run, as no client turn is beside it."""
        if self.previous is not None and self.previous.kind in CLIENT_KINDS:
            return False
        return self.next is None or self.next.kind not in CLIENT_KINDS

    def find_start(self, parts: list[Part]) -> int:
        """Return the offset after `previous`. Only exempt items lie before `end`."""
        start = self.end
        while start and parts[start - 1].kind in NON_TURN_KINDS:
            start -= 1
        return start


def iter_runs(conversation: Conversation, parts: list[Part]) -> Iterator[Run]:
    """Yield the runs of `conversation`, and append its other parts to `parts`.

    A run is yielded before its next turn is appended, so the caller can cheaply insert
    a part at its position.
    """
    instructions: list[Instruction] = []
    previous = pending_parts = None
    part: Any
    for part in conversation.parts:
        if part.kind not in NON_TURN_KINDS:
            if instructions:
                if part.kind is USER and part.result_offset is None:
                    ends_run = True
                elif part.kind in CLIENT_KINDS:  # a result, or its holder
                    ends_run = not (previous or conversation.context.is_continuation)
                elif previous is None or previous.kind in CLIENT_KINDS:
                    ends_run = True
                else:
                    if pending_parts is None:
                        pending_parts = _find_parts_before_results(conversation.parts)
                    ends_run = part not in pending_parts
                if ends_run:
                    yield Run(instructions, previous, part, len(parts))
                    instructions = []
            previous = part
        elif part.kind is INSTRUCTION:
            instruction = conversation.dialect.parse_instruction(part, len(parts))
            if instruction is not None:
                instructions.append(instruction)
                continue
        parts.append(part)
    if instructions:
        yield Run(instructions, previous, None, len(parts))


def locate_leading_run(parts: list[Part]) -> Run:
    """Return an empty run before the first turn of `parts`."""
    for index, part in enumerate(parts):
        if part.kind not in NON_TURN_KINDS:
            return Run([], None, part, index)
    return Run([], None, None, len(parts))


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
