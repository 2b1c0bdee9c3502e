import gzip
import json

import pytest

from devrole_middleware.fitting.learning.rejections import (
    MAX_PREFIX_BYTES,
    detect_rejection,
    get_effective_status,
)
from devrole_middleware.fitting.learning.token_counts import parse_generation_response

JSON = "application/json"
SSE = "text/event-stream; charset=utf-8"
NDJSON = "application/x-ndjson"
ERROR = b'{"error": {"message": "Unexpected role."}}'
DELTA = b'data: {"choices": [{"delta": {"content": "error"}}]}\n\n'

ERROR_BODIES = {
    "object": (JSON, ERROR),
    "indented object": (JSON, json.dumps(json.loads(ERROR), indent=2).encode()),
    "string": (JSON, b'{"error": "Unexpected role."}'),
    "flat object": (JSON, b'{"object": "error", "message": "Unexpected role."}'),
    "data event": (SSE, b"data: " + ERROR + b"\n\n"),
    "named event": (SSE, b"event: error\r\ndata: Unexpected role.\r\n\r\n"),
    "event after a comment": (SSE, b": PROCESSING\n\ndata: " + ERROR + b"\n\n"),
    "unterminated event": (SSE, b"data: " + ERROR),
    "Responses event": (
        SSE,
        b'data: {"type": "error", "message": "Unexpected role."}\n\n',
    ),
    "Ollama line": (NDJSON, b'{"error": "Unexpected role."}\n'),
}


def detect_incrementally(content_type, body, **keywords):
    """Return the first verdict on a growing prefix, and that prefix's length."""
    for length in range(len(body) + 1):
        verdict = detect_rejection(
            200, content_type, body[:length], is_complete=False, **keywords
        )
        if verdict is not None:
            return verdict, length
    verdict = detect_rejection(200, content_type, body, is_complete=True, **keywords)
    return verdict, len(body)


@pytest.mark.parametrize("status", [201, 307, 400, 401, 404, 413, 422, 429, 500, 503])
def test_status_other_than_200_needs_no_body(status):
    verdict = detect_rejection(status, JSON, b"", is_complete=False)
    assert verdict is (status in (400, 404, 422, 500))


@pytest.mark.parametrize("name", ERROR_BODIES)
def test_error_inside_200_is_detected_at_any_chunk_boundary(name):
    content_type, body = ERROR_BODIES[name]
    assert detect_incrementally(content_type, body)[0] is True
    assert get_effective_status(200, body) == 400


@pytest.mark.parametrize("name", ERROR_BODIES)
def test_error_message_is_extracted(name):
    response = parse_generation_response("chat", 200, ERROR_BODIES[name][1])
    assert response.message == "Unexpected role."


@pytest.mark.parametrize("body", [b"", b": ping\n\n"])
def test_stream_with_no_event_is_a_rejection(body):
    assert detect_incrementally(SSE, body)[0] is True


@pytest.mark.parametrize(
    ("content_type", "first_event"),
    [(SSE, DELTA), (NDJSON, b'{"message": {"content": "Hi"}}\n')],
)
def test_stream_is_accepted_at_its_first_event(content_type, first_event):
    body = first_event + b"data: " + ERROR + b"\n\n"
    assert detect_incrementally(content_type, body) == (False, len(first_event))


@pytest.mark.parametrize(
    "body", [b'{"error": null, "output": []}', b"[]", b"<html>", b"\xff", b"[" * 60_000]
)
def test_body_with_no_error_is_accepted(body):
    assert detect_rejection(200, JSON, body, is_complete=True) is False


@pytest.mark.parametrize(
    ("error", "status"),
    [({"code": 429}, 429), ({"code": "503"}, 503), ({"type": "overloaded_error"}, 529)],
)
def test_unrelated_status_inside_200_is_not_a_rejection(error, status):
    body = b"data: " + json.dumps({"error": error}).encode() + b"\n\n"
    assert detect_rejection(200, SSE, body, is_complete=False) is False
    assert get_effective_status(200, body) == status


@pytest.mark.parametrize("prefix", [b"first chunk", b'[{"a"', b"\x00\x00\x01", b"idle"])
def test_other_format_is_accepted_at_its_first_chunk(prefix):
    assert detect_rejection(200, SSE, prefix, is_complete=False) is False


def test_compressed_error_is_detected():
    verdict, _ = detect_incrementally(
        JSON, gzip.compress(ERROR), content_encoding="gzip"
    )
    assert verdict is True


def test_compressed_stream_is_not_held():
    body = gzip.compress(DELTA * 2)
    assert detect_incrementally(SSE, body, content_encoding="gzip") == (False, 1)


def test_long_prefix_is_accepted():
    prefix = b" " * (MAX_PREFIX_BYTES + 1)
    assert detect_rejection(200, JSON, prefix, is_complete=False) is False
