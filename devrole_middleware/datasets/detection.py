"""Infers the API of a request that has no URL.

A dataset has columns of its own, and Arrow writes null for every absent field. So a
request is Chat Completions unless it has a value that only another API allows.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..apis import DIALECTS, Dialect
from ..apis.messages import TOOL_CHANGE_TYPES
from ..body.records import Block, Item, decode_blocks, get_fields, has_field
from ..body.values import (
    Fields,
    Value,
    decode_boolean,
    decode_fields,
    decode_string,
    get_json_type,
    is_non_empty,
    is_null,
)
from ..conversation.content import parse_content
from ..conversation.model import INSTRUCTION_ROLES
from ..request import ParsedRequest, parse_request

CHAT = DIALECTS["chat"]
RESPONSES = DIALECTS["responses"]

# The top-level fields that detection reads, beside those that a rewrite reads.
DETECTION_FIELDS = ("system", "max_tokens", "options", "keep_alive", "think")

# `thinking` is absent: Mistral's chat API and chat datasets use it too.
_MESSAGES_BLOCK_TYPES = frozenset(
    {"tool_use", "tool_result", "server_tool_use", "redacted_thinking"}
).union(TOOL_CHANGE_TYPES)
_match_option_name = re.compile("[a-z]+[a-z_]{3}").fullmatch  # not the A of a quiz


def parse_detected_request(
    data: bytes | Mapping[str, Any], first_guess: Dialect = CHAT
) -> ParsedRequest:
    """Parse `data` as the API that its fields indicate.

    Args:
        first_guess: The dialect to scan with first. A wrong one costs another scan,
            and does not change the result.
    """
    request = parse_request(data, first_guess)
    fields = get_request_fields(request)
    if is_null(fields.get("messages")):
        dialect = RESPONSES if "input" in fields else first_guess
    else:
        if first_guess is RESPONSES:
            request = parse_request(data, CHAT)
            fields = get_request_fields(request)
        dialect = _detect_messages_dialect(fields)
    return request if dialect is request.dialect else parse_request(data, dialect)


def get_request_fields(request: ParsedRequest) -> Fields:
    """Return the top-level fields of `request`, with its conversation as records."""
    if isinstance(request.data, bytes):
        return get_fields(request.body)
    return {**request.data, **get_fields(request.body)}


def _detect_messages_dialect(fields: Fields) -> Dialect:
    """Choose among the APIs whose conversation is `fields["messages"]`."""
    items = fields["messages"]
    if type(items) is not list or (items and type(items[0]) is list):
        return CHAT
    has_ollama_field = has_field(items, "images") or _has_ollama_option(fields)
    if has_ollama_field and not any(_iter_blocks(items)):
        return DIALECTS["ollama"]
    if has_field(items, "tool_calls"):
        return CHAT
    if (
        _has_system_prompt_field(fields, items)
        or has_field(items, "clear_at")
        or has_field(items, "output_config")
        or any(_is_messages_block(block) for block in _iter_blocks(items))
    ):
        return DIALECTS["messages"]
    return CHAT


def _has_ollama_option(fields: Fields) -> bool:
    """Return whether `options`, `keep_alive` or `think` has Ollama's format."""
    if get_json_type(fields.get("options")) is dict:
        first_name = next(iter(decode_fields(fields["options"])), "none")
        if _match_option_name(str(first_name)):
            return True
    keep_alive = fields.get("keep_alive")
    if (
        get_json_type(keep_alive) in (str, object)
        and decode_boolean(keep_alive) is None
    ):
        return True
    think = fields.get("think")
    return decode_boolean(think) is not None or decode_string(think) in (
        "low",
        "medium",
        "high",
    )


def _has_system_prompt_field(fields: Fields, items: list[Item]) -> bool:
    """Return whether `system` is Anthropic's field, and not a dataset's column."""
    system_texts = _list_texts(fields.get("system"))
    if not system_texts:
        return False
    if items and items[0].role in INSTRUCTION_ROLES and "max_tokens" not in fields:
        return False
    return not any(
        _list_texts(item.content) == system_texts
        for item in items
        if item.role in INSTRUCTION_ROLES
    )


def _list_texts(content: Value) -> list[str]:
    texts, _ = parse_content(content)
    return [decode_string(text.string) for text in texts]


def _iter_blocks(items: list[Item]) -> Iterator[Block]:
    for item in items:
        yield from decode_blocks(item.content)


def _is_messages_block(block: Block) -> bool:
    return block.type in _MESSAGES_BLOCK_TYPES or is_non_empty(block.source)
