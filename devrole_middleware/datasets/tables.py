"""What an Arrow table, as in `datasets.Dataset.map`, requires of `rewrite()`."""

from collections.abc import Mapping
from typing import Any

from ..apis import Json
from .columns import CONVERSATION_COLUMNS


def split_batch(batch: Mapping[str, Any], field_names: list[str]) -> list[Json]:
    """Split the columns `field_names` of `batch` into rows; none if it is one row."""
    columns = {name: batch[name] for name in field_names}
    if not all(type(column) is list for column in columns.values()):
        return []
    cells = [cell for name in CONVERSATION_COLUMNS for cell in columns.get(name, ())]
    if not any(type(cell) is list for cell in cells):
        return []
    has_message = any(isinstance(cell, Mapping) and "role" in cell for cell in cells)
    if has_message or len({len(column) for column in columns.values()}) > 1:
        return []
    return [
        dict(zip(columns, values, strict=True))
        for values in zip(*columns.values(), strict=True)
    ]


def restore_block_content(old_column: Any, new_column: Any) -> Any:
    """Convert string content to a text block if `old_column` has only block lists.

    Arrow cannot mix the two. A column is one conversation, or a batch of them.
    """
    if type(old_column) is not list or type(new_column) is not list:
        return new_column
    if any(type(value) is list for value in old_column):
        return [
            restore_block_content(old, new)
            for old, new in zip(old_column, new_column, strict=True)
        ]
    old_types = {type(_get_content(message)) for message in old_column}
    if list not in old_types or str in old_types:
        return new_column
    return [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        if isinstance(_get_content(message), str)
        else message
        for message in new_column
    ]


def _get_content(message: object) -> object:
    return message.get("content") if isinstance(message, Mapping) else None
