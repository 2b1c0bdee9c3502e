"""The API-independent types in which a dialect describes a conversation.

A *role sequence* has one code for each item. It is built from the items' labels alone,
so regular expressions can find the few items that have to be parsed:

    S system      D developer   x exempt   U user   T tool result
    A assistant   C tool call   R any other output of the model, such as reasoning

Where an API nests calls and results in messages, an A may be a call and a U a result.
"""

from enum import StrEnum, auto

from msgspec import Struct

from .content import Text
from .records import ABSENT, Block, Content, Item, decode_string


class TurnKind(StrEnum):
    USER = auto()
    RESULT = auto()
    RESULT_AND_USER = auto()  # one item with tool results and then the user's content
    UNPARSED = auto()  # one of the three above
    MODEL = auto()
    BOUNDARY = auto()  # the start or the end of the conversation


class Turn(Struct, gc=False):
    """A parsed turn.

    Attributes:
        content: The content to which a note would be joined; None if the turn accepts
            no note.
        blocks: All blocks of the item, in an API whose tool results are blocks.
        result_block: The last tool result among `blocks`.
    """

    kind: TurnKind
    item: Item = ABSENT
    content: Content | Text | None = None
    blocks: list[Block] = ABSENT
    result_block: Block = ABSENT


class Instruction(Struct, gc=False):
    index: int  # -1 for the request's `system` or `instructions` field
    item: Item
    texts: list[Text]
    media: list[Block]


class SystemLocation(StrEnum):
    """Where the system prompt is written."""

    ITEM = auto()
    FIELD = auto()
    UNSTORED_FIELD = auto()  # a server that stores the conversation omits the field


class RequestContext(Struct, frozen=True, gc=False):
    """What the other fields of a request imply for its conversation.

    Attributes:
        is_continuation: The first item is in the middle of a conversation.
        expects_answer: False for a request that only warms the prompt cache.
        keeps_lone_system: A single leading system item needs no change.
        extends_stored: The server appends the items to a conversation that it stores.
    """

    system_location: SystemLocation = SystemLocation.ITEM
    is_continuation: bool = False
    expects_answer: bool = True
    keeps_lone_system: bool = True
    extends_stored: bool = False


def is_same_speaker(first: Item, second: Item) -> bool:
    return decode_string(first.name) == decode_string(second.name)
