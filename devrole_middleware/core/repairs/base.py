"""The types that every repair uses."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Literal

from msgspec import Raw, Struct

from ...policy import RepairName
from ..records import Item
from .views import Conversation

BLANK_CONTENT = Raw(b'" "')  # Mistral's validators reject an empty turn


class RepairResult(Struct, gc=False):
    """The outcome of a repair that changed something.

    Attributes:
        items: A new list if an item was added, removed or replaced, or a role code
            or a call changed; otherwise the conversation's own list.
        merged_count: The user turns that were merged into the previous turn.
        names: The names to report, if they are not just the repair's own.
    """

    items: list[Item]
    merged_count: int = 0
    names: tuple[str, ...] = ()


class Stage(StrEnum):
    ITEMS = auto()  # before instructions are placed
    TURNS = auto()  # afterwards, because notes create and join user turns


@dataclass(frozen=True, slots=True)
class Repair:
    """An entry of the registry.

    Attributes:
        name: Its name in `Policy.repairs`, or `alternate` for a step of that field.
        apply: Returns None if nothing changed. It may change the body and single items
            in place, but not the list. It must not replace an instruction's item,
            because the report identifies instructions by their item.
        is_lossy: It discards content.
        is_implied_by_alternate: `Policy.alternate` enables it too.
    """

    name: RepairName | Literal["alternate"]
    stage: Stage
    apply: Callable[[Conversation], RepairResult | None]
    is_lossy: bool = False
    is_implied_by_alternate: bool = False
