"""The repairs, which make a conversation acceptable to a strict backend.

A repair is a function that changes a `Conversation`, and returns whether it did.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

from msgspec import Struct

from ..conversation.exchanges import Conversation
from ..policy import RepairName
from . import content, metadata, reasoning, tool_calls, tool_results, tools, turns


class Repair(NamedTuple):
    """An entry of the registry.

    Attributes:
        name: Its name in `Policy.repairs`, or `alternate` for a step of that field.
    """

    name: RepairName | Literal["alternate"]
    apply: Callable[[Conversation], bool]


BEFORE_PLACEMENT = (
    Repair("tool-declarations", tools.move_tool_declarations),
    Repair("billing-line", content.remove_billing_lines),
    # The form of single parts, which the later repairs rely on.
    Repair("hosted-calls", tools.convert_hosted_calls),
    Repair("attachments", content.convert_attachments),
    Repair("legacy-calls", tool_calls.convert_legacy_calls),
    Repair("tool-arguments", tool_calls.repair_arguments),
    Repair("content-types", content.repair_content_types),
    Repair("null-fields", content.remove_null_fields),
    Repair("unsupported-reasoning", reasoning.remove_reasoning),
    Repair("encrypted-reasoning", reasoning.remove_encrypted_reasoning),
    Repair("unsupported-images", content.remove_images),
    Repair("reasoning-rename", reasoning.move_reasoning),
    Repair("reasoning-fields", reasoning.move_reasoning),
    # Placement skips an Ollama instruction that has blocks.
    Repair("text-blocks", content.join_message_blocks),
    Repair("empty-turns", turns.remove_empty_turns),
    Repair("empty-system", turns.remove_empty_instructions),
    # The pairing of calls and results.
    Repair("short-call-ids", tool_calls.shorten_call_ids),
    Repair("tool-call-ids", tool_calls.make_call_ids_unique),
    Repair("orphan-results", tool_results.convert_orphan_results),
    Repair("result-order", tool_results.sort_results),
    Repair("misplaced-results", tool_results.move_misplaced_results),
    Repair("missing-results", tool_results.add_missing_results),
    Repair("call-text-reasoning", reasoning.move_call_text_to_reasoning),
    Repair("parallel-calls", tool_results.split_parallel_calls),
    Repair("call-text-result", tool_calls.move_call_text_to_results),
    Repair("alternate", tool_results.split_mixed_results),
    Repair("mixed-results", tool_results.split_mixed_results),
    Repair("result-images", tool_results.move_result_images),
)
AFTER_PLACEMENT = (
    # The order of turns, because notes create and join user turns.
    Repair("call-text", tool_calls.split_call_text),
    Repair("user-first", turns.insert_first_user_turn),
    Repair("assistant-runs", turns.join_assistant_turns),
    Repair("alternate", turns.separate_assistant_turns),
    Repair("alternate", turns.join_user_turns),
    Repair("alternate", turns.separate_client_turns),
    # The form of the final parts.
    Repair("missing-reasoning", reasoning.add_missing_reasoning),
    Repair("result-blocks", content.join_result_blocks),
    Repair("system-blocks", content.join_system_blocks),
    Repair("text-blocks", content.join_message_blocks),
    Repair("item-types", content.add_item_types),
)
# These read no part, and run once for a request, even if it is a batch.
REQUEST_REPAIRS = (
    Repair("reasoning-effort", reasoning.repair_effort_level),
    Repair("metadata-fields", metadata.repair_metadata_fields),
    Repair("hosted-calls", tools.remove_hosted_tools),
    Repair("tool-choice", tools.repair_tool_choice),
    Repair("tool-schemas", tools.repair_schemas),
)
REPAIRS = BEFORE_PLACEMENT + AFTER_PLACEMENT + REQUEST_REPAIRS
# These discard content.
LOSSY_REPAIR_NAMES = frozenset(
    {"unsupported-reasoning", "encrypted-reasoning", "unsupported-images"}
)
LOSSY_FEATURES = frozenset({"binary-files", "hosted-tools"})


class RepairGroups(Struct, frozen=True):
    """The repairs of one policy, in the order in which they are applied.

    Attributes:
        reads_parts: A repair needs every item to be parsed.
    """

    before_placement: list[Repair]
    after_placement: list[Repair]
    on_request: list[Repair]
    reads_parts: bool


@lru_cache
def select_repairs(names: frozenset[str]) -> RepairGroups:
    """Return the repairs that have these `names`."""
    before, after, on_request = (
        [repair for repair in group if repair.name in names]
        for group in (BEFORE_PLACEMENT, AFTER_PLACEMENT, REQUEST_REPAIRS)
    )
    return RepairGroups(before, after, on_request, bool(before or after))


def apply_repairs(conversation: Conversation, repairs: list[Repair]) -> None:
    """Apply `repairs` in order, and record the name of each one that made a change."""
    for name, apply in repairs:
        if apply(conversation):
            conversation.changes.repair_names.append(name)
