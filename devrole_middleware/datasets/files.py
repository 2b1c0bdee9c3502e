"""Opens JSONL files: compressed by suffix, and replaced atomically."""

import bz2
import gzip
import lzma
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from .errors import FileFormatError

DECOMPRESSION_ERRORS = (EOFError, zlib.error, zstd.ZstdError, lzma.LZMAError)

_BUFFER_BYTES = 1 << 16
_MAX_SYMLINK_COUNT = 40  # Linux's limit
_DESCRIPTOR_PATH = re.compile(r"/(?:dev|proc/(\d+)(?:/task/\d+)?)/fd/(\d+)")

# By the first two lines of a file. Each would otherwise give an error for every line.
_DESCRIPTION_BY_SIGNATURE = {
    rb"\xff\xfe|\xfe\xff": "UTF-16 text; save it as UTF-8",
    rb"\x1f\x8b": "gzip data; give it as a file whose name ends in .gz",
    rb"\x28\xb5\x2f\xfd": "zstd data; give it as a file whose name ends in .zst",
    rb"PAR1": "a Parquet file; expected JSONL, with one JSON object on each line",
    rb"(\xef\xbb\xbf)?\s*\[\s*\{": (
        "a JSON array; expected JSONL, with one JSON object on each line "
        "(convert it with: jq -c '.[]')"
    ),
    rb'(\xef\xbb\xbf)?\{\r?\n[ \t]+"': (
        "indented JSON; expected JSONL, with one JSON object on each line "
        "(convert it with: jq -c .)"
    ),
}
_SIGNATURE_BYTES = 256


def _open_gzip(stream: IO[bytes], mode: str) -> gzip.GzipFile:
    # The header would otherwise hold the temporary file's name and the time.
    return gzip.GzipFile("", mode, compresslevel=6, fileobj=stream, mtime=0)


_OPENER_BY_SUFFIX: dict[str, Callable[[IO[bytes], Any], Any]] = {
    ".gz": _open_gzip,
    ".zst": zstd.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def apply_compression(
    stream: IO[bytes], file_name: str, mode: str
) -> AbstractContextManager[IO[bytes]]:
    """Wrap `stream` in the codec that the suffix of `file_name` names, if any."""
    opener = _OPENER_BY_SUFFIX.get(Path(file_name).suffix.lower())
    return opener(stream, mode) if opener else nullcontext(stream)


def read_lines(source: IO[bytes], max_line_bytes: int) -> Iterator[bytes]:
    """Yield the lines of `source`. One over `max_line_bytes` comes in several parts.

    Raises:
        FileFormatError: `source` is in another well-known format.
    """
    lines = iter(partial(source.readline, max_line_bytes + 1), b"")
    first_lines = list(islice(lines, 2))
    signature = b"".join(line[:_SIGNATURE_BYTES] for line in first_lines)
    for pattern, description in _DESCRIPTION_BY_SIGNATURE.items():
        if re.match(pattern, signature):
            raise FileFormatError(f"it is {description}")
    while first_lines:
        yield first_lines.pop(0)
    yield from lines


def open_output(path: Path) -> AbstractContextManager[IO[bytes]]:
    """Open `path` for writing. Only a named regular file is ever replaced."""
    descriptor_match = _match_descriptor_path(path)
    if descriptor_match:
        process_id, descriptor = descriptor_match.groups()
        if process_id in (None, str(os.getpid())):
            # Reopening the path would lose the descriptor's offset and append mode.
            return open(int(descriptor), "wb", closefd=False)
    if descriptor_match or (path.exists() and not path.is_file()):
        return path.open("ab")
    return _open_atomic_output(path.resolve())


def _match_descriptor_path(path: Path) -> re.Match[str] | None:
    """Follow the symlinks of `path` until one names an open file descriptor."""
    for _ in range(_MAX_SYMLINK_COUNT):
        path = path.parent.resolve() / path.name
        descriptor_match = _DESCRIPTOR_PATH.fullmatch(str(path))
        if descriptor_match or not path.is_symlink():
            return descriptor_match
        path = path.parent / path.readlink()
    return None


@contextmanager
def _open_atomic_output(path: Path) -> Iterator[IO[bytes]]:
    """Write to a temporary file, which replaces `path` if no exception is raised."""
    temporary_path = path.with_name(f".devrole-{os.urandom(4).hex()}.part")
    try:
        with temporary_path.open("xb", buffering=_BUFFER_BYTES) as stream:
            if path.exists():
                _copy_permissions(path, temporary_path)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(source: Path, target: Path) -> None:
    """Copy the owner, group, mode and extended attributes of `source` to `target`."""
    if os.name == "posix":
        status = source.stat()
        # A member of the group may set the group, but only root may set the owner.
        with suppress(OSError):
            os.chown(target, -1, status.st_gid)
        with suppress(OSError):
            os.chown(target, status.st_uid, -1)
    shutil.copystat(source, target)
