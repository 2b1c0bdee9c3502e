"""Decodes the files and the hosted tools' output that several APIs embed alike."""

from binascii import a2b_base64
from typing import Any
from urllib.parse import unquote_to_bytes

from ..body.values import (
    DECODE_ERRORS,
    Fields,
    Value,
    decode_string,
    decode_value,
    format_json,
    view_json,
)
from ..conversation.content import Text, enclose_in_tags
from ..conversation.model import Attachment

_BINARY_TYPES = ("application/pdf", "image/", "audio/", "video/")


def parse_file(fields: Fields) -> Attachment:
    """Parse the `fields` of a file in OpenAI's format."""
    attributes = {"title": fields.get("filename"), "source": fields.get("file_url")}
    data = decode_string(fields.get("file_data"))
    if not data.startswith("data:"):
        return Attachment("document", attributes, decode_base64_text(data, ""))
    header, _, data = data.removeprefix("data:").partition(",")
    if header.endswith(";base64"):
        return Attachment("document", attributes, decode_base64_text(data, header))
    return Attachment("document", attributes, _decode_text(unquote_to_bytes(data)))


def decode_base64_text(data: str, media_type: str) -> str | None:
    """Return the text in Base64 `data`; None if it is missing or is not UTF-8 text."""
    if not data or media_type.startswith(_BINARY_TYPES):
        return None
    try:
        return _decode_text(a2b_base64(data))
    except ValueError:
        return None


def _decode_text(data: bytes) -> str | None:
    if data.startswith(b"%PDF-") or b"\0" in data:
        return None
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None


def format_hosted_value(value: Value, tag: str, name: Value) -> Text:
    """Write `value`, from the call or result of the tool `name`, as JSON in `tag`."""
    return enclose_in_tags([Text(format_readable_json(value))], tag, {"name": name})


def format_readable_json(value: Value) -> str:
    """Return the JSON of `value`, less what a model cannot read."""
    try:
        return format_json(_remove_opaque_data(decode_value(value)))
    except DECODE_ERRORS:  # a string is not UTF-8, or a number is out of range
        return bytes(view_json(value)).decode(errors="replace")


def _remove_opaque_data(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_remove_opaque_data(element) for element in value]
    if not isinstance(value, dict):
        return value
    is_base64 = value.get("type") == "base64"
    return {
        name: _remove_opaque_data(field)
        for name, field in value.items()
        if not name.startswith("encrypted_") and not (is_base64 and name == "data")
    }
