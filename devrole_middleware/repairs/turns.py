"""The repairs of the order of turns. `_` is a blank user turn, `a` a blank assistant's.

repair          finds     makes
user-first      S A, S    S _ A, S _
empty-turns     U A U     U U, if A is empty
empty-system    S U       U, if S is blank
assistant-runs  A A       A+A
alternate       U U       U+U; for two speakers, U a U
                T U       T a U
                A C       A _ C, because Mistral Nemo drops the text of A+C
"""

from msgspec import json

from ..body.values import (
    ABSENT,
    DECODE_ERRORS,
    Value,
    format_json,
    is_non_empty,
    is_null,
)
from ..conversation.content import has_text, is_appendable, is_readable, parse_content
from ..conversation.exchanges import Conversation
from ..conversation.model import (
    ASSISTANT,
    BLANK_CONTENT,
    CLIENT_KINDS,
    EXEMPT,
    INSTRUCTION,
    NON_TURN_KINDS,
    OTHER,
    REASONING,
    USER,
    ContentBuilder,
    Kind,
    Part,
    build_message,
    is_empty_message,
    is_same_speaker,
)

_parse_weight = json.Decoder(float | None, strict=False).decode


def insert_first_user_turn(conversation: Conversation) -> bool:
    """Insert a blank user turn unless the first turn is the user's."""
    if conversation.context.is_continuation:
        return False
    parts = conversation.parts
    index = 0
    while index < len(parts) and parts[index].kind in NON_TURN_KINDS:
        index += 1
    if index == len(parts):
        # An exempt item such as `compaction_trigger` must stay last.
        while index > 0 and conversation.is_exempt(parts[index - 1]):
            index -= 1
        system_prompt = conversation.dialect.get_system_prompt(conversation.body)
        has_instructions = index > 0 or is_non_empty(system_prompt)
        if not (has_instructions and conversation.context.expects_answer):
            return False
    elif parts[index].kind is USER:
        return False
    blank_turn = build_message("user", BLANK_CONTENT)
    conversation.set_parts([*parts[:index], blank_turn, *parts[index:]])
    return True


def remove_empty_turns(conversation: Conversation) -> bool:
    """Remove each assistant turn that has no text, call or reasoning."""
    parts = []
    previous_kind = None
    for part in conversation.parts:
        is_empty = is_empty_message(part) and previous_kind not in (REASONING, OTHER)
        if is_empty and part is conversation.parts[-1]:
            # Otherwise the server would continue the user's turn.
            is_empty = conversation.dialect.cancel_prefill(conversation.body)
        if not is_empty:
            parts.append(part)
        if part.kind is not EXEMPT:
            previous_kind = part.kind
    if len(parts) == len(conversation.parts):
        return False
    # APIs reject an empty conversation.
    conversation.set_parts(parts or [build_message("user", BLANK_CONTENT)])
    return True


def remove_empty_instructions(conversation: Conversation) -> bool:
    """Remove each system or developer message, and a system field, that is blank."""
    dialect = conversation.dialect
    system_prompt = dialect.get_system_prompt(conversation.body)
    is_changed = not is_null(system_prompt) and _is_blank_content(system_prompt)
    if is_changed:
        dialect.set_system_prompt(conversation.body, ABSENT)
    parts = []
    for part in conversation.parts:
        is_blank = part.kind is INSTRUCTION and _is_blank_content(part.content)
        if not is_blank or any(
            is_non_empty(value) for value in part.get_fields().values()
        ):
            parts.append(part)
    if len(parts) == len(conversation.parts):
        return is_changed
    # APIs reject an empty conversation.
    conversation.set_parts(parts or [build_message("user", BLANK_CONTENT)])
    return True


def _is_blank_content(content: Value) -> bool:
    _, other_blocks = parse_content(content)
    return is_readable(content) and not other_blocks and not has_text(content)


def join_assistant_turns(conversation: Conversation) -> bool:
    """Join adjacent assistant texts."""
    return _join_adjacent_turns(conversation, ASSISTANT) > 0


def join_user_turns(conversation: Conversation) -> bool:
    """Join adjacent user turns."""
    joined_count = _join_adjacent_turns(conversation, USER)
    conversation.changes.merged_count += joined_count
    return joined_count > 0


def _join_adjacent_turns(conversation: Conversation, kind: Kind) -> int:
    """Join each turn of `kind` to its predecessor if possible, and count those."""
    builders: dict[Part, ContentBuilder] = {}  # by each turn that they have taken
    previous = None
    for part in conversation.parts:
        if part.kind is not kind:
            if previous is not None and not _is_exempt(conversation, part):
                previous = None
            continue
        if previous is not None and _can_join(previous, part):
            builder = builders.get(previous) or ContentBuilder(
                previous, [previous.content]
            )
            builder.merge_part(part)
            builders[part] = builder
        previous = part
    if not builders:
        return 0
    for builder in {builder.part: builder for builder in builders.values()}.values():
        builder.write_content(conversation.dialect.get_text_type(builder.part))
    conversation.set_parts(
        [part for part in conversation.parts if part not in builders]
    )
    return len(builders)


def _is_exempt(conversation: Conversation, part: Part) -> bool:
    return part.kind is EXEMPT or (
        part.kind is INSTRUCTION and conversation.is_exempt(part)
    )


def _can_join(first: Part, second: Part) -> bool:
    for part in (first, second):
        if part.calls or part.opaque_call_ids or not is_appendable(part.content):
            return False
    if first.kind is ASSISTANT and _get_weight(first) != _get_weight(second):
        return False
    return is_same_speaker(first, second)


def _get_weight(part: Part) -> float | str:
    """Return the training weight of an assistant turn, which defaults to 1."""
    text = format_json(part.get_fields().get("weight"))
    try:
        weight = _parse_weight(text)
    except DECODE_ERRORS:
        return text
    return 1 if weight is None else weight


def separate_assistant_turns(conversation: Conversation) -> bool:
    """Insert a blank user turn between an assistant text and an assistant turn."""
    texts_before_gap = set()
    text = None
    has_pending_call = False  # nothing may separate a call from its result
    for part in conversation.parts:
        if part.kind is ASSISTANT:
            if text is not None:
                texts_before_gap.add(text)
            if part.calls or part.opaque_call_ids:
                has_pending_call = True
            text = None if has_pending_call else part
        elif part.kind in CLIENT_KINDS:
            text = None
            has_pending_call = False
        elif part.kind is INSTRUCTION and not conversation.is_exempt(part):
            text = None
    return _insert_blank_turns(conversation, texts_before_gap, "user")


def separate_client_turns(conversation: Conversation) -> bool:
    """Insert a blank assistant turn between a user turn or a result and a user turn."""
    turns_before_gap = set()
    previous = None
    for part in conversation.parts:
        if part.kind in CLIENT_KINDS:
            if previous is not None and part.kind is USER:
                turns_before_gap.add(previous)
            previous = part
        elif previous is not None and not _is_exempt(conversation, part):
            previous = None
    if not turns_before_gap:
        return False
    for exchange in conversation.irregular_exchanges:
        results = exchange.list_results()
        if exchange.calls and results:  # nothing may separate a call from its result
            end = exchange.client.index(results[-1])
            turns_before_gap.difference_update(exchange.client[:end])
    return _insert_blank_turns(conversation, turns_before_gap, "assistant")


def _insert_blank_turns(
    conversation: Conversation, turns: set[Part], role: str
) -> bool:
    """Insert a blank turn of `role` after each of `turns`."""
    if not turns:
        return False
    # In a training row that uses weights, a blank answer must not be trained on.
    is_masked = role == "assistant" and any(
        part.kind is ASSISTANT and is_non_empty(part.get_fields().get("weight"))
        for part in conversation.parts
    )
    parts = []
    for part in conversation.parts:
        parts.append(part)
        if part in turns:
            parts.append(
                build_message(role, BLANK_CONTENT, {"weight": 0} if is_masked else None)
            )
    conversation.set_parts(parts)
    return True
