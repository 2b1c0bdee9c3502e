"""The repairs that add, move or convert tool results."""

from collections.abc import Iterable, Sequence

from ..body.values import ABSENT, Value, decode_string, is_non_empty
from ..conversation.content import (
    Media,
    enclose_in_tags,
    join_contents,
    parse_content,
    to_blocks,
    to_readable_content,
)
from ..conversation.exchanges import Conversation, Exchange
from ..conversation.model import (
    EXEMPT,
    INSTRUCTION,
    MODEL_KINDS,
    NO_RECORD,
    NON_TURN_KINDS,
    RESULT,
    ContentBuilder,
    Message,
    Part,
    ToolCall,
    ToolResult,
    ToolType,
    build_call_message,
    build_message,
)

MISSING_RESULT = "[No result was returned for this call.]"
MOVED_IMAGE = "[The image is in the next user message.]"


def add_missing_results(conversation: Conversation) -> bool:
    """Give a placeholder result to each unanswered call that another turn follows."""
    is_changed = False
    for exchange in conversation.irregular_exchanges:
        if _can_add_results(exchange):
            is_changed |= _complete_exchange(exchange)
    if is_changed:
        conversation.apply_exchanges()
    return is_changed


def _complete_exchange(exchange: Exchange) -> bool:
    """Add the missing results of `exchange`, and return whether there were any.

    The model went on without the results of each group of calls before the first
    answered one, so its turn ends after such a group. A group is one message. Where
    each call is an item, an instruction ends a group.
    """
    model: list[Part] = []
    calls: list[ToolCall] = []  # those that still lack results
    answered_count = 0
    end = 0  # in `model`, after the last of `calls`
    for part in exchange.model:
        if type(part) is ToolCall:
            new_calls: Sequence[ToolCall] = (part,)
        else:
            new_calls = part.calls
            ends_group = new_calls or part.kind is INSTRUCTION
            if calls and ends_group and not answered_count:
                model[end:end] = _complete_results(calls)
                calls = []
        model.append(part)
        for call in new_calls:
            calls.append(call)
            end = len(model)
            if call.results:
                answered_count += 1
    if not answered_count:
        model[end:end] = _complete_results(calls)
    elif answered_count < len(calls):
        exchange.put_results_first(_complete_results(calls))
    exchange.model = model
    return answered_count < len(exchange.calls)


def _can_add_results(exchange: Exchange) -> bool:
    """Return False if the calls end the conversation, and so may yet be answered."""
    if exchange.is_opaque:
        return False
    for part in exchange.client + exchange.model:
        if part.kind not in MODEL_KINDS and part.kind is not EXEMPT:
            return True
    return False


def _complete_results(calls: Iterable[ToolCall]) -> list[ToolResult]:
    """List the results of `calls` in order, with a placeholder for each missing one."""
    results: list[ToolResult] = []
    # A result with one of these ids would be credited to the earlier call that has it.
    ambiguous_ids = set()
    for call in calls:
        if call.results:
            results += call.results
            if not decode_string(call.results[0].call_id):
                ambiguous_ids.add(decode_string(call.id))
            continue
        call_id = call.id if is_non_empty(call.id) else ABSENT
        name = call.name
        if (
            ambiguous_ids
            and call_id is not ABSENT
            and decode_string(call_id) in ambiguous_ids
        ):
            call_id = name = ABSENT
        tool_type: ToolType = "custom" if call.tool_type == "custom" else "function"
        results.append(
            ToolResult(
                NO_RECORD,
                None,
                RESULT,
                MISSING_RESULT,
                tool_type,
                call_id,
                name,
                is_changed=True,
            )
        )
    return results


def split_parallel_calls(conversation: Conversation) -> bool:
    """Turn the calls of one turn into pairs of a call and its result."""
    is_changed = False
    for exchange in conversation.exchanges:
        if len(exchange.calls) < 2 or not _can_add_results(exchange):
            continue
        is_answered = any(call.results for call in exchange.calls)
        results = [result for call in exchange.calls for result in call.results]
        holder = exchange.remove_results(results)
        model: list[Part] = []
        for part in exchange.model:
            for piece in _split_calls(part):
                model.append(piece)
                model += _complete_results(piece.calls)
        # The last results go after any text that follows their call. Otherwise the
        # conversation could end on the model's turn.
        last_results = _complete_results(exchange.calls[-1:])
        end = max(index for index, part in enumerate(model) if part.kind is RESULT) + 1
        del model[end - len(last_results) : end]
        index = len(model) if is_answered else end - len(last_results)
        model[index:index] = last_results
        for result in last_results:
            result.holder = holder
        exchange.model = model
        is_changed = True
    if is_changed:
        conversation.apply_exchanges()
    return is_changed


def _split_calls(part: Part) -> list[Part]:
    """Split `part` into one part for each of its calls. The first keeps its content."""
    if type(part) is not Message or len(part.calls) < 2:
        return [part]
    template = build_call_message(part, ())
    pieces: list[Part] = [part]
    for call in part.calls[1:]:
        pieces.append(template.__replace__(calls=[call]))
    part.calls = part.calls[:1]
    part.is_changed = True
    return pieces


def sort_results(conversation: Conversation) -> bool:
    """Put one result for each call directly after the calls, in the calls' order."""
    return _gather_results(conversation, requires_call_order=True)


def move_misplaced_results(conversation: Conversation) -> bool:
    """Put one result for each call directly after the calls, unless they are there."""
    return _gather_results(conversation, requires_call_order=False)


def _gather_results(conversation: Conversation, *, requires_call_order: bool) -> bool:
    is_changed = False
    for exchange in conversation.irregular_exchanges:
        if not exchange.is_opaque and not _are_results_first(
            exchange, requires_call_order
        ):
            answered_calls = [call for call in exchange.calls if call.results]
            results = [result for call in answered_calls for result in call.results]
            exchange.put_results_first(results)
            exchange.client[: len(results)] = [
                _join_results(conversation, call.results) for call in answered_calls
            ]
            is_changed = True
        if exchange.late_results:
            # The model has already answered without these. Moving one up would change
            # the prefix, and leaving it would credit it to another call.
            late_results = {result for _, result in exchange.late_results}
            _convert_to_user_text(conversation, exchange, late_results)
            is_changed = True
    if is_changed:
        conversation.apply_exchanges()
    return is_changed


def _are_results_first(exchange: Exchange, requires_call_order: bool) -> bool:
    """Return whether the client's side starts with one result per answered call."""
    expected: list[ToolResult] = []
    for call in exchange.calls:
        if call.results:
            if len(call.results) > 1 or call.results[0].offset:
                return False
            expected += call.results
    if exchange.client[: len(expected)] == expected:
        return True
    actual = [part for part in exchange.client if part.kind is not EXEMPT]
    del actual[len(expected) :]
    return actual == expected or (
        not requires_call_order and set(actual) == set(expected)
    )


def _join_results(
    conversation: Conversation, results: Sequence[ToolResult]
) -> ToolResult:
    """Return the first of `results`, with the outputs and the fields of all."""
    if len(results) > 1:
        for result in results:
            result.content = to_readable_content(result.content)
        builder = ContentBuilder(results[0], [results[0].content])
        for result in results[1:]:
            builder.merge_part(result)
        builder.write_content(conversation.dialect.input_text_type)
    return results[0]


def convert_orphan_results(conversation: Conversation) -> bool:
    """Turn each result whose call is not in the request into user text."""
    if conversation.context.is_continuation:
        return False
    is_changed = False
    for exchange in conversation.irregular_exchanges:
        if exchange.orphans:
            _convert_to_user_text(conversation, exchange, set(exchange.orphans))
            is_changed = True
    if is_changed:
        conversation.apply_exchanges()
    return is_changed


def _convert_to_user_text(
    conversation: Conversation, exchange: Exchange, results: set[ToolResult]
) -> None:
    """Replace `results` with user turns, which follow the other results beside them."""
    client: list[Part] = []
    user_turns: list[Part] = []  # made from the current run of results
    offset = 0  # in `client`, after that run
    for parts in _group_by_item(exchange.client):
        last_part = parts[-1]
        if not results.isdisjoint(parts):
            user_turns.append(_build_user_turn(conversation, parts, results))
            parts = [
                part for part in parts if part.kind is RESULT and part not in results
            ]
            client += parts
            offset = len(client)
            continue
        is_result = last_part.kind is RESULT
        if type(last_part) is Message and last_part.result_offset:
            is_result = last_part.result_offset == len(last_part.content)
        if not is_result and last_part.kind not in NON_TURN_KINDS:
            client[offset:offset] = user_turns
            user_turns = []
        client += parts
        if is_result:
            offset = len(client)
    client[offset:offset] = user_turns
    exchange.client = client


def _group_by_item(parts: list[Part]) -> list[list[Part]]:
    """Group each run of results that share a holder, with that holder."""
    groups: list[list[Part]] = []
    previous_holder = None
    for part in parts:
        holder = part.holder if type(part) is ToolResult else part
        if holder is None or holder is not previous_holder:
            groups.append([])
        groups[-1].append(part)
        previous_holder = holder
    return groups


def _build_user_turn(
    conversation: Conversation, item_parts: list[Part], results: set[ToolResult]
) -> Message:
    """Build the user turn of one item: its `results` as text, and its other content."""
    dialect = conversation.dialect
    message = build_message("user", ABSENT)
    builder = ContentBuilder(message, [])
    item_results = [part for part in item_parts if type(part) is ToolResult]
    holder = item_results[0].holder
    blocks = holder.content if holder else []
    new_holder = holder and build_message("user", [])  # for the results that remain
    offset = 0
    for result in item_results:
        builder.contents += [[block] for block in blocks[offset : result.offset]]
        offset = result.offset
        result.holder = new_holder
        result.offset = 0
        if result in results:
            builder.contents.append(_format_result(result, dialect.input_text_type))
            builder.add_media(dialect.list_media_fields(result))
    builder.contents += [[block] for block in blocks[offset:]]
    if holder:
        builder.field_sets.append(holder.get_fields())
    builder.write_content(dialect.input_text_type)
    return message


def _format_result(result: ToolResult, text_type: str) -> Value:
    texts, other_blocks = parse_content(to_readable_content(result.content))
    content = join_contents([enclose_in_tags(texts, "tool_result")], text_type)
    return to_blocks(content, text_type) + other_blocks if other_blocks else content


def split_mixed_results(conversation: Conversation) -> bool:
    """Split each user message that has both tool results and other blocks.

    Servers make two turns of such a message, and llama.cpp puts the results last.
    """
    new_holders = {}
    for part in conversation.parts:
        if type(part) is Message and part.result_offset is not None:
            new_holders[part] = build_message("user", [])
            part.result_offset = None
            part.is_changed = True
    if not new_holders:
        return False
    for part in conversation.parts:
        if type(part) is ToolResult and part.holder in new_holders:
            part.holder = new_holders[part.holder]
            part.offset = 0
    conversation.set_parts(conversation.parts)
    return True


def move_result_images(conversation: Conversation) -> bool:
    """Move the images in tool results to a user turn after those results."""
    dialect = conversation.dialect
    is_changed = False
    for exchange in conversation.exchanges:
        results = exchange.list_results()
        images: list[Media] = []
        for result in results:
            images += dialect.replace_images(result, MOVED_IMAGE)
        if not images:
            continue
        message = build_message("user", ABSENT)
        builder = ContentBuilder(message, [])
        builder.add_media(images)
        builder.write_content(dialect.input_text_type)
        index = exchange.client.index(results[-1]) + 1
        if exchange.client[index : index + 1] == [results[-1].holder]:
            index += 1
        exchange.client.insert(index, message)
        is_changed = True
    if is_changed:
        conversation.apply_exchanges()
    return is_changed
