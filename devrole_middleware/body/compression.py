"""Decodes a request's Content-Encoding, within limits."""

import zlib
from collections.abc import Callable
from compression import zstd
from functools import partial
from typing import Any

from ..errors import BodyParseError, BodyTooLargeError, RequestError

MAX_EXPANSION_RATIO = 1000  # text expands about 5 times, and a repetitive log about 100
MAX_FRAME_COUNT = 100_000  # each frame costs a new decompressor, however small it is

_UNCHECKED_EXPANSION_BYTES = 4 << 20
_CHUNK_BYTES = 1 << 16  # small, because the unused input at a frame's end is copied
_create_gzip_decompressor = partial(zlib.decompressobj, zlib.MAX_WBITS | 16)
_DECOMPRESSOR_FACTORIES: dict[str, Callable[[], Any]] = {
    "gzip": _create_gzip_decompressor,
    "x-gzip": _create_gzip_decompressor,
    "deflate": zlib.decompressobj,
    "zstd": zstd.ZstdDecompressor,
}


def decompress_body(body: bytes, encoding: str, max_body_size: int) -> bytes:
    """Decompress `body`, whose Content-Encoding is `encoding`.

    Raises:
        BodyParseError: The encoding is unsupported, or the data is corrupt.
        RequestError: The result exceeds `max_body_size` or another limit.
    """
    encoding = encoding.strip().lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in _DECOMPRESSOR_FACTORIES:
        raise BodyParseError("Content-Encoding is not gzip, deflate or zstd")
    max_expansion = max(_UNCHECKED_EXPANSION_BYTES, MAX_EXPANSION_RATIO * len(body))
    max_size = min(max_body_size, max_expansion)

    view = memoryview(body)
    parts = []
    offset = 0
    size = 0
    for _ in range(MAX_FRAME_COUNT):
        decompressor = _DECOMPRESSOR_FACTORIES[encoding]()
        while not decompressor.eof:
            chunk = view[offset : offset + _CHUNK_BYTES]
            if not chunk:
                raise BodyParseError("the compressed data is truncated")
            try:
                parts.append(decompressor.decompress(chunk, max_size - size + 1))
            except zlib.error, zstd.ZstdError:
                raise BodyParseError("the compressed data is corrupt") from None
            size += len(parts[-1])
            if size > max_body_size:
                raise BodyTooLargeError(max_body_size)
            if size > max_size:
                message = (
                    f"The request body expands over {MAX_EXPANSION_RATIO:,} times "
                    "when it is decompressed."
                )
                raise RequestError(413, "too_much_expansion", message)
            offset += len(chunk) - len(decompressor.unused_data)
        if offset == len(body):
            return b"".join(parts)
    message = f"The request body has over {MAX_FRAME_COUNT} compressed frames."
    raise RequestError(400, "too_many_frames", message)
