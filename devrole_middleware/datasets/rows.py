"""A row: a request with no batch envelope, or a record of a training set."""

from typing import Any

from msgspec import Raw, Struct

from ..core.dialects import Dialect
from ..core.records import (
    NULL,
    Fields,
    Item,
    decode_list,
    decode_object,
    is_non_empty,
)
from ..policy import Policy
from ..request.parsing import ParsedRequest, parse_request
from ..request.rewriting import RewriteResult, rewrite_request
from .columns import ColumnRow, has_completion_column, parse_column_row, rewrite_columns
from .detection import CHAT, RESPONSES, parse_detected_request
from .errors import InvalidRowError, ShareGPTError
from .fields import get_body_fields, has_item_field
from .training import reject_blank_turns


class Row(Struct, gc=False):
    """A parsed row. Ask about it before `rewrite_row`, which changes its records.

    Attributes:
        fields: The top-level fields of `request`.
        items: The conversation in the API's own field; None if that is no list.
        column_row: Set if the row has conversations in other columns.
    """

    request: ParsedRequest
    fields: Fields
    items: list[Any] | None
    column_row: ColumnRow | None

    def has_conversation(self) -> bool:
        if self.column_row or self.items is not None:
            return True
        dialect = self.request.dialect
        value = self.fields.get(dialect.items_field, NULL)
        return dialect.coerce_items(value) is not None

    def has_roles(self) -> bool:
        """Return whether each conversation in `items` has an item with a role."""
        return all(map(self._has_labels, self._list_conversations()))

    def is_training_row(self, *, may_end_on_prefill: bool = False) -> bool:
        """Return whether the row has an answer, a `weight` or a completion column.

        Args:
            may_end_on_prefill: A final assistant turn does not count as an answer.
        """
        if has_completion_column(self.fields) or is_non_empty(
            self.fields.get("weight")
        ):
            return True
        if self.column_row:
            return self.column_row.has_training_conversation()
        conversations = self._list_conversations()
        if any(has_item_field(items, "weight") for items in conversations):
            return True
        return not may_end_on_prefill and any(
            self.request.dialect.get_role_sequence(items[-1:]) in ("A", "C")
            for items in conversations
        )

    def validate_conversation(self) -> None:
        """Raise InvalidRowError unless the row has a conversation with roles."""
        field_name = self.request.dialect.items_field
        if not self.has_conversation():
            raise InvalidRowError(
                "no conversation found; expected a list of messages in 'messages', "
                "'input', 'prompt', 'chosen' or 'conversations'"
            )
        if self.column_row is None and not self.has_roles():
            raise InvalidRowError(
                f"no item of {field_name!r} has a role; expected messages with "
                "'role' and 'content'"
            )

    def _list_conversations(self) -> list[list[Item]]:
        """List the non-empty conversations of `items`, which may be a chat batch."""
        if self.items and type(self.items[0]) is list:
            return [items for items in self.items if items and type(items) is list]
        return [self.items] if self.items else []

    def _has_labels(self, items: list[Item]) -> bool:
        if any(item.role for item in items):
            return True
        return self.request.dialect is RESPONSES and (
            has_item_field(items, "type") or has_item_field(items, "id")
        )


def parse_row(data: bytes, dialect: Dialect | None, first_guess: Dialect = CHAT) -> Row:
    """Parse the JSON object `data`.

    Args:
        dialect: The row's API; None to detect it.
        first_guess: The likeliest dialect, such as that of the previous row.

    Raises:
        ShareGPTError: A conversation is in ShareGPT format.
        BodyParseError, RequestError: As for `parse_request`.
    """
    if dialect is None:
        request = parse_detected_request(data, first_guess)
    else:
        request = parse_request(data, dialect)
    fields = get_body_fields(request.body)
    items = fields.get(request.dialect.items_field)
    if type(items) is not list:
        items = None
    elif _is_sharegpt(items):
        raise ShareGPTError
    return Row(request, fields, items, parse_column_row(request, fields))


def rewrite_row(
    row: Row, policy: Policy, *, is_training_row: bool
) -> tuple[bytes | None, list[RewriteResult]]:
    """Rewrite every conversation of `row` under `policy`.

    Returns:
        The new row, or None if nothing changed, and the result of each rewrite.

    Raises:
        BlankTurnError: A training row would get an unmasked blank assistant turn.
    """
    if row.column_row:
        return rewrite_columns(row.column_row, policy, is_training_row=is_training_row)
    result = rewrite_request(row.request, policy)
    if result is None:
        return None, []
    if is_training_row and policy.alternate and row.items:
        field_name = row.request.dialect.items_field
        reject_blank_turns(
            _decode_items(row.request.data, field_name),
            _decode_items(result.body, field_name),
        )
    return result.body, [result]


def _is_sharegpt(items: list[Any]) -> bool:
    return (
        has_item_field(items, "from")
        and has_item_field(items, "value")
        and not all(getattr(item, "role", None) for item in items)
    )


def _decode_items(body: bytes | memoryview, field_name: str) -> list[Raw]:
    return decode_list(decode_object(body)[field_name])
