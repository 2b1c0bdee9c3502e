"""Saves the bodies of rejected requests for `devrole explain`."""

import json
import os
import re
import tempfile
import time
from pathlib import Path
from threading import Lock
from typing import Any

from ..errors import ConfigError
from .logs import logger

# Limits for each process, so that a client in a retry loop cannot fill the disk.
MAX_FILE_COUNT = 1000
MAX_TOTAL_BYTES = 1 << 30

# Bodies contain credentials too: for MCP servers, and for providers behind a gateway.
_CREDENTIAL_FIELD_PATTERN = re.compile(
    r"authorization|api[_-]?key|secret|password|credentials|(^|_)token$", re.IGNORECASE
)
_REDACTED_VALUE = "(removed)"

# Requests are saved in threads. One at a time keeps the counts and the memory bounded.
_lock = Lock()


class Recorder:
    """Writes each body to a file in `directory` that only its owner can read."""

    def __init__(self, directory: str) -> None:
        self._directory = Path(os.path.expanduser(directory))
        self._file_count = 0
        self._total_bytes = 0
        try:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._directory).close()
        except OSError as error:
            message = f"cannot record in {directory!r}: {error.strerror}"
            raise ConfigError(message) from None

    def save_request(self, body: bytes | memoryview, api: str, status: int) -> str:
        """Save the JSON `body`. Return the file's path, or "" if it was not saved."""
        with _lock:
            if self._is_limit_reached():
                return ""
            try:
                data = _redact_body(body)
                prefix = time.strftime(f"%Y%m%d-%H%M%S-{status}-")
                descriptor, path = tempfile.mkstemp(
                    f".{api}.json", prefix, self._directory
                )
                with open(descriptor, "wb") as file:
                    file.write(data)
            except (OSError, ValueError, RecursionError) as error:
                error_type = type(error).__name__
                logger.warning("Cannot record a rejected request (%s)", error_type)
                return ""
            self._file_count += 1
            self._total_bytes += len(data)
            if self._is_limit_reached():
                logger.warning(
                    "Recording has reached its limit, at %d files and %d bytes",
                    self._file_count,
                    self._total_bytes,
                )
            return path

    def _is_limit_reached(self) -> bool:
        return (
            self._file_count >= MAX_FILE_COUNT or self._total_bytes >= MAX_TOTAL_BYTES
        )


def _redact_body(body: bytes | memoryview) -> bytes:
    """Return `body` without credentials, as compact JSON.

    Indentation would make the size quadratic in the nesting depth.
    """
    value = json.loads(bytes(body), object_hook=_redact_fields)
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def _redact_fields(fields: dict[str, Any]) -> dict[str, Any]:
    for name, value in fields.items():
        # An object with a `type` is the JSON Schema of a tool parameter.
        is_plain_object = isinstance(value, dict) and "type" not in value
        if isinstance(value, str) and _CREDENTIAL_FIELD_PATTERN.search(name):
            fields[name] = _REDACTED_VALUE
        elif is_plain_object and name.endswith("headers"):
            fields[name] = dict.fromkeys(value, _REDACTED_VALUE)
    return fields
