"""Rejects a body that would take far more memory to decode than it takes to send."""

import os
from collections.abc import Iterator

from ..errors import BodyParseError, RequestError

MAX_VALUE_COUNT = 1_000_000

_WINDOW_BYTES = 512
_WINDOWS_PER_SAMPLE = 256
_CHUNK_BYTES = 1 << 20


def check_value_count(body: bytes, items_field: str) -> None:
    """Raise RequestError if `body` has too many JSON values.

    An exact count costs several scans, so it runs only if a sample calls for it.

    Raises:
        BodyParseError: `body` has too many, but no `items_field`, so it is no request.
    """
    if _estimate_comma_count(body) <= MAX_VALUE_COUNT // 2:
        return
    comma_count = 0
    for chunk in _iter_without_strings(body):
        comma_count += chunk.count(b",")
        if comma_count >= MAX_VALUE_COUNT:
            break
    else:
        return
    if f'"{items_field}"'.encode() not in body:
        # For example, a table that is sent to /invocations.
        raise BodyParseError(
            f"over {MAX_VALUE_COUNT:,} JSON values, and no {items_field!r} field"
        )
    message = f"The request body has over {MAX_VALUE_COUNT:,} JSON values."
    raise RequestError(413, "too_many_values", message)


def build_nesting_error() -> RequestError:
    """Build the refusal of a body whose scan raised RecursionError."""
    message = "The request body is nested too deeply to be parsed."
    return RequestError(400, "nested_too_deeply", message)


def _estimate_comma_count(body: bytes) -> int:
    """Count the commas in one window of every 256, which no sender can predict."""
    sample_count = len(body) // (_WINDOWS_PER_SAMPLE * _WINDOW_BYTES) + 1
    comma_count = 0
    for sample_index, window_index in enumerate(os.urandom(sample_count)):
        start = (_WINDOWS_PER_SAMPLE * sample_index + window_index) * _WINDOW_BYTES
        comma_count += body.count(b",", start, start + _WINDOW_BYTES)
    return _WINDOWS_PER_SAMPLE * comma_count


def _iter_without_strings(body: bytes) -> Iterator[bytes]:
    """Yield `body` in chunks, with its JSON strings removed."""
    is_in_string = 0
    start = 0
    while start < len(body):
        chunk = body[start : start + _CHUNK_BYTES]
        chunk = chunk.replace(rb"\\", b"__").replace(rb"\"", b"__")
        pieces = chunk.split(b'"')
        yield b"".join(pieces[is_in_string::2])
        is_in_string ^= (len(pieces) - 1) % 2
        start += _CHUNK_BYTES + chunk.endswith(b"\\")  # skip the rest of a split escape
