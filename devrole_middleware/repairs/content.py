"""The repairs of the content and the fields of single parts."""

import re
from types import NoneType

from ..body.records import Block, decode_blocks, get_other_fields
from ..body.values import (
    ABSENT,
    String,
    Value,
    decode_string,
    format_json,
    get_json_type,
    get_string,
    is_non_empty,
    is_null,
    join_paragraphs,
)
from ..conversation.content import (
    Text,
    build_text_block,
    enclose_in_tags,
    is_billing_line,
    parse_content,
    to_readable_content,
)
from ..conversation.exchanges import PAIRED_TYPES, Conversation
from ..conversation.model import (
    ASSISTANT,
    INSTRUCTION,
    NON_TURN_KINDS,
    RESULT,
    USER,
    Attachment,
    Message,
    Part,
    ToolResult,
)

REMOVED_IMAGE = "[An image was removed, because this model does not accept images.]"
REMOVED_FILE = "[A file was removed, because this model does not accept its format.]"

_SPEAKER_KINDS = frozenset({USER, ASSISTANT})

# A gateway may have joined more text to the line. So a pair must end with a semicolon
# or the line, and all but the first must have one of Claude Code's keys, which start
# with `cc`. Possessive quantifiers keep the memory constant.
_PAIR_END = r"=[^;\s]*+(?:;|(?=[\r\n])|\Z)"
_BILLING_LINES = re.compile(
    rf"\A(?:x-anthropic-billing-header:(?: *+[\w.-]++{_PAIR_END})?+"
    rf"(?: *+cc\w*+{_PAIR_END})*+\s*+)++"
)


def repair_content_types(conversation: Conversation) -> bool:
    """Repair the types that the API itself does not allow."""
    dialect = conversation.dialect
    is_changed = dialect.remove_invalid_fields(conversation.parts)
    for part in conversation.parts:
        if type(part) is ToolResult:
            content_type = get_json_type(part.content)
            if content_type is str or content_type is list:
                continue
            is_optional = part.content is ABSENT and part.holder is not None
            if part.tool_type in PAIRED_TYPES and not is_optional:
                is_empty = content_type is NoneType
                part.set_content("" if is_empty else format_json(part.content))
                is_changed = True
        elif type(part) is Message and part.kind in _SPEAKER_KINDS and not part.calls:
            if not is_null(part.content) or part.opaque_call_ids:
                continue
            if not dialect.get_legacy_call(part):
                part.set_content("")
                is_changed = True
    return is_changed


def remove_null_fields(conversation: Conversation) -> bool:
    """Repair the nulls that OpenAI allows, but stricter backends reject."""
    is_changed = False
    for part in conversation.parts:
        if part.kind in NON_TURN_KINDS:
            continue
        if (
            type(part) is Message
            and part.kind is ASSISTANT
            and part.role == "assistant"
            and is_null(part.content)
        ):
            part.set_content("")
            is_changed = True
        if type(part) is ToolResult and part.holder:
            part = part.holder
        fields = part.get_fields()
        kept_fields = {
            name: value for name, value in fields.items() if not is_null(value)
        }
        if len(kept_fields) < len(fields):
            part.set_fields(kept_fields)
            is_changed = True
    return is_changed


def add_item_types(conversation: Conversation) -> bool:
    """Give each message the `type` that its API makes optional."""
    return conversation.dialect.add_item_types(conversation.parts)


def remove_images(conversation: Conversation) -> bool:
    """Replace the images everywhere but in a final user turn.

    An image there was just attached. It stays, so the user sees the backend's error.
    """
    final_user_turn = _find_final_user_turn(conversation.parts)
    is_changed = False
    for part in conversation.parts:
        if part is final_user_turn:
            continue
        if _has_role(part) and conversation.dialect.replace_images(part, REMOVED_IMAGE):
            is_changed = True
    return is_changed


def _find_final_user_turn(parts: list[Part]) -> Part | None:
    for part in reversed(parts):
        if part.kind not in NON_TURN_KINDS:
            return part if part.kind is USER else None
    return None


def convert_attachments(conversation: Conversation) -> bool:
    """Replace each attachment with its text, inside tags.

    A binary file gets a placeholder, except in a final user turn, as an image does.
    """
    dialect = conversation.dialect
    features = conversation.policy.unsupported_features
    final_user_turn = _find_final_user_turn(conversation.parts)
    is_changed = False
    for part in conversation.parts:
        if get_json_type(part.content) is not list:
            continue
        blocks = []
        has_attachment = False
        for block in decode_blocks(part.content):
            attachment = dialect.parse_attachment(block)
            if attachment is None:
                is_converted = False
            elif attachment.content is None:
                is_converted = (
                    "binary-files" in features and part is not final_user_turn
                )
            else:
                is_converted = attachment.tag in features
            if attachment and is_converted:
                text_type = dialect.get_text_type(part)
                blocks += _build_attachment_blocks(attachment, block, text_type)
                has_attachment = True
            else:
                blocks.append(block)
        if has_attachment:
            part.set_content(blocks)
            is_changed = True
    return is_changed


def _build_attachment_blocks(
    attachment: Attachment, block: Block, text_type: str
) -> list[Block]:
    """Return a text block for the `attachment` in `block`, and then its images."""
    content = REMOVED_FILE if attachment.content is None else attachment.content
    texts, other_blocks = parse_content(to_readable_content(content))
    text = enclose_in_tags(texts, attachment.tag, attachment.attributes)
    has_breakpoint = is_non_empty(block.cache_control)
    text.fields = {"cache_control": block.cache_control} if has_breakpoint else {}
    return [build_text_block(text_type, text), *other_blocks]


def _has_role(part: Part) -> bool:
    return part.kind is RESULT or (type(part) is Message and bool(part.role))


def join_result_blocks(conversation: Conversation) -> bool:
    """Replace each tool result's list of text blocks with one string."""
    is_changed = False
    for part in conversation.parts:
        if type(part) is ToolResult and part.tool_type in PAIRED_TYPES:
            strings = _list_block_strings(part.content)
            if strings is not None:
                part.set_content(join_paragraphs(strings))
                is_changed = True
    return is_changed


def join_message_blocks(conversation: Conversation) -> bool:
    """Replace each message's list of text blocks with one string, or with one block."""
    dialect = conversation.dialect
    is_changed = False
    for part in conversation.parts:
        # In some APIs a result is a message too.
        role = (
            part.role if type(part) is Message else getattr(part.record, "role", None)
        )
        strings = _list_block_strings(part.content) if role else None
        if strings is None:
            continue
        string = join_paragraphs(strings)
        if type(part) is Message and dialect.requires_blocks(part):
            blocks = decode_blocks(part.content)
            if len(blocks) < 2:
                continue
            text = Text(string, get_other_fields(blocks[0]))
            part.set_content([build_text_block(dialect.get_text_type(part), text)])
        else:
            part.set_content(string)
        is_changed = True
    return is_changed


def join_system_blocks(conversation: Conversation) -> bool:
    """Join the system prompt's blocks, of which some backends render only the first."""
    dialect = conversation.dialect
    is_changed = False
    string = _join_system_texts(dialect.get_system_prompt(conversation.body))
    if string:
        dialect.set_system_prompt(conversation.body, string)
        is_changed = True
    for part in conversation.parts[:1]:
        if type(part) is Message and part.role == "system":
            string = _join_system_texts(part.content)
            if string:
                part.set_content(string)
                is_changed = True
    return is_changed


def _join_system_texts(content: Value) -> str:
    """Return the texts of `content` as one string; "" unless there are several."""
    strings = _list_block_strings(content) or []
    if len(strings) < 2:
        return ""
    # Folding put a blank line at the start of each block that it kept separate.
    paragraphs = [decode_string(string).removeprefix("\n\n") for string in strings]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def _list_block_strings(content: Value) -> list[String] | None:
    """Return the strings of `content` if it is a list that has only text."""
    if get_json_type(content) is not list:
        return None
    texts, other_blocks = parse_content(content)
    # A provider would delete the whole string that starts with the billing line.
    if other_blocks or any(is_billing_line(text.string) for text in texts):
        return None
    return [text.string for text in texts]


def remove_billing_lines(conversation: Conversation) -> bool:
    """Remove Claude Code's billing line from the system prompt and each instruction."""
    dialect = conversation.dialect
    content = _remove_billing_line(dialect.get_system_prompt(conversation.body))
    is_changed = content is not None
    if is_changed:
        dialect.set_system_prompt(conversation.body, content or ABSENT)
    for part in conversation.parts:
        if part.kind is INSTRUCTION:
            content = _remove_billing_line(part.content)
            if content is not None:
                part.set_content(content or "")
                is_changed = True
    return is_changed


def _remove_billing_line(content: Value) -> str | list[Block] | None:
    """Return the rest of `content`, which may be empty; None if it has no such line."""
    string = get_string(content)
    if string is not None:
        if not is_billing_line(string):
            return None
        return _BILLING_LINES.sub("", decode_string(string))
    blocks = []
    is_changed = False
    for block in decode_blocks(content):
        rest = _remove_billing_line(get_string(block.text))
        if rest is None:
            blocks.append(block)
            continue
        is_changed = True
        if rest:
            blocks.append(block.__replace__(text=rest))
    return blocks if is_changed else None
