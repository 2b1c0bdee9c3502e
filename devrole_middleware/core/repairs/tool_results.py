"""The repairs that add or move tool results."""

from collections.abc import Iterator

from ..builders import ListPatch
from ..fields import merge_fields
from ..records import ABSENT, Fields, Item, decode_string, get_other_fields
from .base import RepairResult
from .exchanges import Call, Exchange, is_correctly_paired, parse_exchanges
from .orphan_results import convert_results_to_text
from .raw_values import encode_raw
from .tool_formats import Record
from .views import Conversation

MISSING_RESULT = "[No result was returned for this call.]"


def sort_results(conversation: Conversation) -> RepairResult | None:
    """Put one result for each call directly after the calls, in the calls' order."""
    return _gather_results(conversation, requires_call_order=True)


def move_misplaced_results(conversation: Conversation) -> RepairResult | None:
    """Do the same, but accept results that are only out of order."""
    return _gather_results(conversation, requires_call_order=False)


def _gather_results(
    conversation: Conversation, *, requires_call_order: bool
) -> RepairResult | None:
    if is_correctly_paired(conversation):
        return None
    tool_format = conversation.tool_format
    exchanges = parse_exchanges(conversation)
    patch = ListPatch(conversation.items)
    for exchange in exchanges:
        if exchange.is_opaque or _are_results_in_position(
            conversation, exchange, requires_call_order=requires_call_order
        ):
            continue
        fields = _detach_results(conversation, exchange, patch)
        results = [
            tool_format.join_results(call.results)
            if call.results[1:]
            else call.results[0]
            for call in exchange.calls
            if call.results
        ]
        result_items = tool_format.build_result_items(results, fields)
        patch.additions[exchange.model_indexes[-1]] = result_items
    result = RepairResult(patch.apply_changes()) if patch.additions else None

    # The model has already answered without a late result. Moving the result up would
    # change the prefix, and leaving it would credit it to another call.
    late_results = [
        record
        for exchange in exchanges
        for call in exchange.calls
        for record in call.late_results
    ]
    if not late_results:
        return result
    if result:
        conversation = conversation.with_items(result.items)
    return convert_results_to_text(conversation, late_results)


def add_missing_results(conversation: Conversation) -> RepairResult | None:
    """Give a placeholder result to each unanswered call that another turn follows."""
    if is_correctly_paired(conversation):
        return None
    patch = ListPatch(conversation.items)
    for exchange in parse_exchanges(conversation):
        is_complete = all(call.results for call in exchange.calls)
        if is_complete or not _can_add_results(conversation, exchange):
            continue
        start = 0
        # Calls that the model went on from without any result are a turn of their own.
        for index, end in _iter_call_groups(conversation, exchange):
            calls = exchange.calls[start:end]
            if any(call.results for call in calls):
                break
            patch.additions[index] = _build_result_items(conversation, calls, {})
            start = end
        calls = exchange.calls[start:]
        if not all(call.results for call in calls):
            fields = _detach_results(conversation, exchange, patch)
            result_items = _build_result_items(conversation, calls, fields)
            patch.additions[exchange.model_indexes[-1]] = result_items
    return RepairResult(patch.apply_changes()) if patch.additions else None


def split_parallel_calls(conversation: Conversation) -> RepairResult | None:
    """Turn the calls of one turn into pairs of a call and its result."""
    tool_format = conversation.tool_format
    item_codes = conversation.tool_history.item_codes
    if "CC" not in "".join(item_codes).encode().translate(None, b"ARSDx").decode():
        return None
    patch = ListPatch(conversation.items)
    for exchange in parse_exchanges(conversation):
        if len(exchange.calls) < 2 or not _can_add_results(conversation, exchange):
            continue
        fields = _detach_results(conversation, exchange, patch)
        calls = iter(exchange.calls)
        for index in exchange.model_indexes:
            if "C" not in item_codes[index]:
                continue
            patch.slots[index] = None
            for piece in tool_format.split_calls(conversation.items[index]):
                call = next(calls)
                call_fields = fields if call is exchange.calls[-1] else {}
                result_items = _build_result_items(conversation, [call], call_fields)
                patch.additions.setdefault(index, []).extend([piece, *result_items])
            last_call_index = index
        if any(call.results for call in exchange.calls):
            # Text after the last call must stay before its result, or the conversation
            # could end on the model's turn.
            del patch.additions[last_call_index][-len(result_items) :]
            last_index = exchange.model_indexes[-1]
            patch.additions.setdefault(last_index, []).extend(result_items)
    return RepairResult(patch.apply_changes()) if patch.additions else None


def _are_results_in_position(
    conversation: Conversation, exchange: Exchange, *, requires_call_order: bool
) -> bool:
    expected_ids: list[int] = []
    for call in exchange.calls:
        if len(call.results) > 1:
            return False
        expected_ids += map(id, call.results)
    indexes = exchange.client_indexes
    item_codes = conversation.tool_history.item_codes[indexes.start : indexes.stop]
    if not "".join(item_codes).replace("x", "").startswith("T" * len(expected_ids)):
        return False
    actual_ids = list(map(id, exchange.results[: len(expected_ids)]))
    if requires_call_order:
        return actual_ids == expected_ids
    return set(actual_ids) == set(expected_ids)


def _can_add_results(conversation: Conversation, exchange: Exchange) -> bool:
    """Return False for calls that end the conversation, and may yet be answered."""
    item_codes = conversation.tool_history.item_codes
    codes = item_codes[exchange.model_indexes.start : exchange.client_indexes.stop]
    return not exchange.is_opaque and bool("".join(codes).strip("ACRx"))


def _iter_call_groups(
    conversation: Conversation, exchange: Exchange
) -> Iterator[tuple[int, int]]:
    """Yield the last item of each group of calls, and the count of calls up to it.

    A group is one message. Where each call is an item, an instruction ends a group.
    """
    item_codes = conversation.tool_history.item_codes
    has_call_items = conversation.tool_format.has_call_items
    call_count = 0
    last_call_index = None
    for index in exchange.model_indexes:
        codes = item_codes[index]
        if last_call_index is not None and (codes in "SD" or not has_call_items):
            yield last_call_index, call_count
            last_call_index = None
        if "C" in codes:
            call_count += len(codes)
            last_call_index = index
    if last_call_index is not None:
        yield last_call_index, call_count


def _build_result_items(
    conversation: Conversation, calls: list[Call], fields: Fields
) -> list[Item]:
    """Build the items for the results of `calls`, with a placeholder for each gap."""
    tool_format = conversation.tool_format
    results: list[Record] = []
    # A result with one of these ids would be credited to the earlier call that has it.
    ambiguous_ids = set()
    for call in calls:
        if call.results:
            results += call.results
            if not decode_string(tool_format.get_result_id(call.results[0])):
                ambiguous_ids.add(call.id)
            continue
        placeholder = tool_format.build_result(call.record, encode_raw(MISSING_RESULT))
        if call.id in ambiguous_ids:
            setattr(placeholder, tool_format.result_id_field, ABSENT)
        results.append(placeholder)
    return tool_format.build_result_items(results, fields)


def _detach_results(
    conversation: Conversation, exchange: Exchange, patch: ListPatch
) -> Fields:
    """Remove the results of `exchange`'s calls from the client's items.

    Returns the fields of the messages that held nothing else.
    """
    record_ids = {id(result) for call in exchange.calls for result in call.results}
    field_sets = []
    for index in exchange.client_indexes:
        if "T" in conversation.tool_history.item_codes[index]:
            item = conversation.items[index]
            patch.slots[index] = conversation.tool_format.remove_results(
                item, record_ids
            )
            if patch.slots[index] is None and conversation.dialect.nests_results:
                field_sets.append(get_other_fields(item))
    return merge_fields(field_sets)
