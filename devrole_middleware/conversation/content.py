"""Parses, folds and joins content, which is a string or a list of blocks."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from types import NoneType

from msgspec import Struct

from ..body.records import (
    Block,
    Label,
    build_record,
    decode_blocks,
    get_original,
    get_other_fields,
)
from ..body.values import (
    ABSENT,
    NO_FIELDS,
    Fields,
    String,
    Value,
    decode_fields,
    decode_list,
    decode_string,
    enclose_string,
    format_json,
    get_json_type,
    get_string,
    has_prefix,
    is_blank,
    is_non_empty,
    is_null,
    is_object_list,
    join_paragraphs,
)

BILLING_PREFIX = "x-anthropic-billing-header:"
TEXT_TYPES = frozenset({"text", "input_text", "output_text"})
IMAGE_TYPES = frozenset({"image", "image_url", "input_image"})

_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600}
_DEFAULT_TTL_SECONDS = 300
_ATTRIBUTE_ESCAPES = str.maketrans({'"': "&quot;", "<": "&lt;", ">": "&gt;"})
_TEXT_FIELDS = ("reasoning_content", "reasoning", "thinking", "refusal")


class Text(Struct, gc=False):
    """A string, and the other fields of the block that contained it."""

    string: String
    fields: Fields = {}


class MediaFields(Struct, gc=False):
    """Media that an API stores in `fields` of a message, and not in its content."""

    fields: Fields


type Media = Block | MediaFields


def is_readable(content: Value) -> bool:
    """Return whether `content` is a string, a list, null or absent."""
    return get_json_type(content) in (str, list, NoneType)


def is_appendable(content: Value) -> bool:
    """Return whether `content` is a string, a list of blocks, null or absent."""
    return get_json_type(content) in (str, NoneType) or is_object_list(content)


def to_readable_content(content: Value) -> Value:
    """Return `content`, or its JSON as a string if it is an object or a scalar."""
    return content if is_readable(content) else format_json(content)


def is_billing_line(string: String) -> bool:
    """Return whether `string` starts with Claude Code's billing line.

    Providers delete the whole block that starts with it.
    """
    return has_prefix(string, BILLING_PREFIX)


def has_text(content: Value) -> bool:
    """Return whether `content` has a text that is not just whitespace."""
    texts, _ = parse_content(content)
    return any(not is_blank(text.string) for text in texts)


def parse_content(content: Value) -> tuple[list[Text], list[Block]]:
    """Return the non-empty texts of `content`, and its other blocks."""
    string = get_string(content)
    if string is not None:
        return [Text(string, NO_FIELDS)] if string else [], []
    texts = []
    other_blocks = []
    for block in decode_blocks(content):
        is_text = block.type in TEXT_TYPES
        # vLLM accepts a bare string as a block.
        string = get_string(block.text if is_text else get_original(block))
        if string:
            texts.append(Text(string, _get_block_fields(block)))
        elif not is_text or is_non_empty(block.text):
            other_blocks.append(block)
        elif block.text is ABSENT and _get_block_fields(block).keys() - {
            "cache_control"
        }:
            other_blocks.append(block)  # its text may be in an unknown field
    return texts, other_blocks


def build_text_block(block_type: Label, text: Text) -> Block:
    if not text.fields:
        return Block(block_type, text.string)
    fields = {"type": block_type, "text": text.string} | text.fields
    return build_record(Block, fields)  # type: ignore[no-any-return]


def to_blocks(content: Value | Text, text_type: str) -> list[Block]:
    """Return `content` as a list of blocks. Callers must not change the list."""
    if not isinstance(content, Text):
        string = get_string(content)
        if string is None:
            return decode_blocks(content)
        content = Text(string)
    return [build_text_block(text_type, content)] if content.string else []


def merge_texts(texts: list[Text]) -> Text:
    """Join `texts` as paragraphs, and merge their fields."""
    string = join_paragraphs([text.string for text in texts])
    return Text(string, merge_fields([text.fields for text in texts]))


def enclose_in_tags(
    texts: list[Text], tag: str, attributes: Fields | None = None
) -> Text:
    """Join `texts` inside `tag`, and escape each closing tag that they contain.

    Args:
        attributes: Those that are non-empty strings are written in the opening tag.
    """
    opening = tag
    for name, value in (attributes or {}).items():
        if get_string(value):
            opening += f' {name}="{decode_string(value).translate(_ATTRIBUTE_ESCAPES)}"'
    text = merge_texts(texts)
    # The text is decoded because JSON can spell any character as an escape.
    string = re.sub(rf"(?i)<(?=\s*+/\s*+{tag})", "&lt;", decode_string(text.string))
    return Text(f"<{opening}>\n{string}\n</{tag}>", text.fields)


def fold_texts(texts: list[Text], text_type: str) -> Value:
    """Join `texts` as paragraphs: a string, or blocks if a text needs its own block."""
    if len(texts) == 1 and not texts[0].fields:
        return texts[0].string
    strings = []
    for text in texts:
        if _needs_own_block(text):
            return _fold_into_blocks(texts, text_type)
        strings.append(text.string)
    return join_paragraphs(strings)


def _fold_into_blocks(texts: list[Text], text_type: str) -> list[Block]:
    pieces: list[Text] = []
    for needs_own_block, group in groupby(texts, _needs_own_block):
        if needs_own_block:
            pieces += [Text(text.string, text.fields) for text in group]
        else:
            pieces.append(Text(join_paragraphs([text.string for text in group])))
    for previous, piece in pairwise(pieces):
        if not is_billing_line(piece.string):
            piece.string = enclose_string("\n\n", piece.string, "")
        elif not is_billing_line(previous.string):
            previous.string = enclose_string("", previous.string, "\n\n")
    return [build_text_block(text_type, piece) for piece in pieces]


def _needs_own_block(text: Text) -> bool:
    return bool(text.fields) or has_prefix(text.string, BILLING_PREFIX)


def join_contents(contents: Sequence[Value | Text], text_type: str) -> Value:
    """Concatenate `contents`, with a blank line between each two.

    Adjacent texts become one text, so that a template renders a string and the
    equivalent list of blocks identically.
    """
    strings = []
    for content in contents:
        if type(content) is Text and not content.fields:
            strings.append(content.string)
            continue
        string = get_string(content)
        if string is not None:
            strings.append(string)
        elif not is_null(content):
            return _join_blocks([to_blocks(piece, text_type) for piece in contents])
    return join_paragraphs(strings)


class _JoinedBlock:
    """Text blocks that become one. They are joined once, to keep the time linear."""

    def __init__(self, block: Block, string: String) -> None:
        self.block_type = block.type
        self.strings = [string]
        self.field_sets: list[Fields] = []
        self.field_names: set[str] = set()
        self._add_fields(get_other_fields(block))

    def try_append(self, block: Block, string: String) -> bool:
        """Append `block` unless one of its fields would overwrite another."""
        fields = _get_block_fields(block)
        if not self.field_names.isdisjoint(fields):
            return False
        self.strings.append(string)
        self._add_fields(fields)
        return True

    def build_block(self) -> Block:
        text = Text(join_paragraphs(self.strings), merge_fields(self.field_sets))
        return build_text_block(self.block_type, text)

    def _add_fields(self, fields: Fields) -> None:
        self.field_sets.append(fields)
        for name, value in fields.items():
            # Two cache breakpoints on one text are one breakpoint.
            if name != "cache_control" and is_non_empty(value):
                self.field_names.add(name)


def _join_blocks(block_lists: list[list[Block]]) -> list[Block]:
    blocks: list[Block] = []
    joined_blocks: dict[int, _JoinedBlock] = {}
    for next_blocks in block_lists:
        if not (blocks and next_blocks):
            blocks += next_blocks
            continue
        index = len(blocks) - 1
        if index not in joined_blocks:
            left_string = _get_joinable_string(blocks[index])
            if left_string is not None:
                joined_blocks[index] = _JoinedBlock(blocks[index], left_string)
        left = joined_blocks.get(index)
        right_string = _get_joinable_string(next_blocks[0])
        if right_string is None:
            if left:
                left.strings[-1] = enclose_string("", left.strings[-1], "\n\n")
        elif left and left.try_append(next_blocks[0], right_string):
            next_blocks = next_blocks[1:]
        else:
            right_string = enclose_string("\n\n", right_string, "")
            joined_blocks[index + 1] = _JoinedBlock(next_blocks[0], right_string)
        blocks += next_blocks
    for index, joined_block in joined_blocks.items():
        blocks[index] = joined_block.build_block()
    return blocks


def _get_joinable_string(block: Block) -> String | None:
    string = get_string(block.text) if block.type in TEXT_TYPES else None
    return None if string is None or is_billing_line(string) else string


def _get_block_fields(block: Block) -> Fields:
    fields = get_other_fields(block)
    return {name: value for name, value in fields.items() if not is_null(value)}


def merge_fields(field_sets: Iterable[Fields]) -> Fields:
    """Merge the `field_sets` of messages or blocks that are joined into one.

    Lists and the model's texts are concatenated, the `cache_control` with the longest
    TTL wins, and for any other field the last non-empty value wins.
    """
    values_by_name: dict[str, list[Value]] = {}
    for fields in field_sets:
        for name, value in fields.items():
            values_by_name.setdefault(name, []).append(value)
    return {name: merge_values(name, values) for name, values in values_by_name.items()}


def merge_values(name: str, values: list[Value]) -> Value:
    """Merge the `values` of the field `name`, by the rules of `merge_fields`."""
    values = [value for value in values if is_non_empty(value)] or values[-1:]
    if len(values) == 1:
        return values[0]
    if name == "cache_control":
        return max(reversed(values), key=_parse_ttl_seconds)
    value_types = {get_json_type(value) for value in values}
    if value_types == {list}:
        return [element for value in values for element in decode_list(value)]
    if value_types == {str} and name in _TEXT_FIELDS:
        return join_paragraphs(values)
    return values[-1]


def _parse_ttl_seconds(cache_control: Value) -> int:
    ttl = decode_string(decode_fields(cache_control).get("ttl"))
    match = re.fullmatch(r"([0-9]{1,9})([smh])", ttl)
    if match is None:
        return _DEFAULT_TTL_SECONDS
    return int(match[1]) * _SECONDS_BY_UNIT[match[2]]
