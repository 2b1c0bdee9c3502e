"""The headers that describe a body."""

from ..errors import BodyTooLargeError, RequestError

# These describe the body as it was sent, so they are invalid for a rewritten one.
BODY_HEADERS = (
    "content-length",
    "transfer-encoding",
    "content-encoding",
    "content-md5",
    "content-digest",
    "repr-digest",
    "digest",
)


def parse_content_length(header: bytes, max_body_size: int) -> int:
    """Parse a Content-Length, so that an oversized body is rejected unread."""
    if not header.strip().isdigit():
        message = "Content-Length is not a number of bytes."
        raise RequestError(400, "invalid_content_length", message)
    if len(header) > 32:  # `int` refuses a very long number
        raise BodyTooLargeError(max_body_size)
    length = int(header)
    if length > max_body_size:
        raise BodyTooLargeError(max_body_size)
    return length
