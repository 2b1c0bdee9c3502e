"""Parses only the items that placement reads: a window around each instruction."""

from operator import length_hint
from typing import TYPE_CHECKING, Any

from .model import (
    CLIENT_KINDS,
    INSTRUCTION_ROLES,
    MODEL_KINDS,
    NO_RECORD,
    OTHER,
    Part,
    UnparsedItems,
)

if TYPE_CHECKING:
    from ..apis import Dialect

_INSTRUCTION_ROLES = frozenset(INSTRUCTION_ROLES)
_MIN_ITEMS_PER_WINDOW = 4  # finding a window takes as long as parsing this many


def parse_around_instructions(dialect: Dialect, items: list[Any]) -> list[Part]:
    """Return the parts of `items`, with `UnparsedItems` between the windows."""
    # This is the only pass over all the items, and `enumerate` would double its time.
    remaining_items = iter(items)
    indexes = [
        len(items) - length_hint(remaining_items) - 1
        for item in remaining_items
        if item.role in _INSTRUCTION_ROLES
    ]
    if len(items) < _MIN_ITEMS_PER_WINDOW * len(indexes):
        return dialect.parse_items(items, 0, len(items))
    parts: list[Part] = []
    end = 0
    for index in indexes:
        if index < end:
            continue
        gap_start = end
        start, end = _find_window(dialect, items, index, gap_start)
        if start > gap_start:
            parts.append(UnparsedItems(NO_RECORD, None, OTHER, items[gap_start:start]))
        parts += dialect.parse_items(items, start, end)
    if end < len(items):
        parts.append(UnparsedItems(NO_RECORD, None, OTHER, items[end:]))
    return parts


def _find_window(
    dialect: Dialect, items: list[Any], index: int, min_index: int
) -> tuple[int, int]:
    """Return the start and the end of the items that the instruction at `index` needs.

    They reach from the client's previous item to the end of the client's side of the
    exchange, because the model's items in between may have calls that await results.
    """
    start = index
    is_model_turn = False
    while start > min_index:
        start -= 1
        kind = dialect.get_kind(items[start])
        if kind in CLIENT_KINDS:
            break
        if kind in MODEL_KINDS:
            is_model_turn = True
    for end in range(index + 1, len(items)):
        kind = dialect.get_kind(items[end])
        if kind in CLIENT_KINDS:
            is_model_turn = False
        elif kind in MODEL_KINDS and not is_model_turn:
            return start, end
    return start, len(items)
