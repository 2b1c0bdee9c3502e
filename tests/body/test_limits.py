import pytest

from ..support.adapters import send_asgi_request
from ..support.conversations import build_request, encode_json

NESTING_STYLES = {
    "arrays": (b"[", b"]"),
    "objects": (b'{"a":', b"}"),
    "middle element": (b"[1,", b",1]"),
}


def build_nested_body(style, depth):
    """Build a request whose deepest value is inside `depth` containers."""
    opening, closing = NESTING_STYLES[style]
    body = encode_json(build_request("UDU", metadata="NESTED"))
    return body.replace(
        b'"NESTED"', opening * (depth - 1) + b"0" + closing * (depth - 1)
    )


@pytest.mark.parametrize("style", NESTING_STYLES)
def test_deeply_nested_body_is_rewritten(style):
    assert b"developer" not in send_asgi_request(build_nested_body(style, 1000)).body


@pytest.mark.parametrize("style", NESTING_STYLES)
def test_nesting_beyond_the_stack_gets_400(style):
    result = send_asgi_request(build_nested_body(style, 400_000))
    assert (result.status, result.error["code"]) == (400, "nested_too_deeply")
