"""The parts of a conversation, in terms that every API shares.

A dialect parses a request's items into a flat list of parts, and writes that list back.
A part keeps the record and the index that it came from, and is written as it was sent
unless it has changed.

    part         Chat, Ollama         Responses        Messages
    Message      a message            any other item   a message, less its tool blocks
    ToolCall     in `Message.calls`   an item          in `Message.calls`
    ToolResult   a message            an item          a block of its `holder`
"""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Any, ClassVar, Final, Literal, NamedTuple

from msgspec import Struct

from ..body.records import (
    Item,
    Label,
    build_record,
    get_other_fields,
    replace_other_fields,
)
from ..body.values import (
    ABSENT,
    Fields,
    Value,
    decode_string,
    format_json,
    get_string,
    is_non_empty,
)
from .content import (
    Media,
    MediaFields,
    Text,
    is_readable,
    join_contents,
    merge_fields,
    parse_content,
    to_blocks,
)

# Plain strings, because they are compared for every part and an enum is slower.
type Kind = Literal[
    "instruction", "exempt", "user", "result", "assistant", "reasoning", "other"
]
INSTRUCTION: Final = "instruction"  # a system or developer message
EXEMPT: Final = "exempt"  # it changes the tools or a setting, and is not a turn
USER: Final = "user"
RESULT: Final = "result"
ASSISTANT: Final = "assistant"  # an assistant message or a call
REASONING: Final = "reasoning"  # reasoning that is an item of its own
OTHER: Final = "other"  # any other item, which is taken for the model's output

CLIENT_KINDS = frozenset({USER, RESULT})
MODEL_KINDS = frozenset({ASSISTANT, REASONING, OTHER})
NON_TURN_KINDS = frozenset({INSTRUCTION, EXEMPT})
INSTRUCTION_ROLES = ("system", "developer")

# `legacy` is a call with no type, or a result with the role `function`. `built-in` is a
# tool with call and result types of its own, or a call that cannot be understood.
type ToolType = Literal["function", "custom", "legacy", "built-in"]
type Part = Message | ToolCall | ToolResult

BLANK_CONTENT = " "  # Mistral's validators reject an empty turn
MAX_COPIED_LENGTH = 128  # of a value that is written many times
# Every piece of a split turn needs these. Without `weight`, masked text is trained on.
_SHARED_FIELDS = ("name", "weight")
_METADATA_FIELDS = ("name", "id", "status", "phase", "cache_control")

_NOT_PAIRED: Any = ()  # a new list for each call would be wasted
NO_RECORD: Any = build_record(Item, {})  # the record of a part that a rewrite adds


class _Changeable(Struct, gc=False, eq=False, kw_only=True):
    is_changed: bool = False


class _BasePart(_Changeable):
    """What every part has.

    Attributes:
        record: The item or block as it was sent. It holds the part's other fields.
        index: The index of its item as sent; None for a part that a rewrite adds.
    """

    record: Any
    index: int | None
    kind: Kind
    content: Value

    def set_content(self, content: Value) -> None:
        self.content = content
        self.is_changed = True

    def get_fields(self) -> Fields:
        """Return a new dict of the record's fields, less its labels and content."""
        return get_other_fields(self.record)

    def set_fields(self, fields: Fields) -> None:
        """Replace all the fields that `get_fields` returns with `fields`."""
        self.record = replace_other_fields(self.record, fields)
        self.is_changed = True

    def update_fields(self, **fields: Value) -> None:
        """Set `fields`, which the dialect declares. ABSENT removes one."""
        self.record = self.record.__replace__(**fields)
        self.is_changed = True


class Message(_BasePart):
    """A message, or any item that is neither a call nor a result.

    Attributes:
        opaque_call_ids: The ids of calls in it that a rewrite cannot edit, such as a
            reference to a stored item. An unknown id is an empty string.
        result_offset: Set if its item also holds the results that precede it in the
            list of parts: the `offset` of the last one.
    """

    role: Label = ABSENT
    calls: Sequence[ToolCall] = ()
    opaque_call_ids: Sequence[str] = ()
    result_offset: int | None = None


class ToolCall(_BasePart):
    """A tool call. Its `content` is ABSENT, and it has an `index` only as an item.

    Attributes:
        results: Its results in its own exchange, once that has been paired.
    """

    opaque_call_ids: ClassVar[Sequence[str]] = ()

    tool_type: ToolType
    id: Value
    name: Value
    arguments: Value
    results: list[ToolResult] = _NOT_PAIRED

    @property
    def calls(self) -> Sequence[ToolCall]:
        return (self,)

    def set_id(self, call_id: str) -> None:
        self.id = call_id
        self.is_changed = True


class ToolResult(_BasePart):
    """A tool result. Its `content` is the tool's output.

    Attributes:
        holder: The user message whose item holds it, in an API that nests results. That
            message is a part itself only if it has other blocks.
        offset: How many of those blocks precede the result.
        accepts_text: False if its call shows that a program reads it.
    """

    calls: ClassVar[Sequence[ToolCall]] = ()
    opaque_call_ids: ClassVar[Sequence[str]] = ()

    tool_type: ToolType
    call_id: Value
    name: Value
    holder: Message | None = None
    offset: int = 0
    accepts_text: bool = True


class UnparsedItems(Message, kw_only=True):
    """Items that hold no instruction and need no repair. `content` is their list."""

    is_changed: bool = True  # it has no `record` to write


class Instruction(Struct, gc=False):
    """The parsed content of a system or developer `message`.

    Attributes:
        fields: The other fields of `message`, which only a system message can keep.
        offset: The number of parts before it that are not instructions.
    """

    message: Message
    texts: list[Text]
    media: Sequence[Media]
    fields: Fields
    offset: int


class ToolChange(NamedTuple):
    """The addition or removal of a tool, declared inside a conversation.

    Attributes:
        name: Empty for a tool that is not identified by a name.
        definition: An entry for the request's tools; ABSENT if they already have it.
    """

    name: str
    definition: Value = ABSENT
    is_removal: bool = False


class Attachment(NamedTuple):
    """A block that holds a document, a search result or a reference to a tool.

    Attributes:
        attributes: Its title, its source and the like.
        content: A string or blocks; None if it is binary, or not in the request.
    """

    tag: Literal["document", "search_result", "tool_reference"]
    attributes: Fields
    content: Value


class SystemLocation(StrEnum):
    """Where the system prompt is written."""

    ITEM = auto()
    FIELD = auto()
    UNSTORED_FIELD = auto()  # a server that stores the conversation omits the field


class RequestContext(Struct, frozen=True, gc=False):
    """What the other fields of a request imply for its conversation.

    Attributes:
        is_continuation: The first item is in the middle of a conversation.
        extends_stored: The server appends the items to a conversation that it stores.
        expects_answer: False for a request that only warms the prompt cache.
        keeps_lone_system: A single leading system item needs no change.
    """

    system_location: SystemLocation = SystemLocation.ITEM
    is_continuation: bool = False
    extends_stored: bool = False
    expects_answer: bool = True
    keeps_lone_system: bool = True


def build_message(role: str, content: Value, fields: Fields | None = None) -> Message:
    """Build a user, assistant or system message that the client did not send."""
    kind: Any = INSTRUCTION if role == "system" else role
    message = Message(NO_RECORD, None, kind, content, role, is_changed=True)
    if fields:
        message.set_fields(fields)
    return message


def build_call_message(message: Message, calls: Sequence[ToolCall]) -> Message:
    """Build an assistant message for `calls` that are split off `message`."""
    fields = message.get_fields()
    shared_fields = {
        name: fields[name]
        for name in _SHARED_FIELDS
        if name in fields and len(format_json(fields[name])) <= MAX_COPIED_LENGTH
    }
    call_message = build_message("assistant", "", shared_fields)
    call_message.calls = calls
    return call_message


def is_assistant_text(part: Part) -> bool:
    """Return whether `part` is an assistant message with no call."""
    return part.kind is ASSISTANT and not part.calls and not part.opaque_call_ids


def is_empty_message(part: Part) -> bool:
    """Return whether `part` is an assistant message with no text, call or reasoning."""
    if not is_assistant_text(part) or get_string(part.content):
        return False
    if not is_readable(part.content) or parse_content(part.content) != ([], []):
        return False
    fields = part.get_fields()
    return not any(
        is_non_empty(fields[name]) for name in fields if name not in _METADATA_FIELDS
    )


def is_same_speaker(first: Part, second: Part) -> bool:
    return decode_string(first.record.name) == decode_string(second.record.name)


class ContentBuilder(Struct, gc=False):
    """Collects the new content of `part`, to join it once, in linear time."""

    part: Part
    contents: list[Value | Text]
    blocks: list[Any] = []
    field_sets: list[Fields] = []

    def merge_part(self, part: Part) -> None:
        """Append the content of `part`, and merge its other fields."""
        self.contents.append(part.content)
        fields = part.get_fields()
        if fields:
            self.field_sets.append(fields)

    def add_media(self, media: Sequence[Media], *, at_start: bool = False) -> None:
        """Add `media` after the media that were added so far, or before them."""
        blocks = [entry for entry in media if type(entry) is not MediaFields]
        field_sets = [entry.fields for entry in media if type(entry) is MediaFields]
        if at_start:
            self.blocks[:0] = blocks
            self.field_sets[:0] = field_sets
        else:
            self.blocks += blocks
            self.field_sets += field_sets

    def write_content(self, text_type: str) -> None:
        """Set the content and the fields of `part`. New blocks get `text_type`."""
        content = join_contents(self.contents, text_type)
        if self.blocks:
            content = to_blocks(content, text_type) + self.blocks
        self.part.set_content(content)
        if self.field_sets:
            self.part.set_fields(
                merge_fields([self.part.get_fields(), *self.field_sets])
            )
