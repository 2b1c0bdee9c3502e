"""Unusual bodies and limits, through the ASGI and WSGI adapters."""

import gzip
import subprocess
import sys
import tracemalloc
import zlib
from codecs import BOM_UTF8

import pytest

from devrole_middleware import rewrite
from devrole_middleware.body.compression import MAX_FRAME_COUNT, zstd
from devrole_middleware.body.limits import MAX_VALUE_COUNT

from ..support.adapters import ADAPTERS, send_asgi_request, send_wsgi_request
from ..support.conversations import APIS, PATHS, build_request, encode_json
from ..support.processes import ROOT

BODY = encode_json(build_request("UDU"))
REWRITTEN_BODY = rewrite(BODY)
COMPRESSORS = {
    "gzip": gzip.compress,
    "X-Gzip": gzip.compress,
    "deflate": zlib.compress,
    "zstd": zstd.compress,
}

each_adapter = pytest.mark.parametrize("send_request", ADAPTERS)
each_encoding = pytest.mark.parametrize(
    ("encoding", "compress"), COMPRESSORS.items(), ids=list(COMPRESSORS)
)


@each_adapter
@each_encoding
@pytest.mark.parametrize("frame_size", [1000, 50, 1])
def test_compressed_body_is_forwarded_uncompressed_with_new_headers(
    send_request, encoding, compress, frame_size
):
    original = b"".join(
        compress(BODY[start : start + frame_size])
        for start in range(0, len(BODY), frame_size)
    )
    actual = send_request(
        original,
        headers={
            "content-encoding": encoding,
            "content-md5": "x",
            "digest": "x",
            "x-kept": "1",
        },
    )
    assert (actual.body, actual.headers) == (
        REWRITTEN_BODY,
        {"content-length": str(len(REWRITTEN_BODY)), "x-kept": "1"},
    )


@each_adapter
@each_encoding
def test_unchanged_or_corrupt_compressed_body_is_forwarded_as_sent(
    send_request, encoding, compress
):
    for original in (
        compress(REWRITTEN_BODY),
        compress(BODY)[:-1],
        compress(BODY) + b"junk",
        BODY,
        b"",
    ):
        actual = send_request(original, headers={"content-encoding": encoding})
        assert (actual.body, actual.headers["content-encoding"]) == (original, encoding)


@each_adapter
@pytest.mark.parametrize(
    ("original", "encoding", "expected"),
    [
        pytest.param(BOM_UTF8 + BODY, None, REWRITTEN_BODY, id="BOM"),
        pytest.param(BODY, "identity", REWRITTEN_BODY, id="identity"),
        pytest.param(BODY, "br", None, id="another encoding"),
        pytest.param(BODY.decode().encode("utf-16"), None, None, id="UTF-16"),
        pytest.param(
            BODY.replace(b"model", b"\xff"), None, None, id="a name that is not UTF-8"
        ),
        pytest.param(BODY[:-5], None, None, id="truncated"),
        pytest.param(b"", None, None, id="empty"),
    ],
)
def test_unusual_encoding_is_rewritten_or_forwarded_as_sent(
    send_request, original, encoding, expected
):
    assert send_request(original, headers={"content-encoding": encoding}).body == (
        expected or original
    )


@each_adapter
def test_chunked_upload_gets_content_length(send_request):
    actual = send_request(
        BODY, headers={"content-length": None, "transfer-encoding": "chunked"}, step=7
    )
    assert (actual.body, actual.headers) == (
        REWRITTEN_BODY,
        {"content-length": str(len(REWRITTEN_BODY))},
    )


@each_adapter
@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "length",
    [str(len(BODY)), None, "9" * 5000],
    ids=["declared", "chunked", "5,000 digits"],
)
def test_oversized_body_gets_413_in_api_format(send_request, api, length):
    actual = send_request(
        BODY,
        PATHS[api],
        {"content-length": length},
        step=9,
        max_body_size=len(BODY) - 1,
    )
    assert (actual.status, actual.body) == (413, None)
    if api != "ollama":
        assert (
            actual.error["type" if api == "messages" else "code"] == "request_too_large"
        )
    assert str(len(BODY) - 1) in (
        actual.error if api == "ollama" else actual.error["message"]
    )


@each_adapter
def test_size_limit_is_inclusive(send_request):
    assert send_request(BODY, max_body_size=len(BODY)).body == REWRITTEN_BODY


@each_adapter
def test_size_limit_ignores_other_routes(send_request):
    assert send_request(BODY, "/v1/files", max_body_size=1).body == BODY


@each_adapter
@pytest.mark.parametrize("length", ["-1", "ten", "1_0", "+5"])
def test_non_numeric_content_length_gets_400(send_request, length):
    actual = send_request(BODY, headers={"content-length": length})
    assert (actual.status, actual.body, actual.error["code"]) == (
        400,
        None,
        "invalid_content_length",
    )


def test_truncated_wsgi_body_gets_400():
    actual = send_wsgi_request(BODY, headers={"content-length": str(len(BODY) + 1)})
    assert (actual.status, actual.body, actual.error["code"]) == (
        400,
        None,
        "incomplete_body",
    )


@each_adapter
@pytest.mark.parametrize("target", [b'"<U0>"', b'"<D1>"', b'"m"'])
def test_deep_nesting_gets_400(send_request, target):
    original = BODY.replace(target, b"[" * 400_000 + b"]" * 400_000)
    actual = send_request(original)
    assert (actual.status, actual.body, actual.error["code"]) == (
        400,
        None,
        "nested_too_deeply",
    )
    assert rewrite(original) == original


def test_too_many_compressed_frames_get_400():
    actual = send_asgi_request(
        gzip.compress(b"") * (MAX_FRAME_COUNT + 1), headers={"content-encoding": "gzip"}
    )
    assert (actual.status, actual.error["code"]) == (400, "too_many_frames")


def test_too_many_values_get_413():
    zeros = b"0," * MAX_VALUE_COUNT
    actual = send_asgi_request(BODY.replace(b'"<D1>"', b"[%b0]" % zeros))
    assert (actual.status, actual.error["code"]) == (413, "too_many_values")


def test_commas_in_strings_are_not_counted():
    zeros = b"0," * MAX_VALUE_COUNT
    assert (
        b"developer"
        not in send_asgi_request(
            BODY.replace(b"<U0>", b'\\\\\\"%b\\\\' % (zeros * 2))
        ).body
    )
    for padding in range(3):  # an escape may span two chunks of the count
        assert (
            send_asgi_request(
                BODY.replace(b"<U0>", b" " * padding + b'\\",' * MAX_VALUE_COUNT)
            ).status
            == 200
        )


def test_value_limit_ignores_body_without_conversation():
    zeros = b"0," * MAX_VALUE_COUNT
    table = b'{"instances":[%b0]}' % zeros
    assert send_asgi_request(table, "/invocations").body == table


def test_excessive_compression_ratio_gets_413():
    def get_status(padding):
        return send_asgi_request(
            zstd.compress(BODY + b" " * padding), headers={"content-encoding": "zstd"}
        ).status

    assert (get_status(3 << 20), get_status(5 << 20)) == (200, 413)


RESOURCE_LIMITED_SCRIPT = """
import asyncio, gzip, io, resource
from devrole_middleware import DevRoleMiddleware, DevRoleWSGIMiddleware
from devrole_middleware.body.compression import zstd
from tests.support.adapters import ADAPTERS, CHAT

resource.setrlimit(resource.RLIMIT_AS, (700 << 20, 700 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
zeros = bytes(32 << 20)
wide_item = b"{%b}," % b",".join(b'"k%d":0' % n for n in range(32))

def get_status(send_request, body, header, value):
    return send_request(body, headers={header: value}).status

for filler in (b"{},", b"[],", b"0,"):
    body = b'{"messages":[%b%b{}]}' % (wide_item, filler * ((64 << 20) // len(filler)))
    for data, encoding in ((body, None), (zstd.compress(body), "zstd")):
        assert get_status(ADAPTERS[0], data, "content-encoding", encoding) == 413
    del body, data
bombs = {"gzip": gzip.compress(zeros) * 500, "zstd": zstd.compress(zeros) * 500}
for send_request in ADAPTERS:
    for encoding, bomb in bombs.items():
        print(get_status(send_request, bomb, "content-encoding", encoding))
    print(get_status(send_request, b"{}", "content-length", str(1 << 40)))
    for prefix in (b"", b'{"a":'):
        print(send_request(prefix + b"[" * (32 << 20)).status)

async def receive_forever():
    return {"type": "http.request", "body": zeros[:65536], "more_body": True}

async def send(event):
    print(event.get("status", ""))

scope = {"type": "http", "method": "POST", "path": CHAT, "headers": []}
asyncio.run(DevRoleMiddleware(None)(scope, receive_forever, send))
environ = {"REQUEST_METHOD": "POST", "PATH_INFO": CHAT, "wsgi.input_terminated": True}
environ["wsgi.input"] = open("/dev/zero", "rb")
DevRoleWSGIMiddleware(None)(environ, lambda status, _: print(status[:3]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_hostile_uploads_are_rejected_within_resource_limits():
    output = subprocess.check_output(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT], cwd=ROOT, text=True
    )
    assert output.split() == ["413", "413", "413", "200", "400"] * 2 + ["413", "413"]


@pytest.mark.parametrize(
    "role_sequence", ["UDU", "UA" * 500 + "SU"], ids=["two turns", "many turns"]
)
def test_rewrite_allocates_little_more_than_output(role_sequence):
    original = encode_json(build_request(role_sequence)).replace(
        b"<U", b"x" * ((8 << 20) // role_sequence.count("U"))
    )
    rewrite(original)
    tracemalloc.start()
    output_bytes = len(rewrite(original))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # The encoder reserves 50% more than it writes.
    assert output_bytes < peak_bytes < 1.6 * len(original)


def test_nesting_near_limit_is_rewritten_or_rejected():
    bodies = [
        BODY.replace(b'"<D1>"', b"[" * depth + b"]" * depth)
        for depth in range(900, 1000)
    ]
    assert {send_wsgi_request(body).status for body in bodies} <= {200, 400}
