"""Infers the API of a request that has no URL.

A dataset has columns of its own, and Arrow writes null for every absent field. So a
request is Chat Completions unless it has a value that only another API allows.
"""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Raw

from ..core.content import parse_content
from ..core.dialects import DIALECTS, Dialect
from ..core.dialects.messages import TOOL_CHANGE_TYPES
from ..core.records import (
    ABSENT,
    NULL,
    Block,
    Content,
    Fields,
    Item,
    decode_blocks,
    decode_string,
    is_non_empty,
)
from ..request.parsing import ParsedRequest, parse_request
from .fields import get_body_fields, has_item_field

CHAT = DIALECTS["chat"]
RESPONSES = DIALECTS["responses"]

# The top-level fields that detection reads, beside those that a rewrite reads.
DETECTION_FIELDS = ("system", "max_tokens", "options", "keep_alive", "think")

# `thinking` is absent: Mistral's chat API and chat datasets use it too.
_MESSAGES_BLOCK_TYPES = frozenset(
    {"tool_use", "tool_result", "server_tool_use", "redacted_thinking"}
).union(TOOL_CHANGE_TYPES)
_INSTRUCTION_ROLES = ("system", "developer")
_LIST_START = re.compile(rb"\[")
_OLLAMA_VALUE_PATTERNS = {
    "options": re.compile(rb'\{\s*"[a-z]+[a-z_]{3}"|\{\s*\}'),  # not {"A": ...}
    "keep_alive": re.compile(rb'["\d-]'),
    "think": re.compile(rb'true|false|"(low|medium|high)"'),
}


def parse_detected_request(data: bytes, first_guess: Dialect = CHAT) -> ParsedRequest:
    """Parse `data` as the API that its fields indicate.

    Args:
        first_guess: The dialect to scan with first. A wrong one costs another scan,
            and does not change the result.
    """
    request = parse_request(data, first_guess)
    fields = get_body_fields(request.body)
    if fields.get("messages", NULL) == NULL:
        dialect = RESPONSES if "input" in fields else first_guess
    else:
        if first_guess is RESPONSES:
            request = parse_request(data, CHAT)
            fields = get_body_fields(request.body)
        dialect = _detect_messages_dialect(fields)
    return request if dialect is request.dialect else parse_request(data, dialect)


def _detect_messages_dialect(fields: dict[str, Any]) -> Dialect:
    """Choose among the APIs whose conversation is `fields["messages"]`."""
    items = fields["messages"]
    if type(items) is not list or (items and type(items[0]) is list):
        return CHAT
    if _is_ollama_request(fields, items):
        return DIALECTS["ollama"]
    if has_item_field(items, "tool_calls"):
        return CHAT
    if (
        _has_system_prompt_field(fields, items)
        or has_item_field(items, "clear_at")
        or has_item_field(items, "output_config")
        or any(map(_is_messages_block, _iter_blocks(items)))
    ):
        return DIALECTS["messages"]
    return CHAT


def _is_ollama_request(fields: Fields, items: list[Item]) -> bool:
    has_ollama_field = has_item_field(items, "images") or any(
        pattern.match(fields[name])
        for name, pattern in _OLLAMA_VALUE_PATTERNS.items()
        if name in fields
    )
    return has_ollama_field and not any(_iter_blocks(items))


def _has_system_prompt_field(fields: Fields, items: list[Item]) -> bool:
    """Return whether `system` is Anthropic's field, and not a dataset's column."""
    system_prompt = fields.get("system", ABSENT)
    if not is_non_empty(system_prompt):
        return False
    if items and items[0].role in _INSTRUCTION_ROLES and "max_tokens" not in fields:
        return False
    system_texts = list(_iter_texts(system_prompt))
    return bool(system_texts) and not any(
        list(_iter_texts(item.content)) == system_texts
        for item in items
        if item.role in _INSTRUCTION_ROLES
    )


def _iter_texts(content: Content) -> Iterator[str]:
    texts, _ = parse_content(content)
    for text in texts:
        yield decode_string(Raw(b'"%b"' % bytes(text.escaped)))


def _iter_blocks(items: list[Item]) -> Iterator[Block]:
    for item in items:
        content = item.content
        if type(content) is list or (
            type(content) is Raw and _LIST_START.match(content)
        ):
            yield from decode_blocks(content)


def _is_messages_block(block: Block) -> bool:
    return block.type in _MESSAGES_BLOCK_TYPES or is_non_empty(block.source)
