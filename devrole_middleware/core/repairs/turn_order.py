"""The repairs of adjacent turns. `_` is a blank user turn, `a` a blank assistant turn.

repair          finds     makes
user-first      S A, S    S _ A, S _
assistant-runs  A A       A+A
alternate       both of the above, and
                U U       U+U; for two speakers, U a U
                T U       T a U
                A C       A _ C, because Mistral Nemo drops the text of A+C
"""

import re

from msgspec import Raw, json

from ..builders import ListPatch, MessageBuilder
from ..content import is_appendable
from ..conversation import TurnKind, is_same_speaker
from ..dialects import Dialect
from ..records import (
    DECODE_ERRORS,
    Block,
    Content,
    Item,
    copy_with_fields,
    decode_blocks,
    get_other_fields,
    is_non_empty,
)
from ..runs import find_next_turn
from .base import BLANK_CONTENT, RepairResult
from .exchanges import is_correctly_paired, parse_exchanges
from .views import Conversation

_INSTRUCTION_CODE = re.compile("[SD]")
_find_client_spans = re.compile("[UT]x*U[Ux]*").finditer
_find_model_spans = re.compile("[AC][xRSD]*[AC][ACRxSD]*").finditer
_decode_weight = json.Decoder(float | None, strict=False).decode


def insert_first_user_turn(conversation: Conversation) -> RepairResult | None:
    dialect = conversation.dialect
    items = conversation.items
    if conversation.context.is_continuation:
        return None
    index = find_next_turn(conversation.role_sequence, -1)
    if index == len(items):
        role_sequence = _mark_exempt_items(conversation)
        system_prompt = dialect.get_system_prompt(conversation.body)
        has_text = role_sequence.strip("x") or is_non_empty(system_prompt)
        if not (has_text and conversation.context.expects_answer):
            return None
        index = len(role_sequence.rstrip("x"))  # `compaction_trigger` must stay last
    elif conversation.role_sequence[index] == "U" and (
        not dialect.nests_results
        or dialect.parse_turn(items, index).kind is TurnKind.USER
    ):
        return None
    blank_turn = dialect.build_message("user", BLANK_CONTENT)
    return RepairResult([*items[:index], blank_turn, *items[index:]])


def join_assistant_turns(conversation: Conversation) -> RepairResult | None:
    """Join adjacent assistant texts. Under `alternate`, separate those that remain."""
    if not has_adjacent_turns(conversation, "AA", "AC"):
        return None
    dialect = conversation.dialect
    items = conversation.items
    role_sequence = _mark_exempt_items(conversation)
    joiner = _TurnJoiner(conversation)
    for span in _find_model_spans(role_sequence):
        first_index = last_index = -1  # of the texts that are being joined
        has_pending_call = False
        for index in range(*span.span()):
            if role_sequence[index] in "SD":
                last_index = -1
            if role_sequence[index] not in "AC":
                continue
            is_call = bool(dialect.get_tool_call_ids(items[index]))
            if (
                last_index >= 0
                and not is_call
                and "R" not in role_sequence[last_index:index]
                and _can_join(items[last_index], items[index])
            ):
                joiner.join_turns(first_index, index)
            else:
                # Nothing may separate a call from its result.
                needs_blank = conversation.policy.alternate and not has_pending_call
                if last_index >= 0 and needs_blank:
                    blank_turn = dialect.build_message("user", BLANK_CONTENT)
                    joiner.patch.insert_after(last_index, blank_turn)
                first_index = index
            last_index = -1 if is_call else index
            has_pending_call |= is_call
    names = ("assistant-runs",) if joiner.joined_count else ()
    all_names = (*names, "alternate") if joiner.patch.additions else names
    return RepairResult(joiner.build_items(), names=all_names) if all_names else None


def alternate_client_turns(conversation: Conversation) -> RepairResult | None:
    """Join adjacent user turns, and separate those that cannot be joined."""
    if not has_adjacent_turns(conversation, "UU", "TU"):
        return None
    dialect = conversation.dialect
    items = conversation.items
    role_sequence = _mark_exempt_items(conversation)
    joiner = _TurnJoiner(conversation)
    gap_indexes = []  # a blank assistant turn follows each of these
    for span in _find_client_spans(role_sequence):
        first_index = last_index = span.start()
        previous_kind = dialect.parse_turn(items, first_index).kind
        for index in range(first_index + 1, span.end()):
            if role_sequence[index] == "x":
                continue
            kind = dialect.parse_turn(items, index).kind
            if (
                kind is TurnKind.USER
                and previous_kind is not TurnKind.RESULT
                and _can_join(items[last_index], items[index])
            ):
                joiner.join_turns(first_index, index)
            else:
                if kind is TurnKind.USER:
                    gap_indexes.append(last_index)
                first_index = index
            last_index = index
            previous_kind = kind
    if gap_indexes and not is_correctly_paired(conversation):
        # Nothing may separate a call from its result.
        pending_indexes = _find_indexes_before_results(conversation)
        gap_indexes = [index for index in gap_indexes if index not in pending_indexes]
    if not joiner.joined_count and not gap_indexes:
        return None
    # In a training row that uses weights, a blank turn must not be trained on.
    uses_weights = bool(gap_indexes) and any(
        code == "A" and is_non_empty(get_other_fields(item).get("weight"))
        for item, code in zip(items, role_sequence, strict=True)
    )
    for index in gap_indexes:
        blank_turn = dialect.build_message("assistant", BLANK_CONTENT)
        if uses_weights:
            blank_turn = copy_with_fields(blank_turn, {"weight": Raw(b"0")})
        joiner.patch.insert_after(index, blank_turn)
    return RepairResult(joiner.build_items(), joiner.joined_count)


def split_tool_results(conversation: Conversation) -> RepairResult | None:
    """Split each user message that has both tool results and other blocks.

    Servers make two turns of such a message, and llama.cpp puts the results last.
    """
    dialect = conversation.dialect
    if not dialect.nests_results:
        return None
    item_codes = conversation.tool_history.item_codes
    joined_codes = " ".join(item_codes)
    if "TU" not in joined_codes and "UT" not in joined_codes:
        return None
    patch = ListPatch(conversation.items)
    for index, codes in enumerate(item_codes):
        if "T" in codes and "U" in codes:
            item = conversation.items[index]
            blocks = decode_blocks(item.content)
            results = [block for block in blocks if block.type == "tool_result"]
            others = [block for block in blocks if block.type != "tool_result"]
            patch.slots[index], user_turn = split_user_message(
                dialect, item, results, others
            )
            patch.insert_after(index, user_turn)
    return RepairResult(patch.apply_changes())


def split_user_message(
    dialect: Dialect, item: Item, results: list[Block], content: Content
) -> tuple[Item | None, Item]:
    """Return a message of `results`, and one of `content` with the fields of `item`."""
    user_turn = dialect.build_message("user", content)
    user_turn = copy_with_fields(user_turn, get_other_fields(item))
    return dialect.build_message("user", results) if results else None, user_turn


class _TurnJoiner:
    def __init__(self, conversation: Conversation) -> None:
        self.patch = ListPatch(conversation.items)
        self.joined_count = 0
        self._conversation = conversation
        self._builders: dict[int, MessageBuilder] = {}

    def join_turns(self, first_index: int, index: int) -> None:
        """Append the turn at `index` to the one at `first_index`."""
        items = self._conversation.items
        if first_index not in self._builders:
            item = items[first_index]
            builder = MessageBuilder(self._conversation.dialect, item, [item.content])
            self._builders[first_index] = builder
        self._builders[first_index].merge_message(items[index])
        self.patch.slots[index] = None
        self.joined_count += 1

    def build_items(self) -> list[Item]:
        for index, builder in self._builders.items():
            self.patch.slots[index] = builder.build_message()
        return self.patch.apply_changes()


def _find_indexes_before_results(conversation: Conversation) -> set[int]:
    """Return the indexes of the client's items between calls and their last result."""
    item_codes = conversation.tool_history.item_codes
    indexes: set[int] = set()
    for exchange in parse_exchanges(conversation):
        start = exchange.client_indexes.start
        result_indexes = [i for i in exchange.client_indexes if "T" in item_codes[i]]
        indexes.update(range(start, max(result_indexes, default=start)))
    return indexes


def has_adjacent_turns(conversation: Conversation, *pairs: str) -> bool:
    """Search for `pairs` of codes, far faster than the span patterns can."""
    codes = conversation.role_sequence
    for code in "xRSD":
        codes = codes.replace(code, "")
    return any(pair in codes for pair in pairs)


def _mark_exempt_items(conversation: Conversation) -> str:
    """Return the role sequence with the code x for each exempt instruction."""

    def get_code(match: re.Match[str]) -> str:
        item = conversation.items[match.start()]
        return match[0] if conversation.dialect.parse_instruction(item, 0) else "x"

    return _INSTRUCTION_CODE.sub(get_code, conversation.role_sequence)


def _can_join(first: Item, second: Item) -> bool:
    return (
        is_same_speaker(first, second)
        and is_appendable(first.content)
        and is_appendable(second.content)
        and (first.role != "assistant" or _get_weight(first) == _get_weight(second))
    )


def _get_weight(item: Item) -> float | bytes:
    """Return the training weight of an assistant turn, which defaults to 1."""
    value = get_other_fields(item).get("weight")
    try:
        weight = _decode_weight(value) if value else None
    except DECODE_ERRORS:
        return bytes(value or b"")
    return 1 if weight is None else weight
