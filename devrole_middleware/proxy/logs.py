"""The destination and format of log records."""

import json
import logging
import traceback
from datetime import datetime
from enum import StrEnum
from os import PathLike
from typing import override

from aiohttp.http import HttpProcessingError

logger = logging.getLogger("devrole_middleware")
http_logger = logging.getLogger("devrole_middleware.http")


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def configure_logging(
    *, log_format: LogFormat = LogFormat.TEXT, path: str | PathLike[str] | None = None
) -> None:
    """Append all log records and warnings to `path`, or to stderr if it is None."""
    handler: logging.Handler
    if path is None:
        handler = logging.StreamHandler()
    else:
        handler = logging.FileHandler(path, encoding="utf-8")
    if log_format == LogFormat.JSON:
        handler.setFormatter(_JSONFormatter())
    else:
        handler.setFormatter(_TextFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logger.setLevel(logging.INFO)
    http_logger.addFilter(_is_internal_error)


class _TextFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        line = f"{_format_time(record)} {record.levelname} {record.getMessage()}"
        stack_trace = _format_stack_trace(record)
        if stack_trace:
            return f"{line}\n{stack_trace}"
        return line


class _JSONFormatter(logging.Formatter):
    """Formats a record as one object, with the keys of `extra={"fields": ...}`."""

    @override
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _format_time(record),
            "level": record.levelname,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        stack_trace = _format_stack_trace(record)
        if stack_trace:
            entry["traceback"] = stack_trace
        return json.dumps(entry)


def _format_time(record: logging.LogRecord) -> str:
    local_time = datetime.fromtimestamp(record.created).astimezone()
    return local_time.isoformat(timespec="milliseconds")


def _format_stack_trace(record: logging.LogRecord) -> str:
    """Format the exception of `record` without its message, which may quote a key."""
    error = _get_exception(record)
    if error is None:
        return ""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{type(error).__name__}"


def _is_internal_error(record: logging.LogRecord) -> bool:
    """Return False for aiohttp's records of malformed requests and disconnects."""
    error = _get_exception(record)
    is_client_error = isinstance(error, HttpProcessingError | ConnectionError)
    return error is not None and not is_client_error


def _get_exception(record: logging.LogRecord) -> BaseException | None:
    return record.exc_info[1] if record.exc_info else None
