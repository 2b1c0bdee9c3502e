"""The registry of repairs, in the order in which they run."""

from collections.abc import Set
from functools import lru_cache

from .base import Repair, Stage
from .call_ids import make_call_ids_unique, shorten_call_ids
from .call_text import move_call_text_to_results, split_call_text
from .content_types import (
    join_message_blocks,
    join_result_blocks,
    remove_null_fields,
    repair_content_types,
)
from .empty_turns import remove_empty_turns
from .images import move_result_images, remove_images
from .item_types import add_item_types
from .legacy_calls import convert_legacy_calls
from .orphan_results import convert_orphan_results
from .reasoning import (
    add_missing_reasoning,
    append_call_text_to_reasoning,
    move_reasoning,
    remove_encrypted_reasoning,
    remove_reasoning,
)
from .reasoning_effort import repair_effort_level
from .system_text import flatten_system_blocks, remove_billing_lines
from .tool_arguments import repair_arguments
from .tool_results import (
    add_missing_results,
    move_misplaced_results,
    sort_results,
    split_parallel_calls,
)
from .turn_order import (
    alternate_client_turns,
    insert_first_user_turn,
    join_assistant_turns,
    split_tool_results,
)
from .views import Conversation

_ITEMS = Stage.ITEMS
_TURNS = Stage.TURNS

REPAIRS = (
    Repair("billing-line", _ITEMS, remove_billing_lines),
    # The form of single items, which the later repairs rely on.
    Repair("legacy-calls", _ITEMS, convert_legacy_calls),
    Repair("tool-arguments", _ITEMS, repair_arguments),
    Repair("content-types", _ITEMS, repair_content_types),
    Repair("null-fields", _ITEMS, remove_null_fields),
    Repair("unsupported-reasoning", _ITEMS, remove_reasoning, is_lossy=True),
    Repair("encrypted-reasoning", _ITEMS, remove_encrypted_reasoning, is_lossy=True),
    Repair("unsupported-images", _ITEMS, remove_images, is_lossy=True),
    Repair("reasoning-rename", _ITEMS, move_reasoning),
    Repair("reasoning-fields", _ITEMS, move_reasoning),
    # Before placement too, which skips an Ollama instruction that has blocks.
    Repair("text-blocks", _ITEMS, join_message_blocks),
    Repair("empty-turns", _ITEMS, remove_empty_turns),
    # The pairing of calls and results.
    Repair("short-call-ids", _ITEMS, shorten_call_ids),
    Repair("tool-call-ids", _ITEMS, make_call_ids_unique),
    Repair("orphan-results", _ITEMS, convert_orphan_results),
    Repair("result-order", _ITEMS, sort_results),
    Repair("misplaced-results", _ITEMS, move_misplaced_results),
    Repair("missing-results", _ITEMS, add_missing_results),
    Repair("call-text-reasoning", _ITEMS, append_call_text_to_reasoning),
    Repair("parallel-calls", _ITEMS, split_parallel_calls),
    Repair("call-text-result", _ITEMS, move_call_text_to_results),
    Repair("alternate", _ITEMS, split_tool_results, is_implied_by_alternate=True),
    Repair("mixed-results", _ITEMS, split_tool_results),
    Repair("result-images", _ITEMS, move_result_images),
    # The order of turns.
    Repair("call-text", _TURNS, split_call_text),
    Repair("user-first", _TURNS, insert_first_user_turn, is_implied_by_alternate=True),
    Repair(
        "assistant-runs", _TURNS, join_assistant_turns, is_implied_by_alternate=True
    ),
    Repair("alternate", _TURNS, alternate_client_turns, is_implied_by_alternate=True),
    # The form of the final items, and of the request.
    Repair("missing-reasoning", _TURNS, add_missing_reasoning),
    Repair("result-blocks", _TURNS, join_result_blocks),
    Repair("system-blocks", _TURNS, flatten_system_blocks),
    Repair("text-blocks", _TURNS, join_message_blocks),
    Repair("item-types", _TURNS, add_item_types),
    Repair("reasoning-effort", _TURNS, repair_effort_level),
)
LOSSY_REPAIR_NAMES: frozenset[str] = frozenset(
    repair.name for repair in REPAIRS if repair.is_lossy
)


def apply_repairs(
    conversation: Conversation, stage: Stage
) -> tuple[Conversation, list[str], int]:
    """Apply the repairs of `stage` that the conversation's policy enables.

    Returns the new conversation, the names of the repairs that changed it, and the
    number of user turns that they merged.
    """
    policy = conversation.policy
    names: list[str] = []
    merged_count = 0
    for repair in _select_repairs(stage, policy.repairs, policy.alternate):
        result = repair.apply(conversation)
        if result is None:
            continue
        names += result.names or (repair.name,)
        merged_count += result.merged_count
        conversation = conversation.with_changes(result.items)
    return conversation, names, merged_count


@lru_cache
def _select_repairs(stage: Stage, names: Set[str], alternate: bool) -> list[Repair]:
    return [
        repair
        for repair in REPAIRS
        if repair.stage is stage
        and (repair.name in names or (alternate and repair.is_implied_by_alternate))
    ]
