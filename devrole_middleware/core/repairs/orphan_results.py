"""`orphan-results`: turns a result whose call is not in the request into user text."""

import re
from collections.abc import Set
from itertools import islice

from msgspec import Raw

from ..builders import ListPatch, MessageBuilder
from ..content import (
    EscapedText,
    append_media,
    format_note,
    join_contents,
    merge_texts,
    parse_content,
    split_note_template,
)
from ..conversation import TurnKind
from ..dialects import Dialect
from ..dialects.ollama import get_images
from ..records import (
    NULL,
    Block,
    Content,
    Item,
    decode_blocks,
    decode_string,
    encode_json,
)
from .base import RepairResult
from .exchanges import is_correctly_paired
from .raw_values import to_readable_content
from .tool_formats import Record
from .turn_order import split_user_message
from .views import Conversation

_RESULT_TEMPLATE = split_note_template("<tool_result>\n{text}\n</tool_result>")


def convert_orphan_results(conversation: Conversation) -> RepairResult | None:
    history = conversation.tool_history
    if conversation.context.is_continuation or not history.results:
        return None
    if is_correctly_paired(conversation):
        return None
    results = iter(history.results)
    call_ids: set[str] = set()
    orphans = []
    for item, codes in zip(conversation.items, history.item_codes, strict=True):
        if codes[0] in "ACR":
            call_ids.update(conversation.dialect.get_tool_call_ids(item))
        for result in islice(results, codes.count("T")):
            call_id = decode_string(conversation.tool_format.get_result_id(result))
            if _is_orphan(call_id, call_ids):
                orphans.append(result)
    return convert_results_to_text(conversation, orphans) if orphans else None


def convert_results_to_text(
    conversation: Conversation, results: list[Record]
) -> RepairResult:
    """Turn `results` into user text, which follows the other results beside them."""
    dialect = conversation.dialect
    items = conversation.items
    record_ids = set(map(id, results))
    patch = ListPatch(items)
    user_turns: list[Item] = []  # made from the current run of results
    last_result_index = -1
    for index, code in enumerate(conversation.role_sequence):
        if code in "SDx":
            continue
        if split := _split_results(conversation, items[index], record_ids):
            patch.slots[index], user_turn = split
            user_turns.append(user_turn)
            last_result_index = index
        elif not user_turns:
            continue
        elif code in "UT" and dialect.parse_turn(items, index).kind is TurnKind.RESULT:
            last_result_index = index
        else:
            patch.additions[last_result_index] = user_turns
            user_turns = []
    if user_turns:
        patch.additions[last_result_index] = user_turns
    return RepairResult(patch.apply_changes())


def _split_results(
    conversation: Conversation, item: Item, record_ids: Set[int]
) -> tuple[Item | None, Item] | None:
    """Return `item` less the results in `record_ids`, and a user turn made of them."""
    dialect = conversation.dialect
    if dialect.nests_results:
        return _split_result_blocks(dialect, item, record_ids)
    if id(item) not in record_ids:
        return None
    content = _to_user_content(dialect, conversation.tool_format.get_output(item))
    user_turn = dialect.build_message("user", content)
    if not dialect.supports_content_blocks and (images := get_images(item)):
        builder = MessageBuilder(dialect, user_turn, [user_turn.content])
        builder.add_media(images)
        user_turn = builder.build_message()
    return None, user_turn


def _split_result_blocks(
    dialect: Dialect, item: Item, record_ids: Set[int]
) -> tuple[Item | None, Item] | None:
    blocks = decode_blocks(item.content)
    if record_ids.isdisjoint(map(id, blocks)):
        return None
    results: list[Block] = []
    user_parts: list[Content] = []
    for block in blocks:
        if block.type != "tool_result":
            user_parts.append([block])
        elif id(block) in record_ids:
            user_parts.append(_to_user_content(dialect, block.content or NULL))
        else:
            results.append(block)
    return split_user_message(dialect, item, results, join_contents(user_parts, "text"))


def _is_orphan(call_id: str, call_ids: Set[str]) -> bool:
    """An empty string in `call_ids` stands for a call whose id is unknown."""
    if not call_id:
        return not call_ids
    return call_id not in call_ids and "" not in call_ids


def _to_user_content(dialect: Dialect, result: Content) -> Content:
    texts, media = parse_content(to_readable_content(result))
    text = merge_texts(texts)
    text.escaped = escape_closing_tags(text.escaped, "tool_result")
    text_type = dialect.get_text_type("user")
    content = join_contents([format_note([text], _RESULT_TEMPLATE)], text_type)
    return append_media(content, media, text_type)


def escape_closing_tags(escaped: EscapedText, tag: str) -> EscapedText:
    """Keep a tool's output from closing its tag, and so passing for the user's text."""
    # The text is decoded because JSON can spell any character as an escape.
    text = decode_string(Raw(f'"{str(escaped, "utf-8", "replace")}"'))
    text, count = re.subn(rf"(?i)<(?=\s*+/\s*+{tag})", "&lt;", text)
    return encode_json(text)[1:-1] if count else escaped
