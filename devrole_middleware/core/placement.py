"""Decides where each instruction goes. It depends on no API and changes nothing.

An instruction is *hoisted* into the system prompt, or stays *inline* at the position of
its run. `choose_action` decides for each instruction. The inline instructions of a run
stay together, at one insertion point:

    position of the run       insertion point
    between two user turns    BETWEEN_USER_TURNS: the note joins them into one
    after a user turn         TURN_END
    after a tool result       RESULT_END
    before a user turn        TURN_START
    anywhere else             NEW_TURN
    (under `hoist-only`)      SYSTEM_MESSAGE or UNCHANGED: a system message, not a note

A turn that accepts no text is skipped. For example, under `hoist`:

    index    0      1  2  3       4  5      6  7
    role     S      U  C  S       T  D      A  D
    action   HOIST        INLINE     HOIST     INLINE

Instruction 3 goes to the end of result 4. Instruction 7 is what the model answers, so
it is not hoisted and becomes a new turn.

Invariants:
- An instruction with content ends up in the system prompt, inline, or in both.
- A run that is the turn that the model answers is never hoisted or removed.
- An insertion point depends only on the adjacent turns, so it is the same in the next
  request.
"""

from collections.abc import Callable
from copy import replace
from enum import StrEnum, auto

from msgspec import Struct

from ..policy import Policy
from .content import is_billing_line
from .conversation import (
    Instruction,
    RequestContext,
    SystemLocation,
    Turn,
    TurnKind,
    is_same_speaker,
)
from .records import ABSENT
from .runs import Run

type TurnParser = Callable[[int], Turn]  # parses the turn at an index


class Action(StrEnum):
    HOIST = auto()
    INLINE = auto()
    HOIST_AND_INLINE = auto()
    REMOVE = auto()


class InsertionPoint(StrEnum):
    BETWEEN_USER_TURNS = auto()
    TURN_END = auto()
    RESULT_END = auto()
    TURN_START = auto()
    NEW_TURN = auto()
    SYSTEM_MESSAGE = auto()
    UNCHANGED = auto()


class Insertion(Struct, gc=False):
    point: InsertionPoint
    instructions: list[Instruction]
    turn: Turn = ABSENT  # the turn that takes the note; of two user turns, the first


class Plan(Struct, gc=False):
    """The placement of one run."""

    hoisted: list[Instruction]
    insertions: list[Insertion]


_HOISTED_ROLES = {
    "hoist": ("developer",),
    "hoist-only": ("developer",),
    "hoist-all": ("developer", "system"),
}
_NON_CLIENT_KINDS = frozenset({TurnKind.MODEL, TurnKind.BOUNDARY})


def choose_action(
    instruction: Instruction, run: Run, policy: Policy, context: RequestContext
) -> Action:
    """Choose what happens to `instruction`, which belongs to `run`."""
    is_leading = run.previous_index < 0 and not context.is_continuation
    if (
        not is_leading
        and run.previous_turn.kind in _NON_CLIENT_KINDS
        and run.next_turn.kind in _NON_CLIENT_KINDS
    ):
        return Action.INLINE  # the run is the turn that the model answers
    if not instruction.texts and not instruction.media:
        return Action.REMOVE
    if is_leading:
        should_hoist = not _replaces_user_turn(instruction, run, context)
    else:
        should_hoist = (
            instruction.item.role in _HOISTED_ROLES.get(policy.placement, ())
            and not instruction.media
            and not context.is_continuation
        )
    if not should_hoist:
        return Action.INLINE
    if policy.system_role and context.system_location is SystemLocation.UNSTORED_FIELD:
        return Action.HOIST_AND_INLINE
    return Action.HOIST


def plan_later_run(
    run: Run, policy: Policy, context: RequestContext, parse_turn: TurnParser
) -> Plan:
    """Plan a `run` that follows a turn, in this request or in a stored conversation."""
    hoisted = []
    inline = []
    for instruction in run.instructions:
        action = choose_action(instruction, run, policy, context)
        if action is Action.INLINE:
            inline.append(instruction)
        elif action is not Action.REMOVE:
            hoisted.append(instruction)
            if action is Action.HOIST_AND_INLINE:
                inline.append(instruction)
    if not inline:
        return Plan(hoisted, [])
    if (
        policy.placement != "hoist-only"
        or not policy.system_role
        or (hoisted and context.system_location is SystemLocation.UNSTORED_FIELD)
    ):
        return Plan(hoisted, _plan_notes(inline, run, parse_turn))
    if _is_lone_system(inline) and inline[0].index > run.previous_index:
        return Plan(hoisted, [Insertion(InsertionPoint.UNCHANGED, inline)])
    return Plan(hoisted, [Insertion(InsertionPoint.SYSTEM_MESSAGE, inline)])


def plan_leading_run(
    run: Run, hoisted: list[Instruction], policy: Policy, context: RequestContext
) -> Plan:
    """Plan the `run` before the first turn, and with it the whole system prompt.

    Args:
        hoisted: The instructions that were hoisted from later runs.
    """
    if (
        not hoisted
        and policy.system_role
        and context.keeps_lone_system
        and _is_lone_system(run.instructions)
    ):
        return Plan([], [Insertion(InsertionPoint.UNCHANGED, run.instructions)])
    if run.next_turn.kind is TurnKind.BOUNDARY:
        non_empty = [each for each in run.instructions if each.texts or each.media]
        has_item = any(instruction.index >= 0 for instruction in run.instructions)
        if not non_empty and has_item and context.expects_answer:
            # An empty note, because APIs reject an empty conversation.
            return Plan([], [Insertion(InsertionPoint.NEW_TURN, run.instructions[-1:])])
        run = replace(run, instructions=non_empty)

    system_prompt = []
    inline = []
    for instruction in run.instructions:
        action = choose_action(instruction, run, policy, context)
        if action is not Action.INLINE and instruction.texts:
            system_prompt.append(instruction)
        if action is Action.INLINE or action is Action.HOIST_AND_INLINE:
            inline.append(instruction)
        elif instruction.media:  # templates reject images in a system message
            inline.append(replace(instruction, texts=[]))
    system_prompt = sort_system_prompt(system_prompt + hoisted)
    if not policy.system_role:
        inline[:0] = [replace(instruction, media=[]) for instruction in system_prompt]
        system_prompt = []
    if not inline:
        return Plan(system_prompt, [])
    return Plan(system_prompt, [_insert_before_next_turn(inline, run)])


def sort_system_prompt(instructions: list[Instruction]) -> list[Instruction]:
    """Put developer messages after system messages, so that they take precedence."""
    if len(instructions) < 2:
        return instructions
    return sorted(instructions, key=_is_developer_message)


def _replaces_user_turn(
    instruction: Instruction, run: Run, context: RequestContext
) -> bool:
    """Return whether `instruction` becomes the user turn of a request that has none.

    The last instruction does, unless it would be the only system message.
    """
    if run.next_turn.kind is not TurnKind.BOUNDARY or not context.expects_answer:
        return False
    if run.user_turn_candidates is None:
        run.user_turn_candidates = [
            each for each in run.instructions if not _is_billing_line(each)
        ] or run.instructions[-1:]
    candidates = run.user_turn_candidates
    if instruction is not candidates[-1]:
        return False
    return context.system_location != SystemLocation.ITEM or len(candidates) > 1


def _is_billing_line(instruction: Instruction) -> bool:
    return bool(instruction.texts) and is_billing_line(instruction.texts[0].escaped)


def _plan_notes(
    instructions: list[Instruction], run: Run, parse_turn: TurnParser
) -> list[Insertion]:
    turn = run.previous_turn
    if turn.kind is TurnKind.UNPARSED:
        turn = parse_turn(run.previous_index)
    follows_user_text = (
        turn.kind is TurnKind.RESULT_AND_USER
        and instructions[0].index > run.previous_index
    )
    if turn.content is None and not follows_user_text:
        return [_insert_before_next_turn(instructions, run)]
    if follows_user_text or turn.kind is TurnKind.USER:
        next_turn = run.next_turn
        if _accepts_note(next_turn) and is_same_speaker(turn.item, next_turn.item):
            return [Insertion(InsertionPoint.BETWEEN_USER_TURNS, instructions, turn)]
        return [Insertion(InsertionPoint.TURN_END, instructions, turn)]
    for instruction in instructions:
        if instruction.media:
            return _split_text_and_media(instructions, run, turn)
    return [Insertion(InsertionPoint.RESULT_END, instructions, turn)]


def _split_text_and_media(
    instructions: list[Instruction], run: Run, result: Turn
) -> list[Insertion]:
    """Put the text into the tool `result`, and the media into a user turn."""
    media_only = [replace(each, texts=[]) for each in instructions if each.media]
    insertions = [_insert_before_next_turn(media_only, run)]
    if any(instruction.texts for instruction in instructions):
        insertions.insert(0, Insertion(InsertionPoint.RESULT_END, instructions, result))
    return insertions


def _insert_before_next_turn(instructions: list[Instruction], run: Run) -> Insertion:
    if _accepts_note(run.next_turn):
        return Insertion(InsertionPoint.TURN_START, instructions, run.next_turn)
    return Insertion(InsertionPoint.NEW_TURN, instructions)


def _accepts_note(turn: Turn) -> bool:
    return turn.kind is TurnKind.USER and turn.content is not None


def _is_lone_system(instructions: list[Instruction]) -> bool:
    return len(instructions) == 1 and not _is_developer_message(instructions[0])


def _is_developer_message(instruction: Instruction) -> bool:
    return instruction.item.role == "developer"
