"""Parses one request, as bytes or as Python objects, and applies a policy to it."""

from codecs import BOM_UTF8
from collections.abc import Mapping
from copy import replace
from time import perf_counter
from typing import Any

from msgspec import DecodeError, Struct, ValidationError

from .apis import Dialect
from .body.limits import MAX_VALUE_COUNT, build_nesting_error, check_value_count
from .body.records import get_fields, to_python
from .body.values import ABSENT, DECODE_ERRORS, decode_string
from .conversation.exchanges import Conversation
from .conversation.placement import place_instructions, rename_instructions
from .conversation.windows import parse_around_instructions
from .errors import BodyParseError, BodyTooLargeError
from .policy import METADATA_FIELDS, Policy
from .repairs import RepairGroups, apply_repairs, select_repairs
from .report import ChangeLog, Report

_MOVING_PLACEMENTS = frozenset({"hoist", "inline", "hoist-only", "hoist-all"})
_MIN_SKIPPABLE_COUNT = 7  # fewer items are parsed faster than they are searched


class ParsedRequest(Struct, gc=False):
    """A request that can be rewritten any number of times.

    Attributes:
        data: The JSON that was scanned, decompressed and with no BOM, or the mapping
            that was read. It has no lone surrogate.
        body: Its record, which must not be changed.
        seconds: The time that parsing took.
        is_frame: It is a WebSocket frame.
        is_continuation: Its conversation continues one that it does not include.
    """

    dialect: Dialect
    data: Any
    body: Any
    model: str
    had_lone_surrogates: bool
    seconds: float
    is_frame: bool = False
    is_continuation: bool = False


class RewriteResult(Struct, gc=False):
    """A rewritten request.

    Attributes:
        body: The new body: uncompressed bytes, or a dict if a mapping was parsed. That
            shares its unchanged values with the mapping.
    """

    body: Any
    request: ParsedRequest
    policy: Policy
    report: Report


def parse_request(
    data: bytes | Mapping[str, Any],
    dialect: Dialect,
    max_body_size: int = 1 << 62,
    encoding: str = "",
) -> ParsedRequest:
    """Parse `data`: a mapping, or a JSON body whose Content-Encoding is `encoding`.

    Raises:
        RequestError: The body exceeds a limit and must be rejected.
        BodyParseError: The body is not a JSON object and must be forwarded as it is.
        ValueError: The mapping contains itself.
    """
    start_time = perf_counter()
    if not isinstance(data, bytes):
        return _read_mapping(data, dialect)
    if len(data) > max_body_size:
        raise BodyTooLargeError(max_body_size)
    if encoding:
        from .body.compression import decompress_body  # zstd is slow to import

        data = decompress_body(data, encoding, max_body_size)
    if len(data) > 2 * MAX_VALUE_COUNT:  # a value and its comma take at least two bytes
        check_value_count(data, dialect.items_field)
    data = data.removeprefix(BOM_UTF8)
    had_lone_surrogates = False
    try:
        try:
            body = dialect.scanner.scan_body(data)
        except DecodeError as error:
            data = _replace_surrogates(data, error)
            body = dialect.scanner.scan_body(data)
            had_lone_surrogates = True
    except DECODE_ERRORS as error:
        raise BodyParseError(str(error)) from None
    except RecursionError:
        raise build_nesting_error() from None
    model = decode_string(body.model)
    seconds = perf_counter() - start_time
    return ParsedRequest(dialect, data, body, model, had_lone_surrogates, seconds)


def _replace_surrogates(data: bytes, error: DecodeError) -> bytes:
    """Return `data` with its lone surrogates replaced. Raise `error` if it has none."""
    from .body.surrogates import replace_lone_surrogates

    new_data = (
        None if isinstance(error, ValidationError) else replace_lone_surrogates(data)
    )
    if new_data is None:
        raise error
    return new_data


def _read_mapping(data: Mapping[str, Any], dialect: Dialect) -> ParsedRequest:
    from .body.surrogates import replace_surrogates_in_value

    start_time = perf_counter()
    fields = {
        name: data[name] for name in dialect.scanner.inspected_fields if name in data
    }
    try:
        valid_fields = replace_surrogates_in_value(fields)
    except RecursionError:
        raise ValueError(
            "the request contains itself, or is nested too deeply"
        ) from None
    had_lone_surrogates = valid_fields is not fields
    if had_lone_surrogates:
        data = {**data, **valid_fields}
    metadata = {name: data[name] for name in METADATA_FIELDS if name in data}
    body = dialect.scanner.read_fields(metadata | valid_fields)
    model = decode_string(body.model)
    seconds = perf_counter() - start_time
    return ParsedRequest(dialect, data, body, model, had_lone_surrogates, seconds)


def rewrite_request(
    request: ParsedRequest, policy: Policy, policy_source: str = ""
) -> RewriteResult | None:
    """Rewrite `request` under `policy`. Every call gives the same body.

    Returns:
        None if the original body must be forwarded.

    Raises:
        RequestError: A nested value exceeds a limit.
    """
    start_time = perf_counter()
    dialect = request.dialect
    items = dialect.get_items(request.body)
    if items is None or policy.placement == "off":
        return None
    body = request.body.__replace__()
    context = dialect.get_context(body, policy, request.is_frame)
    if request.is_continuation:
        context = replace(context, is_continuation=True)
    changes = ChangeLog()
    conversation = Conversation(dialect, body, items, [], policy, context, changes)
    repairs = select_repairs(policy.steps)
    try:
        if not items or type(items[0]) is not list:
            new_items = _rewrite_items(conversation, repairs)
        elif dialect.supports_batches:
            new_items = _rewrite_batch(conversation, repairs)
        else:
            return None
        if repairs.on_request:
            apply_repairs(conversation, repairs.on_request)
    except RecursionError:  # a nested value is decoded deeper in the stack
        raise build_nesting_error() from None
    if request.had_lone_surrogates:
        changes.repair_names.insert(0, "half-surrogates")
    if new_items is not items:
        setattr(body, dialect.items_field, new_items)
    elif not changes.repair_names:
        return None
    if isinstance(request.data, bytes):
        new_body: Any = dialect.scanner.encode_body(body)
    else:
        new_body = _build_mapping(request, body)
    seconds = request.seconds + perf_counter() - start_time
    report = changes.build_report(
        dialect.api, request.model, policy, policy_source, seconds
    )
    return RewriteResult(new_body, request, policy, report)


def _rewrite_batch(batch: Conversation, repairs: RepairGroups) -> list[Any]:
    """Return the new conversations of `batch`, or its own if nothing changed."""
    rows = []
    for row in batch.items:
        if type(row) is list:
            conversation = replace(batch, items=row, changes=ChangeLog())
            row = _rewrite_items(conversation, repairs)
            batch.changes.extend(conversation.changes)
        rows.append(row)
    return rows if batch.changes.moves or batch.changes.repair_names else batch.items


def _rewrite_items(conversation: Conversation, repairs: RepairGroups) -> list[Any]:
    """Return the new items of `conversation`, or its own if nothing changed."""
    dialect = conversation.dialect
    items = conversation.items
    policy = conversation.policy
    if repairs.reads_parts or len(items) < _MIN_SKIPPABLE_COUNT:
        conversation.parts = dialect.parse_items(items, 0, len(items))
    else:
        conversation.parts = parse_around_instructions(dialect, items)
    if repairs.before_placement:
        apply_repairs(conversation, repairs.before_placement)
    if policy.placement in _MOVING_PLACEMENTS or not policy.system_role:
        place_instructions(conversation)
    elif policy.placement == "rename":
        rename_instructions(conversation)
    if repairs.after_placement:
        apply_repairs(conversation, repairs.after_placement)
    if conversation.changes.moves or conversation.changes.repair_names:
        return dialect.write_parts(conversation.parts)
    return items


def _build_mapping(request: ParsedRequest, body: Any) -> dict[str, Any]:
    """Return the fields of `request`, with those that `body` has changed."""
    fields = dict(request.data)
    old_fields = get_fields(request.body)
    new_fields = get_fields(body)
    for name in old_fields.keys() - new_fields.keys():
        del fields[name]
    for name, value in new_fields.items():
        if value is not old_fields.get(name, ABSENT):
            value = to_python(value)
            fields[name] = tuple(value) if type(fields.get(name)) is tuple else value
    return fields
