"""The formats of log records."""

import json
import logging

import pytest

from devrole_middleware.proxy.logs import LogFormat, configure_logging, http_logger


@pytest.fixture
def log_path(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    yield tmp_path / "proxy.log"
    logging.captureWarnings(False)
    for handler in logging.root.handlers:
        handler.close()


def log_exception(message):
    try:
        raise KeyError(message)
    except KeyError:
        http_logger.exception("Error handling request")


@pytest.mark.parametrize("log_format", LogFormat)
def test_traceback_omits_exception_message(log_path, log_format):
    configure_logging(log_format=log_format, path=log_path)
    log_exception("SECRET")
    assert "in log_exception" in log_path.read_text()
    assert "SECRET" not in log_path.read_text()


def test_json_traceback_is_one_line(log_path):
    configure_logging(log_format=LogFormat.JSON, path=log_path)
    log_exception("message")
    [line] = log_path.read_text().splitlines()
    assert json.loads(line)["traceback"].endswith("\nKeyError")
