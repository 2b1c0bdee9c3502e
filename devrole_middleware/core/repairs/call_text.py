"""`call-text`: gives the text beside a call a turn of its own, before the call."""

from ..builders import ListPatch
from ..records import Item
from .base import BLANK_CONTENT, RepairResult
from .exchanges import ExchangeSpan, find_exchange_spans
from .raw_values import has_text
from .turn_order import has_adjacent_turns
from .views import Conversation


def split_call_text(conversation: Conversation) -> RepairResult | None:
    if not _may_have_call_text(conversation):
        return None
    patch = ListPatch(conversation.items)
    for exchange in find_exchange_spans(conversation):
        if conversation.tool_format.has_call_items:
            _move_text_items(conversation, exchange, patch)
        else:
            _split_messages(conversation, exchange, patch)
    return RepairResult(patch.apply_changes()) if patch.additions else None


def _may_have_call_text(conversation: Conversation) -> bool:
    """Rule out most histories, without building their `tool_history`."""
    if conversation.tool_format.has_call_items:
        return has_adjacent_turns(conversation, "AC", "CA")
    return any(conversation.tool_format.find_calls_with_text(conversation.items))


def _split_messages(
    conversation: Conversation, exchange: ExchangeSpan, patch: ListPatch
) -> None:
    text_items = []
    call_indexes = _find_indexes(conversation, exchange, "C")
    for index in call_indexes:
        if pieces := conversation.tool_format.split_text(conversation.items[index]):
            text_items.append(pieces[0])
            patch.slots[index] = pieces[1]
    if text_items:
        patch.additions[call_indexes[0] - 1] = text_items


def _move_text_items(
    conversation: Conversation, exchange: ExchangeSpan, patch: ListPatch
) -> None:
    """Servers merge the model's adjacent items, so insert a blank user turn."""
    items = conversation.items
    call_indexes = _find_indexes(conversation, exchange, "C")
    text_indexes = _find_indexes(conversation, exchange, "A")
    if not exchange.client_indexes:  # text that ends the conversation is a prefill
        text_indexes = [index for index in text_indexes if index < call_indexes[-1]]
    if not any(has_text(items[index].content) for index in text_indexes):
        return
    new_items: list[Item] = []
    for index in text_indexes:
        if index > call_indexes[0]:
            new_items.append(items[index])
            patch.slots[index] = None
    new_items.append(conversation.dialect.build_message("user", BLANK_CONTENT))
    patch.additions[call_indexes[0] - 1] = new_items


def _find_indexes(
    conversation: Conversation, exchange: ExchangeSpan, code: str
) -> list[int]:
    item_codes = conversation.tool_history.item_codes
    return [index for index in exchange.model_indexes if code in item_codes[index]]
