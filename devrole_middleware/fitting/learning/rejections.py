"""Recognises a rejection from the start of a response.

Neither the status nor the wording identifies the cause: a template's exception is a
400 on LM Studio, a 404 on mlx-lm, a 422 on TGI, a 500 on `transformers serve`, and an
empty stream on llama-cpp-python. This module only selects the responses to test.
"""

import re
from codecs import BOM_UTF8
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, json

from ...body.compression import decompress_body
from ...errors import BodyParseError, RequestError

FIRST_EVENT_TIMEOUT_SECONDS = 2.0
MAX_PREFIX_BYTES = 64 << 10
REJECTION_STATUSES = frozenset({400, 404, 422, 500})

_STREAM_STARTS = (b"data:", b"event:", b"id:", b"retry:", b":")
_LINE_END = re.compile(rb"\r\n|\r|\n")
# The Messages API names an error's status by its type.
_STATUS_BY_ERROR_TYPE = {
    "authentication_error": 401,
    "permission_error": 403,
    "rate_limit_error": 429,
    "overloaded_error": 529,
}


def detect_rejection(
    status: int,
    content_type: str,
    prefix: bytes,
    *,
    is_complete: bool,
    content_encoding: str = "",
) -> bool | None:
    """Return whether a response is a rejection, or None if `prefix` is too short.

    Args:
        prefix: The bytes of the body so far. Only a 200 needs any.
        is_complete: `prefix` is the whole body.
    """
    if status != 200:
        return status in REJECTION_STATUSES
    if len(prefix) > MAX_PREFIX_BYTES:
        return False

    is_stream = "event-stream" in content_type or "ndjson" in content_type
    if prefix and content_encoding not in ("", "identity"):
        try:
            prefix = decompress_body(prefix, content_encoding, MAX_PREFIX_BYTES)
        except BodyParseError, RequestError:
            # Waiting for the end of a compressed stream would delay its first token.
            return False if is_stream or is_complete else None

    payload = _find_first_payload(prefix, is_complete=is_complete)
    if payload is None:
        return is_stream if is_complete else None
    error = _parse_error(*payload)
    return error is not None and _get_error_status(error) in REJECTION_STATUSES


def get_effective_status(status: int, body: bytes) -> int:
    """Return `status`, or for a 200 whose `body` is an error, that error's status."""
    if status != 200:
        return status
    payload = _find_first_payload(body, is_complete=True)
    error = {} if payload is None else _parse_error(*payload)
    return status if error is None else _get_error_status(error)


def extract_first_payload(body: bytes) -> bytes:
    """Return the data of the first event if `body` is a stream, or else `body`."""
    payload = _find_first_payload(body, is_complete=True)
    return payload[0] if payload else b""


def _find_first_payload(
    prefix: bytes, *, is_complete: bool
) -> tuple[bytes, bool] | None:
    """Return the first event's data or JSON value, and whether it is an `error` event.

    Return None if `prefix` does not contain it yet.
    """
    prefix = prefix.removeprefix(BOM_UTF8).lstrip()
    if prefix.startswith(b"{"):
        first_line, newline, _ = prefix.partition(b"\n")
        if newline and _decode_json(first_line) is not None:
            return first_line, False
        return (prefix, False) if is_complete else None
    is_partial_start = any(start.startswith(prefix) for start in _STREAM_STARTS)
    if not (is_partial_start or prefix.startswith(_STREAM_STARTS)):
        return prefix, False

    *lines, last_line = _LINE_END.split(prefix)
    if is_complete:
        lines += [last_line, b""]
    data_lines = []
    is_error_event = False
    for line in lines:
        field, _, value = line.partition(b":")
        if field == b"data":
            data_lines.append(value.strip())
        elif field == b"event":
            is_error_event = value.strip() == b"error"
        elif not line and (data_lines or is_error_event):
            return b"\n".join(data_lines), is_error_event
    return None


def _parse_error(data: bytes, is_error_event: bool) -> dict[str, Any] | None:
    """Return the fields of the error in `data`; None if it is not an error."""
    if not (is_error_event or b'"error"' in data or b'"response.failed"' in data):
        return None  # saves decoding each accepted response
    value = _decode_json(data)
    fields = value if isinstance(value, dict) else {}
    if fields.get("type") == "response.failed":
        return {}
    error = fields.get("error")
    if isinstance(error, dict) and error:
        return error
    if error or is_error_event or "error" in (fields.get("type"), fields.get("object")):
        return fields
    return None


def _get_error_status(error: dict[str, Any]) -> int:
    """Return the HTTP status that `error` reports inside a 200; 400 by default."""
    code = str(error.get("code"))
    if re.fullmatch("[45][0-9][0-9]", code):
        return int(code)
    return _STATUS_BY_ERROR_TYPE.get(str(error.get("type")), 400)


def _decode_json(data: bytes) -> Any:
    with suppress(DecodeError, UnicodeDecodeError, RecursionError):
        return json.decode(data)
    return None
