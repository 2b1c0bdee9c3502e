"""Repairs lone surrogates, which JavaScript sends when it truncates inside an emoji."""

import re
from collections.abc import Mapping

from msgspec import msgpack

from .values import Value

_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(
    rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW)
)
_MAX_REPLACEMENT_COUNT = 100_000  # each one costs memory
# Copying the strings in C is the fastest way to find one that is not valid Unicode.
_validate_strings = msgpack.Encoder(
    enc_hook=lambda value: dict(value) if isinstance(value, Mapping) else None
).encode


def replace_lone_surrogates(body: bytes) -> bytes | None:
    """Return the JSON `body` with U+FFFD for each lone surrogate; None if none."""
    if b"\0" in body:
        return None  # it is not JSON, and NUL stands for an escaped backslash below
    masked_body = body.replace(rb"\\", b"\0\0")
    result, count = _LONE_SURROGATE.subn(
        rb"\\ufffd", masked_body, _MAX_REPLACEMENT_COUNT
    )
    return result.replace(b"\0", b"\\") if count else None


def replace_surrogates_in_value(value: Value) -> Value:
    """Return the Python `value` with U+FFFD for each lone surrogate; itself if none.

    Raises:
        RecursionError: `value` contains itself.
    """
    try:
        _validate_strings(value)
    except UnicodeEncodeError:
        pass
    except OverflowError, TypeError, ValueError:  # such as an integer over 64 bits
        return value
    else:
        return value
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, Mapping):
        return {name: replace_surrogates_in_value(value[name]) for name in value}
    if isinstance(value, (list, tuple)):
        return [replace_surrogates_in_value(element) for element in value]
    return value
