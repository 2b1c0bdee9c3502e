"""`empty-turns`: removes assistant turns with no text, call or reasoning."""

import re
from typing import cast

from ..content import get_escaped_text, is_readable, parse_content
from ..dialects.chat import ChatBody
from ..records import ABSENT, Item, get_other_fields, is_non_empty
from .base import BLANK_CONTENT, RepairResult
from .views import Conversation

_METADATA_FIELDS = ("name", "id", "status", "phase", "cache_control")
_find_turns_with_reasoning = re.compile("Rx*A").finditer


def remove_empty_turns(conversation: Conversation) -> RepairResult | None:
    items = conversation.items
    role_sequence = conversation.role_sequence
    empty_indexes = {
        index
        for index, codes in enumerate(conversation.tool_history.item_codes)
        if "C" not in codes
        and role_sequence[index] == "A"
        and is_empty_turn(items[index])
    }
    if empty_indexes:
        matches = _find_turns_with_reasoning(role_sequence)
        empty_indexes.difference_update(match.end() - 1 for match in matches)
    if len(items) - 1 in empty_indexes and not _try_cancel_prefill(conversation):
        empty_indexes.remove(len(items) - 1)
    if not empty_indexes:
        return None
    items = [item for index, item in enumerate(items) if index not in empty_indexes]
    if not items:  # APIs reject an empty conversation
        items.append(conversation.dialect.build_message("user", BLANK_CONTENT))
    return RepairResult(items)


def is_empty_turn(item: Item) -> bool:
    content = item.content
    if get_escaped_text(content):
        return False
    if not is_readable(content) or parse_content(content) != ([], []):
        return False
    fields = get_other_fields(item)
    return not any(
        is_non_empty(fields[name]) for name in fields if name not in _METADATA_FIELDS
    )


def _try_cancel_prefill(conversation: Conversation) -> bool:
    """Ask for a new answer in place of the continuation of an empty final turn.

    Otherwise the server would continue the user's turn. Returns False for a batch,
    whose other conversations share these fields.
    """
    body = cast(ChatBody, conversation.body)
    if not is_non_empty(getattr(body, "continue_final_message", None)):
        return True
    if type(getattr(body, conversation.dialect.items_field)[0]) is list:
        return False
    body.continue_final_message = ABSENT
    body.add_generation_prompt = ABSENT
    return True
