"""The repairs of the reasoning that a client replays, and of its effort level."""

from collections.abc import Set

from ..body.records import Block, decode_blocks
from ..body.values import (
    ABSENT,
    String,
    decode_fields,
    decode_string,
    get_string,
    is_blank,
    is_non_empty,
    join_paragraphs,
)
from ..conversation.content import has_text, parse_content
from ..conversation.exchanges import Conversation, Exchange
from ..conversation.model import (
    BLANK_CONTENT,
    REASONING,
    Message,
    Part,
    is_assistant_text,
)
from ..policy import EFFORT_LEVELS

_THINKING_TYPES = frozenset({"thinking", "reasoning"})
_ENCRYPTED_TYPES = frozenset({"redacted_thinking"})


def move_reasoning(conversation: Conversation) -> bool:
    """Move each turn's reasoning into the field that the backend reads."""
    field_names = _list_reasoning_fields(conversation)
    is_changed = False
    for part in conversation.parts:
        if part.kind is REASONING:
            is_changed |= conversation.dialect.complete_reasoning(part)
        elif field_names and _is_assistant_message(part):
            is_changed |= _move_to_first_field(part, field_names)
    return is_changed


def add_missing_reasoning(conversation: Conversation) -> bool:
    """Give blank reasoning to each message that has calls but no reasoning."""
    field_names = _list_reasoning_fields(conversation)
    if not conversation.dialect.may_require_reasoning:
        return False
    if "unsupported-reasoning" in conversation.policy.repairs:
        return False
    is_changed = False
    for part in conversation.parts:
        if part.calls and not is_non_empty(getattr(part.record, field_names[0])):
            _move_to_first_field(part, field_names)
            if not is_non_empty(getattr(part.record, field_names[0])):
                # Kimi rejects an empty string.
                part.update_fields(**{field_names[0]: BLANK_CONTENT})
            is_changed = True
    return is_changed


def remove_encrypted_reasoning(conversation: Conversation) -> bool:
    """Remove the reasoning that only its own provider can decrypt."""
    is_changed = False
    for part in conversation.parts:
        if part.kind is REASONING:
            is_changed |= conversation.dialect.remove_encrypted_content(part)
        elif _is_assistant_message(part) and _remove_blocks(part, _ENCRYPTED_TYPES):
            is_changed = True
    return is_changed


def remove_reasoning(conversation: Conversation) -> bool:
    """Remove all reasoning, unless the conversation has nothing else."""
    parts = [part for part in conversation.parts if part.kind is not REASONING]
    is_changed = 0 < len(parts) < len(conversation.parts)
    if is_changed:
        conversation.set_parts(parts)
    for part in parts:
        if not _is_assistant_message(part):
            continue
        if _remove_blocks(part, _THINKING_TYPES | _ENCRYPTED_TYPES):
            is_changed = True
        for name in conversation.dialect.reasoning_fields:
            if getattr(part.record, name) is not ABSENT:
                part.update_fields(**{name: ABSENT})
                is_changed = True
    return is_changed


def move_call_text_to_reasoning(conversation: Conversation) -> bool:
    """Where a turn with calls has both reasoning and text, move the text into it."""
    field_names = _list_reasoning_fields(conversation)
    is_changed = False
    has_moved_messages = False
    for exchange in conversation.exchanges:
        for part in exchange.model:
            if part.calls and has_text(part.content):
                is_changed |= _move_text_within_message(part, field_names)
        if exchange.calls and exchange.client:
            has_moved_messages |= _move_text_to_reasoning_item(exchange)
    if has_moved_messages:
        conversation.apply_exchanges()
    return is_changed or has_moved_messages


def _move_text_within_message(message: Part, field_names: tuple[str, ...]) -> bool:
    """Append the text of `message` to its reasoning field, or its thinking block."""
    texts, blocks = parse_content(message.content)
    strings = [text.string for text in texts]
    for name in field_names:
        reasoning = get_string(getattr(message.record, name))
        if reasoning and not is_blank(reasoning):
            message.update_fields(**{name: join_paragraphs([reasoning, *strings])})
            message.set_content(blocks or "")
            return True
    for index, block in enumerate(() if field_names else blocks):
        reasoning = get_string(block.thinking) if block.type == "thinking" else None
        if reasoning and not is_blank(reasoning):
            blocks[index] = block.__replace__(
                thinking=join_paragraphs([reasoning, *strings])
            )
            message.set_content(blocks)
            return True
    return False


def _move_text_to_reasoning_item(exchange: Exchange) -> bool:
    """Append the text messages of the model's turn to a reasoning item before them."""
    reasoning = None
    strings: list[String] = []
    kept_parts = []
    for part in exchange.model:
        if reasoning and is_assistant_text(part):
            texts, other_blocks = parse_content(part.content)
            if not other_blocks:
                strings += [text.string for text in texts]
                continue
        elif not reasoning and part.kind is REASONING and decode_blocks(part.content):
            reasoning = part
        kept_parts.append(part)
    if reasoning and strings:
        *blocks, last_block = decode_blocks(reasoning.content)
        string = join_paragraphs([get_string(last_block.text) or "", *strings])
        reasoning.set_content([*blocks, last_block.__replace__(text=string)])
    is_changed = len(kept_parts) < len(exchange.model)
    exchange.model = kept_parts
    return is_changed


def _list_reasoning_fields(conversation: Conversation) -> tuple[str, ...]:
    """List a message's fields for reasoning, with the backend's own first."""
    dialect = conversation.dialect
    if (
        dialect.may_require_reasoning
        and "reasoning-rename" in conversation.policy.repairs
    ):
        return dialect.reasoning_fields[::-1]
    return dialect.reasoning_fields


def _is_assistant_message(part: Part) -> bool:
    return type(part) is Message and part.role == "assistant"


def _move_to_first_field(message: Part, field_names: tuple[str, ...]) -> bool:
    """Move the thinking blocks and `field_names` of `message` to the first field."""
    blocks = _remove_blocks(message, _THINKING_TYPES)
    strings = []
    for block in blocks:
        # `thinking` is a list of text blocks in Mistral's API.
        texts, _ = parse_content(
            block.text if block.thinking is ABSENT else block.thinking
        )
        strings += [text.string for text in texts]
    for name in field_names[1:]:
        string = get_string(getattr(message.record, name))
        if string:
            strings.append(string)
            message.update_fields(**{name: ABSENT})
    if strings:
        # Gateways send the same text in more than one field.
        own_string = getattr(message.record, field_names[0])
        unique_strings = dict.fromkeys(
            decode_string(string) for string in [own_string, *strings]
        )
        message.update_fields(**{field_names[0]: join_paragraphs(list(unique_strings))})
    return bool(blocks or strings)


def _remove_blocks(message: Part, block_types: Set[str]) -> list[Block]:
    """Remove the blocks of `block_types` from `message`, and return them."""
    blocks = decode_blocks(message.content)
    removed_blocks = [block for block in blocks if block.type in block_types]
    if removed_blocks:
        kept_blocks = [block for block in blocks if block.type not in block_types]
        message.set_content(kept_blocks or "")
    return removed_blocks


def repair_effort_level(conversation: Conversation) -> bool:
    """Replace an effort level that the backend rejects with the nearest one."""
    body = conversation.body
    accepted_levels = conversation.policy.effort_levels
    is_changed = False
    for field, *path in conversation.dialect.effort_paths:
        value = getattr(body, field)
        fields = decode_fields(value) if path else {}
        level = decode_string(fields.pop(path[0], ABSENT) if path else value)
        if level in accepted_levels or level not in EFFORT_LEVELS:
            continue
        nearest_levels = sort_by_distance(accepted_levels, level)
        if not path:
            setattr(body, field, nearest_levels[0] if nearest_levels else ABSENT)
        elif nearest_levels:
            setattr(body, field, fields | {path[0]: nearest_levels[0]})
        else:
            setattr(body, field, fields)
        is_changed = True
    return is_changed


def sort_by_distance(levels: Set[str], requested_level: str) -> list[str]:
    """Sort `levels` by distance from `requested_level`; on a tie, higher first.

    `none` is last, because it turns reasoning off.
    """
    requested_rank = EFFORT_LEVELS.index(requested_level)

    def get_sort_key(level: str) -> tuple[bool, int, int]:
        rank = EFFORT_LEVELS.index(level)
        return level == "none", abs(rank - requested_rank), -rank

    return sorted(levels, key=get_sort_key)
