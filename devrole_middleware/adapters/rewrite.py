"""`rewrite()`, for programs with no server."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

from ..apis import DIALECTS, Dialect, Json
from ..body.values import ABSENT
from ..datasets.columns import CONVERSATION_COLUMNS
from ..datasets.detection import CHAT, DETECTION_FIELDS
from ..datasets.errors import BlankTurnError
from ..datasets.rows import Row, parse_row, rewrite_row
from ..datasets.tables import restore_block_content, split_batch
from ..errors import BodyParseError, RequestError, require_choice
from ..pipeline import call_rewrite_hook
from ..policy import METADATA_FIELDS, Placement, Policy, as_policy
from ..report import Report

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))
_ROW_FIELDS = (*CONVERSATION_COLUMNS, "weight")
_EXPECTED_INPUT = "a list of messages, or a mapping such as {'messages': [...]}"


@overload
def rewrite[Body: (bytes, str, list[Any], tuple[Any, ...], dict[str, Any])](
    body: Body,
    api: str | None = None,
    policy: Policy | Placement | None = None,
    *,
    on_rewrite: Callable[[Report], object] | None = None,
) -> Body: ...
@overload
def rewrite(
    body: Mapping[str, Any],
    api: str | None = None,
    policy: Policy | Placement | None = None,
    *,
    on_rewrite: Callable[[Report], object] | None = None,
) -> Mapping[str, Any]: ...
def rewrite(
    body: Any,
    api: str | None = None,
    policy: Policy | Placement | None = None,
    *,
    on_rewrite: Callable[[Report], object] | None = None,
) -> Any:
    """Rewrite a conversation, a request or a dataset row, and return the same type.

    `body` is never modified. It is returned itself if it needs no change, or if it
    is JSON text that cannot be parsed.

    Args:
        body: A list or tuple of messages, a mapping, or its JSON as `str` or `bytes`.
        api: `chat`, `responses`, `messages` or `ollama`; None to detect it.
        policy: A `Policy` or a placement. The default is `inline` for a training
            row, and otherwise `hoist`.
        on_rewrite: Called with the `Report` of each conversation that changed.

    Raises:
        ValueError: The conversation has an unsupported format, or exceeds a limit.
        TypeError: `body` has an unsupported type.
    """
    dialect = None
    if api is not None:
        dialect = DIALECTS.get(api) or DIALECTS[require_choice("api", api, DIALECTS)]
    is_list = isinstance(body, list | tuple)
    rewriter = _Rewriter(
        dialect or (CHAT if is_list else None),
        None if policy is None else as_policy(policy),
        on_rewrite,
        is_list=is_list,
        is_policy_object=isinstance(policy, Policy),
    )
    if isinstance(body, bytes | bytearray):
        return rewriter.rewrite_json(bytes(body)) or body
    if isinstance(body, str):
        # A lone surrogate becomes its JSON escape.
        data = body.encode(errors="backslashreplace")
        new_data = rewriter.rewrite_json(data)
        return new_data.decode() if new_data else body
    if isinstance(body, Mapping):
        return rewriter.rewrite_mapping(body)
    if isinstance(body, list | tuple):
        return rewriter.rewrite_items(body)
    message = f"rewrite() expected {_EXPECTED_INPUT}, not {type(body).__name__}"
    if hasattr(body, "to_dict"):  # a pandas row or frame, or a whole dataset
        raise ValueError(f"{message}; pass one row at a time, as a dict of lists")
    raise TypeError(message)


@dataclass(slots=True)
class _Rewriter:
    """The arguments of one call to `rewrite`.

    Attributes:
        is_list: `body` is a list or tuple of messages.
        is_policy_object: `policy` was a `Policy`, whose `hoist` may be its default.
    """

    dialect: Dialect | None
    policy: Policy | None
    on_rewrite: Callable[[Report], object] | None
    is_list: bool
    is_policy_object: bool

    def rewrite_json(self, data: bytes) -> bytes | None:
        """Return the new JSON; None if `data` needs no change or cannot be parsed."""
        try:
            return self._rewrite_row(parse_row(data, self.dialect))  # type: ignore[no-any-return]
        except BodyParseError:
            return None
        except RequestError as error:
            if error.status == 413:
                raise
            return None

    def rewrite_mapping(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        field_names = self._list_field_names(row)
        batch = split_batch(row, field_names)
        if batch:
            changes = self._rewrite_batch(batch)
        else:
            changes = self._rewrite_fields(row, field_names)
        if not changes:
            return row
        if isinstance(row, dict):
            return _apply_changes(row, changes)
        requires_strings = self.policy and "text-blocks" in self.policy.repairs
        for name, value in changes.items():
            if value is ABSENT:  # `Dataset.map` would restore a missing column
                changes[name] = None
            elif not requires_strings:
                changes[name] = restore_block_content(row.get(name), value)
        # A lazy row's `|` leaves its other columns, such as images, undecoded.
        return (row if hasattr(row, "__or__") else dict(row)) | changes  # type: ignore[no-any-return, operator]

    def rewrite_items(self, items: Sequence[Any]) -> Sequence[Any]:
        if items and _is_row(items[0]):
            raise ValueError(
                f"rewrite() expected {_EXPECTED_INPUT}, not a list of rows; call it "
                "on each row"
            )
        dialect = self.dialect or CHAT
        request = {dialect.items_field: list(items)}
        changes = self._rewrite_fields(request, [dialect.items_field])
        if not changes:
            return items
        new_items = (request | changes)[dialect.items_field]
        if dialect.system_field in changes:  # a list has no such field
            system_prompt = changes[dialect.system_field]
            new_items = [{"role": "system", "content": system_prompt}, *new_items]
        return tuple(new_items) if isinstance(items, tuple) else new_items

    def _list_field_names(self, row: Mapping[str, Any]) -> list[str]:
        """List the fields of `row` that a rewrite may read."""
        if self.dialect:
            names = {*_ROW_FIELDS, *self.dialect.scanner.inspected_fields}
        else:
            names = {*_ROW_FIELDS, *DETECTION_FIELDS}
            for dialect in DIALECTS.values():
                if dialect.items_field in row:
                    names.update(dialect.scanner.inspected_fields)
        if self.policy and "metadata-fields" in self.policy.repairs:
            names.update(METADATA_FIELDS)
        return [name for name in row if name in names]

    def _rewrite_batch(self, rows: list[Json]) -> Json:
        """Rewrite `rows`, and return each column that changed."""
        all_changes = [self._rewrite_fields(row, list(row)) for row in rows]
        new_rows = [
            _apply_changes(row, changes)
            for row, changes in zip(rows, all_changes, strict=True)
        ]
        names = {name for changes in all_changes for name in changes}
        return {name: [row.get(name) for row in new_rows] for name in sorted(names)}

    def _rewrite_fields(self, row: Mapping[str, Any], field_names: list[str]) -> Json:
        """Rewrite the fields `field_names` of `row`, and return those that changed.

        A removed field has the value ABSENT.
        """
        fields = {name: row[name] for name in field_names}
        for name, value in fields.items():
            _validate_column_type(name, value)
        parsed_row = parse_row(fields, self.dialect)
        if parsed_row.has_conversation():
            parsed_row.validate_conversation()
        new_fields = self._rewrite_row(parsed_row) or fields
        changes = dict.fromkeys(fields.keys() - new_fields.keys(), ABSENT)
        for name, value in new_fields.items():
            if value is not fields.get(name, ABSENT):
                changes[name] = value
        return changes

    def _rewrite_row(self, row: Row) -> Any:
        # With an explicit API, a final assistant turn may be a request's prefill.
        is_training_row = (
            self.dialect is None or row.column_row is not None
        ) and row.is_training_row()
        policy = self.policy or self._select_default_policy(
            row, is_training_row=is_training_row
        )
        try:
            body, results = rewrite_row(row, policy, is_training_row=is_training_row)
        except BlankTurnError as error:
            _emit_warning(f"rewrite() left a row unchanged: {error}")
            return None
        if (
            is_training_row
            and self.is_policy_object
            and any(result.report.hoisted for result in results)
        ):
            _emit_warning(
                "rewrite() hoisted an instruction in a training row, so earlier "
                "answers may now disobey it; pass 'inline' as the placement of "
                "Policy or Policy.from_template"
            )
        if self.on_rewrite:
            for result in results:
                call_rewrite_hook(self.on_rewrite, result.report)
        return body

    def _select_default_policy(self, row: Row, *, is_training_row: bool) -> Policy:
        if self.dialect and not is_training_row:
            is_request = self.is_list or bool(row.request.model)
            is_training_row = row.is_training_row(may_end_on_prefill=is_request)
        return as_policy("inline" if is_training_row else "hoist")


def _apply_changes(row: Mapping[str, Any], changes: Json) -> Json:
    fields = {**row, **changes}
    return {name: value for name, value in fields.items() if value is not ABSENT}


def _emit_warning(message: str) -> None:
    warnings.warn(message, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def _is_row(item: object) -> bool:
    return (
        isinstance(item, Mapping)
        and "role" not in item
        and any(isinstance(item.get(name), list) for name in CONVERSATION_COLUMNS)
    )


def _validate_column_type(name: str, value: object) -> None:
    """Reject a conversation that is an array, or a list column that is no list."""
    if name not in CONVERSATION_COLUMNS or isinstance(value, list | tuple | None):
        return
    is_json_text = isinstance(value, str) and name == "conversations"
    if name == "messages" or is_json_text or getattr(value, "dtype", None) == "object":
        raise ValueError(
            f"rewrite() expected a list of messages in {name!r}, "
            f"not {type(value).__name__}"
        )
