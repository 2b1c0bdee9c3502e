"""The repairs of tool calls: their type, arguments and id, and the text beside them."""

import re
from base64 import b32encode
from collections.abc import Callable, Set
from hashlib import blake2b

from msgspec import json

from ..body.values import (
    DECODE_ERRORS,
    decode_string,
    format_json,
    get_json_type,
    is_encoded_object,
    parse_json_like,
)
from ..conversation.content import (
    Text,
    enclose_in_tags,
    has_text,
    join_contents,
    parse_content,
)
from ..conversation.exchanges import Conversation, Exchange
from ..conversation.model import (
    BLANK_CONTENT,
    MAX_COPIED_LENGTH,
    OTHER,
    Message,
    Part,
    ToolCall,
    ToolResult,
    build_call_message,
    build_message,
    is_assistant_text,
    is_empty_message,
)

RAW_ARGUMENTS_KEY = "_raw"

_MAX_ENCODING_DEPTH = 4
_PARSE_ERRORS = (*DECODE_ERRORS, RecursionError, UnicodeEncodeError)
_match_short_id = re.compile("[0-9A-Za-z]{9}").fullmatch
_parse_string = json.Decoder(str).decode


def convert_legacy_calls(conversation: Conversation) -> bool:
    """Turn custom, untyped and `function_call` calls into function calls."""
    is_changed = conversation.dialect.convert_function_messages(
        conversation.parts, _derive_legacy_id
    )
    if is_changed:
        conversation.set_parts(conversation.parts)
    for call in conversation.calls:
        if call.tool_type != "function":
            is_changed |= _convert_call(call)
    custom_results = [
        part
        for part in conversation.parts
        if type(part) is ToolResult and part.tool_type == "custom"
    ]
    if custom_results:
        is_changed |= _convert_custom_results(conversation, custom_results)
    if is_changed:
        _mark_changed_messages(conversation)
    return is_changed


def _derive_legacy_id(index: int) -> str:
    return _derive_call_id("function_call", index)


def _mark_changed_messages(conversation: Conversation) -> None:
    """Mark each message that has a changed call, so that it is written again."""
    for part in conversation.parts:
        for call in part.calls:
            part.is_changed |= call.is_changed


def _convert_call(call: ToolCall) -> bool:
    if call.tool_type == "built-in":
        return False
    if call.tool_type == "custom":
        call.arguments = f'{{"input":{format_json(call.arguments)}}}'
    call.tool_type = "function"
    call.is_changed = True
    return True


def _convert_custom_results(
    conversation: Conversation, results: list[ToolResult]
) -> bool:
    """Convert `results`, less those whose type must match that of a stored call."""
    has_reference = any(
        part.kind is OTHER and part.opaque_call_ids for part in conversation.parts
    )
    if conversation.context.is_continuation or has_reference:
        call_ids = {decode_string(call.id) for call in conversation.calls}
        results = [
            result for result in results if decode_string(result.call_id) in call_ids
        ]
    for result in results:
        result.tool_type = "function"
        result.is_changed = True
    return bool(results)


def repair_arguments(conversation: Conversation) -> bool:
    """Make the arguments of each call a JSON object."""
    argument_types = conversation.dialect.argument_types
    is_encoded = argument_types[0] is str
    is_changed = False
    for call in conversation.calls:
        if is_encoded and is_encoded_object(call.arguments):
            continue
        if dict in argument_types and get_json_type(call.arguments) is dict:
            continue
        if call.tool_type == "function" or call.tool_type == "legacy":
            text = _convert_to_object(format_json(call.arguments))
            call.arguments = (
                text if is_encoded else parse_json_like(text, call.arguments)
            )
            call.is_changed = is_changed = True
    if is_changed:
        _mark_changed_messages(conversation)
    return is_changed


def _convert_to_object(text: str) -> str:
    """Return the JSON object in `text`, which may be encoded as a string many times."""
    for _ in range(_MAX_ENCODING_DEPTH):
        try:
            text = _parse_string(text)
        except _PARSE_ERRORS:
            break
    if text.strip() in ("", "null"):
        return "{}"
    if is_encoded_object(text):
        return text.strip()
    return format_json({RAW_ARGUMENTS_KEY: text})


def make_call_ids_unique(conversation: Conversation) -> bool:
    """Replace each call id that is missing, or that an earlier call has."""
    return _replace_call_ids(conversation, bool)


def shorten_call_ids(conversation: Conversation) -> bool:
    """Replace each call id that is repeated, or is not nine alphanumerics."""
    return _replace_call_ids(conversation, _match_short_id)


def _replace_call_ids(
    conversation: Conversation, is_valid: Callable[[str], object]
) -> bool:
    used_ids: set[str] = set()
    is_changed = False
    for index, call in enumerate(conversation.calls):
        call_id = decode_string(call.id)
        is_costly = len(call_id) > MAX_COPIED_LENGTH and len(call.results) > 1
        if call_id in used_ids or is_costly or not is_valid(call_id):
            call_id = _derive_call_id(call_id, index, used_ids)
            call.set_id(call_id)
            is_changed = True
        used_ids.add(call_id)
        for result in call.results:
            is_changed |= _copy_call_id(call, result)
    for exchange in conversation.irregular_exchanges:
        for call, result in exchange.late_results:
            is_changed |= _copy_call_id(call, result)
    if is_changed:
        _mark_changed_messages(conversation)
        conversation.set_parts(conversation.parts)  # the new ids may leave orphans
    return is_changed


def _copy_call_id(call: ToolCall, result: ToolResult) -> bool:
    if result.call_id == call.id or decode_string(result.call_id) == decode_string(
        call.id
    ):
        return False
    result.call_id = call.id
    result.is_changed = True
    return True


def _derive_call_id(
    original_id: str, index: int, used_ids: Set[str] = frozenset()
) -> str:
    """Derive nine alphanumerics from a call's `original_id` and its `index`.

    They depend on nothing later in the conversation, so every request gets the same.
    """
    digest = f"{index} {original_id}".encode()
    while True:
        digest = blake2b(digest, digest_size=10).digest()
        call_id = b32encode(digest)[:9].decode()
        if call_id not in used_ids:
            return call_id


def move_call_text_to_results(conversation: Conversation) -> bool:
    """Move the text beside a turn's calls to the start of their first result."""
    dialect = conversation.dialect
    is_changed = False
    for exchange in conversation.exchanges:
        paired_results = {result for call in exchange.calls for result in call.results}
        result = next(
            (part for part in exchange.client if part in paired_results), None
        )
        if result is None or not dialect.accepts_note(result):
            continue
        # Under `alternate`, an adjacent text would need a blank turn after it.
        includes_adjacent = _has_call_items(exchange) or conversation.policy.alternate
        texts: list[Text] = []
        model = []
        for part in exchange.model:
            is_adjacent = includes_adjacent and is_assistant_text(part)
            if (part.calls or is_adjacent) and has_text(part.content):
                part_texts, other_blocks = parse_content(part.content)
                texts += [Text(text.string) for text in part_texts]
                part.set_content(other_blocks or "")
                if is_empty_message(part):
                    continue
            model.append(part)
        if texts:
            exchange.model = model
            contents = [enclose_in_tags(texts, "assistant_text"), result.content]
            result.set_content(join_contents(contents, dialect.input_text_type))
            is_changed = True
    if is_changed:
        conversation.apply_exchanges()
    return is_changed


def split_call_text(conversation: Conversation) -> bool:
    """Give the text beside a turn's calls a turn of its own, before the first call."""
    is_changed = False
    for exchange in conversation.exchanges:
        if not exchange.calls:
            continue
        first_index = next(
            index for index, part in enumerate(exchange.model) if part.calls
        )
        parts = exchange.model[first_index:]
        if _has_call_items(exchange):
            new_parts = _separate_text_items(exchange, first_index)
        else:
            new_parts = _separate_message_texts(parts)
        if new_parts:
            exchange.model[first_index:] = new_parts
            is_changed = True
    if is_changed:
        conversation.apply_exchanges()
    return is_changed


def _has_call_items(exchange: Exchange) -> bool:
    """Return whether each call is an item, which servers merge with adjacent text."""
    return exchange.calls[0].index is not None


def _separate_message_texts(parts: list[Part]) -> list[Part]:
    """Return `parts` with the texts of their calls first; none if there are none."""
    text_parts: list[Part] = []
    other_parts: list[Part] = []
    for part in parts:
        if type(part) is Message and part.calls and has_text(part.content):
            other_parts.append(build_call_message(part, part.calls))
            part.calls = ()
            part.is_changed = True
            text_parts.append(part)
        else:
            other_parts.append(part)
    return text_parts + other_parts if text_parts else []


def _separate_text_items(exchange: Exchange, first_index: int) -> list[Part]:
    """Reorder the parts from `first_index`: texts, a blank user turn, the rest."""
    end = len(exchange.model)
    if not exchange.client:  # text that ends the conversation is a prefill
        while not exchange.model[end - 1].calls:
            end -= 1
    messages = {part for part in exchange.model[:end] if is_assistant_text(part)}
    if not any(has_text(message.content) for message in messages):
        return []
    parts = exchange.model[first_index:]
    return [
        *(part for part in parts if part in messages),
        build_message("user", BLANK_CONTENT),
        *(part for part in parts if part not in messages),
    ]
