"""Rewrites a row whose conversations are columns: TRL's, or OpenAI's preference data.

Each column is a list of chat messages, and is one of two things:

- A whole conversation, which is rewritten on its own.
- A completion, which a trainer appends to the row's prompt. It is rewritten after
  that prompt, so that tool call ids and turn order agree across the boundary.
"""

from collections.abc import Sequence
from itertools import dropwhile
from typing import Any

from msgspec import Struct

from ..body.records import Item, get_fields, to_record
from ..body.values import (
    Fields,
    Value,
    decode_fields,
    decode_list,
    decode_object,
    decode_string,
    decode_value,
    get_json_type,
    is_non_empty,
    is_null,
    is_object_list,
)
from ..conversation.model import INSTRUCTION_ROLES
from ..policy import Policy
from ..request import ParsedRequest, RewriteResult, parse_request, rewrite_request
from .detection import CHAT
from .errors import BlankTurnError, ShareGPTError

type Messages = list[Value]

# In order of precedence as the row's prompt. `input` may also be {"messages": [...]}.
PROMPT_COLUMNS = ("prompt", "input", "messages", "conversations", "conversation")
COMPLETION_COLUMNS = (
    "completion",
    "chosen",
    "rejected",
    "preferred_output",
    "non_preferred_output",
)
CONVERSATION_COLUMNS = (*PROMPT_COLUMNS, *COMPLETION_COLUMNS)

_DATASET_COLUMNS = frozenset(CONVERSATION_COLUMNS) - {"input", "messages"}


class ColumnRow(Struct, gc=False):
    """A row's top-level `fields`, and the messages of each conversation column."""

    fields: Fields
    columns: dict[str, Messages]

    def has_training_conversation(self) -> bool:
        """Return whether a column ends on an assistant turn or has a `weight`."""
        for messages in self.columns.values():
            if _get_role(messages[-1]) == "assistant":
                return True
            for message in messages:
                if is_non_empty(_get_message_fields(message).get("weight")):
                    return True
        return False


def has_completion_column(fields: Fields) -> bool:
    return any(
        is_non_empty(fields[name]) for name in COMPLETION_COLUMNS if name in fields
    )


def reject_blank_turns(
    old_messages: Sequence[Value], new_messages: Sequence[Value]
) -> None:
    """Raise BlankTurnError if `new_messages` gained an unmasked blank answer."""
    blank_turn_count = _count_blank_turns(new_messages)
    if blank_turn_count and blank_turn_count > _count_blank_turns(old_messages):
        raise BlankTurnError


def _count_blank_turns(messages: Sequence[Value]) -> int:
    count = 0
    for message in messages:
        fields = _get_message_fields(message)
        is_answer = fields.get("role") == "assistant" and not is_non_empty(
            fields.get("tool_calls")
        )
        if is_answer and is_null(fields.get("weight")):
            count += decode_string(fields.get("content")) == " "
    return count


def parse_column_row(request: ParsedRequest, body_fields: Fields) -> ColumnRow | None:
    """Return the columns of `request`; None if it has only its API's own field.

    Raises:
        ShareGPTError: A column is in ShareGPT format.
    """
    has_columns = get_json_type(body_fields.get("input")) is dict or any(
        is_object_list(body_fields[name])
        for name in _DATASET_COLUMNS.intersection(body_fields)
    )
    if not has_columns:
        return None
    data = request.data
    fields = decode_object(data) if isinstance(data, bytes) else dict(data)
    has_input_object = get_json_type(fields.get("input")) is dict
    columns = {}
    for name in CONVERSATION_COLUMNS:
        value = fields.get(name)
        if name == "input" and has_input_object:
            value = decode_fields(value).get("messages")
        messages = _decode_messages(value)
        if messages:
            columns[name] = messages
    has_nested_input = has_input_object and "input" in columns
    if has_nested_input or not _DATASET_COLUMNS.isdisjoint(columns):
        return ColumnRow(fields, columns)
    return None


def rewrite_columns(
    row: ColumnRow, policy: Policy, *, is_training_row: bool
) -> tuple[Fields, list[RewriteResult]]:
    """Rewrite every conversation of `row`.

    Returns:
        The fields of the new row, and a result for each new column.

    Raises:
        BlankTurnError: A training row would get an unmasked blank assistant turn.
    """
    rewriter = _ColumnRewriter(row, policy)
    fields: dict[str, Any] = dict(row.fields)
    results = []
    for name, messages in row.columns.items():
        new_messages, result = rewriter.rewrite_column(name)
        if result is None:
            continue
        if is_training_row and policy.alternate and not rewriter.is_masked(name):
            reject_blank_turns(messages, new_messages)
        results.append(result)
        if get_json_type(fields[name]) is dict:
            fields[name] = decode_fields(fields[name]) | {"messages": new_messages}
        elif type(fields[name]) is tuple:
            fields[name] = tuple(new_messages)
        else:
            fields[name] = new_messages
    return fields, results


type _ColumnResult = tuple[Messages, RewriteResult | None]


class _ColumnRewriter:
    def __init__(self, row: ColumnRow, policy: Policy) -> None:
        self._row = row
        self._policy = policy
        self._prompt_name = _find_prompt_column(row.columns)
        self._prompt = row.columns.get(self._prompt_name, [])
        self._rewritten_prompt = self._rewrite_messages(self._prompt)

    def is_masked(self, name: str) -> bool:
        """Return whether trainers compute no loss on the column `name`."""
        return name == self._prompt_name and has_completion_column(self._row.fields)

    def rewrite_column(self, name: str) -> _ColumnResult:
        messages = self._row.columns[name]
        if name == self._prompt_name:
            return self._rewritten_prompt
        if name in COMPLETION_COLUMNS and self._is_completion(name):
            return self._rewrite_completion(messages)
        return self._rewrite_messages(messages)

    def _is_completion(self, name: str) -> bool:
        """Tell a completion from a whole conversation, which repeats the prompt."""
        columns = self._row.columns
        messages = columns[name]
        if self._prompt:
            return not _has_same_opening(messages, self._prompt)
        if name not in ("chosen", "rejected"):
            return True
        if _get_role(messages[0]) != "assistant":
            return False
        # Two whole conversations may start with the assistant's greeting.
        return len(messages) == 1 or not _has_equal_messages(
            columns.get("chosen", [])[:1], columns.get("rejected", [])[:1]
        )

    def _rewrite_completion(self, messages: Messages) -> _ColumnResult:
        if self._prompt:
            new_prompt, _ = self._rewritten_prompt
            conversation, result = self._rewrite_messages(self._prompt + messages)
            completion = conversation[len(new_prompt) :]
            if _has_equal_messages(conversation[: len(new_prompt)], new_prompt):
                is_unchanged = _has_equal_messages(completion, messages)
                return completion, (None if is_unchanged else result)
        # Text would cross into the prompt, which other completions share.
        return self._rewrite_messages(messages, is_continuation=True)

    def _rewrite_messages(
        self, messages: Messages, *, is_continuation: bool = False
    ) -> _ColumnResult:
        body = {"model": self._row.fields.get("model"), "messages": messages}
        request = parse_request(body, CHAT)
        request.is_continuation = is_continuation
        result = rewrite_request(request, self._policy)
        if result is None:
            return messages, None
        return result.body["messages"], result


def _find_prompt_column(columns: dict[str, Messages]) -> str:
    """Return the name of the column that completions continue; "" if there is none."""
    for name in PROMPT_COLUMNS:
        if name in columns and (
            name in ("prompt", "input") or _get_role(columns[name][-1]) != "assistant"
        ):
            return name
    return ""


def _decode_messages(value: Value) -> Messages:
    """Return the items of `value` if they are chat messages, or else no items."""
    if not is_object_list(value) or not is_non_empty(value):
        return []
    messages = list(decode_list(value))
    for message in (messages[0], messages[-1]):
        fields = _get_message_fields(message)
        if not fields.get("role") and fields.keys() >= {"from", "value"}:
            raise ShareGPTError
    return messages if _get_role(messages[0]) else []


def _get_message_fields(message: Value) -> Fields:
    return get_fields(to_record(message, Item))


def _get_role(message: Value) -> str:
    return to_record(message, Item).role or ""


def _has_same_opening(messages: Messages, prompt: Messages) -> bool:
    """Compare the first messages, or else the first turns after the instructions.

    Two conversations with one prompt may differ in their system messages.
    """
    if _has_equal_messages(messages[:1], prompt[:1]):
        return True
    first_turn = list(dropwhile(_is_instruction, messages))[:1]
    prompt_turn = list(dropwhile(_is_instruction, prompt))[:1]
    return (
        _is_instruction(messages[0])
        and bool(prompt_turn)
        and _has_equal_messages(first_turn, prompt_turn)
    )


def _is_instruction(message: Value) -> bool:
    return _get_role(message) in INSTRUCTION_ROLES


def _has_equal_messages(first: Messages, second: Messages) -> bool:
    """Compare by value, because a rewrite may reorder keys."""
    return first == second or decode_value(first) == decode_value(second)
