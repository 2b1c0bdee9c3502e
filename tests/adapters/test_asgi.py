"""The ASGI protocol, as `DevRoleMiddleware` implements it."""

import asyncio
import json

import pytest

from devrole_middleware import DevRoleMiddleware, rewrite

from ..support.adapters import CHAT, create_message_queue
from ..support.conversations import build_request, encode_json, format_messages

BODY = encode_json(build_request("UDU"))
REQUEST = {"type": "http.request", "body": BODY}
DISCONNECT = {"type": "http.disconnect"}
CREATE_FRAME = json.dumps(
    build_request("UDU", "responses", type="response.create", store=False, user="é"),
    ensure_ascii=False,
)


def build_scope(path=CHAT, method="POST", **fields):
    return {"type": "http", "method": method, "path": path, "headers": [], **fields}


async def send_frames(*frames, **options):
    """Return the frames and reports that the app gets, and the middleware's replies."""
    messages = [
        {"type": "websocket.receive", "text" if type(frame) is str else "bytes": frame}
        for frame in frames
    ]
    incoming = create_message_queue({"type": "websocket.connect"}, *messages)
    received_frames = []
    reports = []
    replies = []

    async def record_frames(scope, receive, send):
        assert await receive() == {"type": "websocket.connect"}
        while not incoming.empty():
            message = await receive()
            received_frames.append(message.get("text") or message["bytes"])
            reports.append(scope["state"]["devrole_report"])

    async def record_reply(message):
        replies.append(json.loads(message["text"]))

    scope = {"type": "websocket", "path": "/v1/responses"}
    await DevRoleMiddleware(record_frames, **options)(scope, incoming.get, record_reply)
    return received_frames, reports, replies


@pytest.mark.parametrize(
    "scope",
    [
        build_scope(method="GET"),
        build_scope("/v1/embeddings"),
        {"type": "lifespan"},
        {"type": "websocket", "path": "/v1/realtime"},
    ],
    ids=["GET", "other route", "lifespan", "other WebSocket"],
)
async def test_unmatched_request_keeps_its_arguments(scope):
    calls = []
    arguments = (scope, object(), object())

    async def record_call(*arguments):
        calls.append(list(map(id, arguments)))

    await DevRoleMiddleware(app=record_call)(*arguments)
    assert calls == [list(map(id, arguments))]
    assert "state" not in scope


async def test_receive_replays_body_without_suspending_and_then_delegates():
    queue = create_message_queue(REQUEST)
    received = []

    async def receive_twice(scope, receive, send):
        with pytest.raises(StopIteration) as first_call:
            receive().send(None)
        second_call = asyncio.ensure_future(receive())
        await asyncio.sleep(0)
        assert not second_call.done()
        queue.put_nowait(DISCONNECT)
        received.extend([first_call.value.value["body"], await second_call])

    await DevRoleMiddleware(receive_twice)(build_scope(), queue.get, None)
    assert received == [rewrite(BODY), DISCONNECT]


async def test_disconnect_during_upload_skips_app():
    queue = create_message_queue(REQUEST | {"more_body": True}, DISCONNECT)
    calls = []
    await DevRoleMiddleware(calls.append)(build_scope(), queue.get, None)
    assert calls == []
    assert queue.empty()


async def test_scope_is_shared_with_outer_layers():
    async def set_route(scope, receive, send):
        scope["route"] = json.loads((await receive())["body"])["system"]

    scope = build_scope("/messages", root_path="/v1")
    await DevRoleMiddleware(set_route)(scope, create_message_queue(REQUEST).get, None)
    assert scope["route"] == "<D1>"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"{}", [(b"Content-Length", b"2"), (b"X-Id", b"1")]),
        (BODY, [(b"X-Id", b"1"), (b"content-length", b"%d" % len(rewrite(BODY)))]),
    ],
    ids=["unchanged", "rewritten"],
)
async def test_headers_may_be_mixed_case_iterator(body, expected):
    actual = []

    async def record_headers(scope, receive, send):
        actual.extend(scope["headers"])

    scope = build_scope(headers=iter([(b"Content-Length", b"2"), (b"X-Id", b"1")]))
    queue = create_message_queue(REQUEST | {"body": body})
    await DevRoleMiddleware(record_headers)(scope, queue.get, None)
    assert actual == expected


async def test_create_frame_is_rewritten_as_continuable_conversation():
    [text, binary], _, _ = await send_frames(CREATE_FRAME, CREATE_FRAME.encode())
    expected = ["system: <D1>", "user: <U0>", "user: <U2>"]
    assert format_messages(json.loads(text)) == expected
    assert binary == text.encode()


async def test_other_frames_are_unchanged():
    cancel_frame = CREATE_FRAME.replace("response.create", "response.cancel")
    frames, _, _ = await send_frames(cancel_frame, "ping")
    assert frames == [cancel_frame, "ping"]


async def test_report_describes_latest_frame():
    _, [first_report, second_report], _ = await send_frames(CREATE_FRAME, "ping")
    assert first_report.hoisted == 1
    assert second_report is None


async def test_oversized_frame_gets_error_event_without_closing_socket():
    frames, _, [reply] = await send_frames("x" * 11, "ping", max_body_size=10)
    assert (reply["type"], reply["status"]) == ("error", 413)
    assert reply["error"]["code"] == "request_too_large"
    assert frames == ["ping"]


async def test_dry_run_forwards_every_frame():
    sent_frames = [CREATE_FRAME, "x" * 1001]
    frames, reports, replies = await send_frames(
        *sent_frames, max_body_size=1000, dry_run=True
    )
    assert (frames, replies) == (sent_frames, [])
    assert reports[0].hoisted == 1
