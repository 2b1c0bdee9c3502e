"""`legacy-calls`: turns other kinds of call into function calls, with their results."""

from typing import cast

from msgspec import Raw

from ..dialects.chat import ChatItem
from ..dialects.responses import ResponsesItem
from ..records import (
    ABSENT,
    NULL,
    Fields,
    decode_fields,
    decode_list,
    decode_string,
    encode_json,
    is_list,
    is_non_empty,
)
from .base import RepairResult
from .call_ids import derive_call_id
from .raw_values import encode_raw
from .views import Conversation

_FUNCTION_TYPE = Raw(b'"function"')


def convert_legacy_calls(conversation: Conversation) -> RepairResult | None:
    match conversation.dialect.api:
        case "responses":
            is_changed = _convert_custom_items(conversation)
        case "chat":
            is_changed = _convert_call_types(conversation)
            is_changed |= _convert_function_messages(conversation)
        case "ollama":  # its calls have no type
            is_changed = _convert_function_messages(conversation)
        case _:
            is_changed = False
    return RepairResult([*conversation.items]) if is_changed else None


def _convert_custom_items(conversation: Conversation) -> bool:
    history = conversation.tool_history
    calls = [call for call in history.calls if call.type != "function_call"]
    for call in calls:
        call.type = "function_call"
        call.arguments = _wrap_custom_input(call.input)
        call.input = ABSENT
    results = [each for each in history.results if each.type != "function_call_output"]
    items = conversation.items
    if conversation.context.is_continuation or any(
        each.type == "item_reference" or not (each.type or each.role)
        for each in cast(list[ResponsesItem], items)
    ):
        # The type of an output must match that of its call, which may be stored.
        call_ids = set(conversation.call_ids)
        results = [each for each in results if decode_string(each.call_id) in call_ids]
    for result in results:
        result.type = "function_call_output"
    return bool(calls or results)


def _convert_call_types(conversation: Conversation) -> bool:
    """Convert the elements of `tool_calls` whose `type` is `custom` or is missing."""
    history = conversation.tool_history
    if not any(call.type in (None, "custom") for call in history.calls):
        return False
    is_changed = False
    for item, codes in zip(conversation.items, history.item_codes, strict=True):
        if "C" in codes:
            message = cast(ChatItem, item)
            calls = list(map(decode_fields, decode_list(message.tool_calls)))
            if sum(map(_convert_call_type, calls)):
                message.tool_calls = encode_raw(calls)
                is_changed = True
    return is_changed


def _convert_call_type(call: Fields) -> bool:
    call_type = decode_string(call.get("type"))
    if call_type == "custom" and (custom := decode_fields(call.get("custom"))):
        custom["arguments"] = _wrap_custom_input(custom.pop("input", ABSENT))
        call["function"] = encode_raw(custom)
        del call["custom"]
    elif call_type or "function" not in call:
        return False
    call["type"] = _FUNCTION_TYPE
    return True


def _convert_function_messages(conversation: Conversation) -> bool:
    is_changed = False
    call_count = 0
    call_id = ABSENT  # of the `function_call` that awaits its result
    for item in cast(list[ChatItem], conversation.items):
        if item.role == "function":
            item.role = "tool"
            item.tool_call_id = item.tool_call_id or call_id
            is_changed = True
        elif item.role == "assistant":
            call_id = ABSENT
            if item.function_call is ABSENT or not decode_fields(item.function_call):
                continue
            call_id = encode_raw(derive_call_id("function_call", call_count))
            call_count += 1
            call = {"id": call_id, "type": "function", "function": item.function_call}
            has_calls = is_list(item.tool_calls) and is_non_empty(item.tool_calls)
            calls = decode_list(item.tool_calls) if has_calls else []
            item.tool_calls = encode_raw([*calls, call])
            item.function_call = ABSENT
            is_changed = True
    return is_changed


def _wrap_custom_input(custom_input: Raw) -> Raw:
    """Return `arguments` that hold the free-form `custom_input` of a custom tool."""
    arguments = encode_json({"input": custom_input or NULL})
    return encode_raw(arguments.decode(errors="replace"))
