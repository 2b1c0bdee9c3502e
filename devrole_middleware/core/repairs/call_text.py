"""The repairs of the text beside a call: `call-text` and `call-text-result`."""

from ..builders import ListPatch
from ..content import (
    Text,
    format_note,
    join_contents,
    merge_texts,
    parse_content,
    parse_result_content,
    split_note_template,
)
from ..records import NULL, Item
from .base import BLANK_CONTENT, RepairResult
from .empty_turns import is_empty_turn
from .exchanges import ExchangeSpan, find_exchange_spans, parse_exchanges
from .orphan_results import escape_closing_tags
from .raw_values import EMPTY_STRING, has_text
from .turn_order import has_adjacent_turns
from .views import Conversation

_TEXT_TAG = "assistant_text"
_TEXT_TEMPLATE = split_note_template(f"<{_TEXT_TAG}>\n{{text}}\n</{_TEXT_TAG}>")


def move_call_text_to_results(conversation: Conversation) -> RepairResult | None:
    """Move the text beside a turn's calls to the start of their first result."""
    tool_format = conversation.tool_format
    item_codes = conversation.tool_history.item_codes
    includes_adjacent = tool_format.has_call_items or conversation.policy.alternate
    patch = ListPatch(conversation.items)
    for exchange in parse_exchanges(conversation):
        answered_ids = {
            id(result) for call in exchange.calls for result in call.results
        }
        result = next((r for r in exchange.results if id(r) in answered_ids), None)
        if result is None:
            continue
        output = parse_result_content(tool_format.get_output(result) or NULL)
        if output is None:
            continue
        texts = []
        for index in exchange.model_indexes:
            item = conversation.items[index]
            has_calls = "C" in item_codes[index]
            is_adjacent = item_codes[index] == "A" and includes_adjacent
            if (has_calls or is_adjacent) and has_text(item.content):
                item_texts, other_blocks = parse_content(item.content)
                texts += item_texts
                item.content = other_blocks or EMPTY_STRING
                is_empty = not (has_calls or other_blocks) and is_empty_turn(item)
                patch.slots[index] = None if is_empty else item
        if texts:
            escaped = escape_closing_tags(merge_texts(texts).escaped, _TEXT_TAG)
            note = format_note([Text(escaped)], _TEXT_TEMPLATE)
            text_type = conversation.dialect.get_text_type("user")
            tool_format.set_output(result, join_contents([note, output], text_type))
    return RepairResult(patch.apply_changes()) if patch.slots else None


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
