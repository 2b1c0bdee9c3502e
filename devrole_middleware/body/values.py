"""Reads and builds JSON values. Only this module and `records` know their two forms.

A value from a scanned body is `Raw`, an undecoded view of the body's bytes. A value
from `rewrite()` or from a repair is a Python object. A missing field is ABSENT.
"""

import re
import struct
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any

from msgspec import UNSET, DecodeError, Raw, defstruct, json

from ..errors import RequestError

type Value = Any
type Fields = dict[str, Value]
type String = str | Raw  # an empty one is always "", so that it is false

MAX_ITEM_COUNT = 100_000  # Anthropic's own limit
MAX_FIELD_COUNT = 10_000

ABSENT: Any = UNSET
NO_FIELDS: Fields = {}  # shared, so it must not be changed
DECODE_ERRORS = (DecodeError, UnicodeDecodeError)

_NULL = Raw(b"null")
_QUOTE = ord('"')
_TYPE_BY_CHARACTER: dict[str, type] = {'"': str, "[": list, "{": dict, "n": NoneType}
_TYPE_BY_FIRST_BYTE = [_TYPE_BY_CHARACTER.get(chr(byte), object) for byte in range(256)]
_BOOLEAN_BY_JSON = {b"true": True, b"false": False}
_ESCAPED_ASCII = re.compile(rb"\\u00([0-7][0-9a-fA-F])")
_match_empty_value = re.compile(rb'null|false|""|\[\s*\]|\{\s*\}').match
_match_blank_string = re.compile(rb'"(?:\s|\\[nrt])*+"').fullmatch
_match_object_list = re.compile(rb"\[\s*[{\]]").match

# This is faster than a memoryview.
_unpack_first_byte: Callable[[Raw], tuple[int, ...]] = struct.Struct("B").unpack_from
_encode = json.Encoder().encode
_decode_list = json.Decoder(list[Raw]).decode
_decode_object = json.Decoder(dict[str, Raw]).decode
_decode_string = json.Decoder(str).decode
_validate_object = json.Decoder(defstruct("AnyObject", [], gc=False)).decode


def get_json_type(value: Value) -> type:
    """Return `str`, `list`, `dict`, `NoneType` for null or ABSENT, or else `object`."""
    if type(value) is Raw:
        return _TYPE_BY_FIRST_BYTE[_unpack_first_byte(value)[0]]
    if isinstance(value, str):
        return str
    if value is None or value is ABSENT:
        return NoneType
    if isinstance(value, (list, tuple)):
        return list
    return dict if isinstance(value, Mapping) else object


def is_null(value: Value) -> bool:
    """Return whether `value` is null or ABSENT."""
    if type(value) is Raw:
        return value == _NULL
    return value is None or value is ABSENT


def is_non_empty(value: Value) -> bool:
    """Return whether `value` is present and is not null, false, "", [] or {}."""
    if value is ABSENT or value is None or value is False:
        return False
    if type(value) is Raw:
        return not _match_empty_value(value)
    return not isinstance(value, (str, list, tuple, Mapping)) or len(value) > 0


def is_object_list(value: Value) -> bool:
    """Return whether `value` is a list that is empty or starts with an object."""
    if type(value) is Raw:
        return bool(_match_object_list(value))
    if not isinstance(value, (list, tuple)):
        return False
    if value and type(value[0]) is Raw:
        return get_json_type(value[0]) is dict
    return not value or not isinstance(value[0], (str, int, float, list, NoneType))


def get_string(value: Value) -> String | None:
    """Return `value`, still undecoded, if it is a string. Otherwise return None."""
    if type(value) is Raw:
        if _unpack_first_byte(value)[0] != _QUOTE:
            return None
        return value if len(value) > 2 else ""
    return value if isinstance(value, str) else None


def is_blank(string: String) -> bool:
    """Return whether `string` has only ASCII whitespace."""
    if isinstance(string, Raw):
        return bool(_match_blank_string(string))
    return not string.strip(" \n\r\t")


def has_prefix(string: String, prefix: str) -> bool:
    """Return whether `string` starts with `prefix`, which is ASCII with no escapes."""
    if isinstance(string, str):
        return string.startswith(prefix)
    view = memoryview(string)
    if view[1] != ord(prefix[0]) and view[1] != ord("\\"):
        return False
    start = bytes(view[1 : 1 + 6 * len(prefix)])
    start = _ESCAPED_ASCII.sub(lambda match: bytes([int(match[1], 16)]), start)
    return start.startswith(prefix.encode())


def join_paragraphs(strings: Sequence[String]) -> String:
    """Join the non-empty `strings`, with a blank line between each two.

    No string is decoded, because escaped JSON can be joined as it is.
    """
    if len(strings) == 1:
        return strings[0]
    for string in strings:
        if type(string) is Raw:
            break
    else:
        return "\n\n".join([string for string in strings if string])  # type: ignore[misc]
    pieces: list[bytes | memoryview] = [b'"']
    for string in strings:
        if type(string) is Raw:
            pieces += (memoryview(string)[1:-1], rb"\n\n")
        elif string:
            pieces += (_encode(string)[1:-1], rb"\n\n")
    pieces[-1] = b'"'
    return Raw(b"".join(pieces))


def enclose_string(prefix: str, string: String, suffix: str) -> String:
    """Return `string` between `prefix` and `suffix`, without decoding it."""
    if type(string) is not Raw:
        return prefix + string + suffix
    text = memoryview(string)[1:-1]
    return Raw(b"".join((_encode(prefix)[:-1], text, _encode(suffix)[1:])))


def decode_string(value: Value) -> str:
    """Return the string in `value`, or an empty string for any other type."""
    if type(value) is not Raw:
        return value if isinstance(value, str) else ""
    try:
        return _decode_string(value)
    except UnicodeDecodeError:
        return _decode_string(format_json(value))
    except DecodeError:
        return ""


def is_encoded_object(value: Value) -> bool:
    """Return whether `value` is a string that holds a JSON object."""
    try:
        _validate_object(_decode_string(value) if type(value) is Raw else value)
    except (*DECODE_ERRORS, RecursionError, TypeError, UnicodeEncodeError):
        return False
    return True


def decode_boolean(value: Value) -> bool | None:
    """Return the boolean in `value`, or None for any other type."""
    if type(value) is Raw and len(value) <= len(b"false"):
        return _BOOLEAN_BY_JSON.get(bytes(value))
    return value if isinstance(value, bool) else None


def decode_list(value: Value, max_length: int = MAX_ITEM_COUNT) -> Sequence[Value]:
    """Return the elements of `value`, which must be a list.

    Raises:
        RequestError: The list has over `max_length` elements.
    """
    elements: Sequence[Value] = _decode_list(value) if type(value) is Raw else value
    if len(elements) > max_length:
        raise build_item_count_error()
    return elements


def decode_object(data: Raw | bytes | memoryview) -> Fields:
    """Return the fields of the JSON object `data`, or raise one of DECODE_ERRORS."""
    fields = _decode_object(data)
    if len(fields) > MAX_FIELD_COUNT:
        message = f"The request or an item has over {MAX_FIELD_COUNT:,} fields."
        raise RequestError(413, "too_many_fields", message)
    return fields


def decode_fields(value: Value) -> Fields:
    """Return a new dict of the object in `value`; an empty one for any other type."""
    if value is ABSENT or get_json_type(value) is not dict:
        return {}
    if type(value) is not Raw:
        return dict(value)
    try:
        return decode_object(value)
    except DECODE_ERRORS:  # a name is not UTF-8; a repair must keep the other fields
        return decode_object(format_json(value).encode())


def decode_value(value: Value) -> Any:
    """Return `value` with every `Raw` in it decoded, so that it can be compared."""
    if type(value) is Raw:
        return json.decode(value)
    if type(value) is list:
        return [decode_value(element) for element in value]
    if type(value) is dict:
        return {name: decode_value(field) for name, field in value.items()}
    return value


def format_json(value: Value) -> str:
    """Return the JSON text of `value`.

    Raises:
        TypeError: `value` is a Python object that JSON cannot represent.
    """
    if type(value) is Raw:
        return bytes(value).decode(errors="replace")
    import json as standard_json  # msgspec would write bytes as Base64

    value = None if value is ABSENT else value
    return standard_json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def view_json(value: Value) -> Raw | bytes:
    """Return the JSON of `value` in UTF-8, with no copy if it is undecoded.

    Raises:
        TypeError: `value` is a Python object that JSON cannot represent.
    """
    return value if type(value) is Raw else _encode(value)


def parse_json_like(text: str, example: Value) -> Value:
    """Return the valid JSON `text` as a value of the same form as `example`."""
    return Raw(text) if type(example) is Raw else json.decode(text)


def build_item_count_error() -> RequestError:
    message = f"The request has over {MAX_ITEM_COUNT:,} messages, items or blocks."
    return RequestError(413, "too_many_items", message)
