"""Applies a policy to one conversation.

The steps are: the repairs of items, the placement of instructions, and the repairs of
the turn order, which come last because notes create and join user turns.
"""

from copy import replace
from functools import partial

from msgspec import Struct

from ..policy import Policy
from .content import is_readable, parse_content
from .conversation import Instruction, RequestContext
from .dialects import Dialect
from .placement import (
    InsertionPoint,
    plan_later_run,
    plan_leading_run,
    sort_system_prompt,
)
from .records import ABSENT, Body, Item
from .repairs import Conversation, Stage, apply_repairs
from .runs import iter_runs
from .writer import InsertionRecord, InstructionWriter

_MOVING_PLACEMENTS = ("hoist", "inline", "hoist-only", "hoist-all")


class PlacementResult(Struct, gc=False):
    """Where the instructions of a conversation went, by their indexes.

    Attributes:
        items: The new conversation.
        indexes: Every instruction that is not exempt.
        renamed: The instructions were renamed, and nothing else.
        system_prompt: The instructions that form the system prompt, in order.
        first_turn_index: The index of the turn after the leading run.
    """

    items: list[Item]
    indexes: list[int]
    renamed: bool = False
    system_prompt: list[Instruction] = []
    insertions: list[InsertionRecord] = []
    first_turn_index: int = 0


class ConversationEdit(Struct, gc=False):
    """The rewrite of one conversation.

    Attributes:
        original_items: The items as they were sent.
        repaired_items: The items before placement, to which `placement` refers.
        items: The final items.
        placement: None if no instruction changed.
        merged_count: The user turns that repairs merged into the previous turn.
    """

    context: RequestContext
    original_items: list[Item]
    repaired_items: list[Item]
    items: list[Item]
    placement: PlacementResult | None
    repair_names: list[str]
    merged_count: int


def rewrite_conversation(
    dialect: Dialect,
    body: Body,
    items: list[Item],
    policy: Policy,
    context: RequestContext,
) -> ConversationEdit | None:
    """Rewrite `items`; None if they need no change.

    `body` and single items are changed in place, but the list `items` is not.
    """
    conversation = Conversation(dialect, body, items, policy, context)
    if not policy.system_role:  # no provider deletes a billing line from a note
        policy = replace(policy, repairs={*policy.repairs, "billing-line"})
        conversation.policy = policy
    has_repairs = policy.repairs or policy.alternate
    repair_names: list[str] = []
    merged_count = 0
    if has_repairs:
        conversation, repair_names, _ = apply_repairs(conversation, Stage.ITEMS)
    repaired_items = final_items = conversation.items

    placement = None
    if policy.placement in _MOVING_PLACEMENTS or not policy.system_role:
        placement = _place_instructions(conversation)
    elif policy.placement == "rename":
        placement = _rename_instructions(conversation)
    if placement:
        final_items = placement.items

    if has_repairs:
        if placement:
            conversation = conversation.with_placed_items(final_items)
        conversation, names, merged_count = apply_repairs(conversation, Stage.TURNS)
        final_items = conversation.items
        repair_names += names
    if not placement and not repair_names:
        return None
    return ConversationEdit(
        context,
        items,
        repaired_items,
        final_items,
        placement,
        repair_names,
        merged_count,
    )


def _rename_instructions(conversation: Conversation) -> PlacementResult | None:
    items = conversation.items
    role_sequence = conversation.role_sequence
    indexes = []
    index = role_sequence.find("D")
    while index >= 0:
        if conversation.dialect.parse_instruction(items[index], index):
            items[index].role = "system"
            indexes.append(index)
        index = role_sequence.find("D", index + 1)
    return PlacementResult(items, indexes, renamed=True) if indexes else None


def _place_instructions(conversation: Conversation) -> PlacementResult | None:
    dialect = conversation.dialect
    items = conversation.items
    policy = conversation.policy
    context = conversation.context
    role_sequence = conversation.role_sequence
    runs = iter_runs(
        dialect,
        items,
        role_sequence,
        is_continuation=context.is_continuation,
        leading_instructions=(
            None if policy.system_role else _pop_system_field(conversation)
        ),
    )
    expired_indexes = dialect.find_expired_indexes(items, role_sequence)
    parse_turn = partial(dialect.parse_turn, items)
    writer = InstructionWriter(dialect, items, policy.note)
    slots = writer.patch.slots
    indexes = []
    hoisted: list[Instruction] = []
    leading_run = None

    for run in runs:
        for instruction in run.instructions:
            indexes.append(instruction.index)
            if instruction.index >= 0:
                slots[instruction.index] = None
        if expired_indexes:
            run.instructions = [
                each for each in run.instructions if each.index not in expired_indexes
            ]
        if run.previous_index < 0 and not context.is_continuation:
            leading_run = run  # it depends on what the later runs hoist
            continue
        plan = plan_later_run(run, policy, context, parse_turn)
        hoisted += plan.hoisted
        for insertion in plan.insertions:
            writer.write_insertion(insertion, run)

    if leading_run:
        plan = plan_leading_run(leading_run, hoisted, policy, context)
        system_prompt = plan.hoisted
        for insertion in plan.insertions:
            writer.write_insertion(insertion, leading_run)
    else:
        system_prompt = sort_system_prompt(hoisted)

    records = writer.records
    if len(records) == len(indexes) and all(
        point is InsertionPoint.UNCHANGED for point, *_ in records
    ):
        return None
    dialect.merge_settings(conversation.body, items, indexes)
    if system_prompt:
        writer.write_system_prompt(conversation.body, system_prompt, context)
    first_turn_index = leading_run.next_index if leading_run else 0
    return PlacementResult(
        writer.build_items(), indexes, False, system_prompt, records, first_turn_index
    )


def _pop_system_field(conversation: Conversation) -> list[Instruction]:
    """Remove the request's system field, and return it as an instruction."""
    dialect = conversation.dialect
    content = dialect.get_system_prompt(conversation.body)
    if not content or not is_readable(content):
        return []
    if conversation.context.extends_stored:  # each turn would store another copy
        return []
    dialect.set_system_prompt(conversation.body, ABSENT)
    return [Instruction(-1, dialect.build_message("system"), *parse_content(content))]
