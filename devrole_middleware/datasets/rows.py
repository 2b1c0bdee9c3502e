"""A row: a request with no batch envelope, or a record of a training set."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from ..apis import Dialect
from ..body.records import Item, encode_json, has_field
from ..body.values import Fields, Value, decode_list, decode_object, is_non_empty
from ..conversation.model import ASSISTANT
from ..policy import Policy
from ..request import ParsedRequest, RewriteResult, parse_request, rewrite_request
from .columns import (
    ColumnRow,
    has_completion_column,
    parse_column_row,
    reject_blank_turns,
    rewrite_columns,
)
from .detection import CHAT, RESPONSES, get_request_fields, parse_detected_request
from .errors import InvalidRowError, ShareGPTError


class Row(Struct, gc=False):
    """A parsed row.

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
        items = self.request.dialect.get_items(self.request.body)
        return self.column_row is not None or items is not None

    def has_roles(self) -> bool:
        """Return whether each conversation in `items` has an item with a role."""
        return all(self._has_labels(items) for items in self._list_conversations())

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
        if any(has_field(items, "weight") for items in conversations):
            return True
        return not may_end_on_prefill and any(
            self.request.dialect.get_kind(items[-1]) is ASSISTANT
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
            has_field(items, "type") or has_field(items, "id")
        )


def parse_row(
    data: bytes | Mapping[str, Any],
    dialect: Dialect | None,
    first_guess: Dialect = CHAT,
) -> Row:
    """Parse `data`, a JSON object or a mapping.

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
    fields = get_request_fields(request)
    items = fields.get(request.dialect.items_field)
    if type(items) is not list:
        items = None
    elif _is_sharegpt(items):
        raise ShareGPTError
    return Row(request, fields, items, parse_column_row(request, fields))


def rewrite_row(
    row: Row, policy: Policy, *, is_training_row: bool
) -> tuple[Any, list[RewriteResult]]:
    """Rewrite every conversation of `row` under `policy`.

    Returns:
        The new row, as bytes or as a dict, or None if nothing changed; and the
        result of each rewrite.

    Raises:
        BlankTurnError: A training row would get an unmasked blank assistant turn.
    """
    if row.column_row:
        fields, results = rewrite_columns(
            row.column_row, policy, is_training_row=is_training_row
        )
        if not results:
            return None, []
        is_json = isinstance(row.request.data, bytes)
        return encode_json(fields) if is_json else fields, results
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
    if not items or type(items[0]) is list:
        return False
    if not (has_field(items, "from") and has_field(items, "value")):
        return False
    return not all(item.role for item in items)


def _decode_items(body: Any, field_name: str) -> Sequence[Value]:
    fields = decode_object(body) if isinstance(body, bytes) else body
    return decode_list(fields[field_name])
