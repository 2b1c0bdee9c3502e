"""The mapping of redirects to the proxy."""

import pytest
from aiohttp import web

from ..support.proxy import CHAT_BODY, CHAT_PATH


async def send_redirect(request):
    """Redirect to the `X-Target` header, repeating the request's query."""
    target = request.headers["X-Target"].replace("HOST", request.host)
    location = f"{target}?{request.query_string}"
    return web.Response(status=307, text=location, headers={"Location": location})


@pytest.fixture
async def send_redirected_request(start_servers, caplog):
    proxy, _ = await start_servers(send_redirect, url_suffix="/base/v1?key=SECRET")

    async def send_redirected_request(method, target):
        response = await proxy.send_request(
            method, f"{CHAT_PATH}?client=1", CHAT_BODY, headers={"X-Target": target}
        )
        assert "SECRET" not in f"{response.headers}{response.data}{caplog.text}"
        return response.status, response.headers.get("Location")

    return send_redirected_request


@pytest.mark.parametrize(
    "target", [f"http://HOST/base{CHAT_PATH}/", f"/base{CHAT_PATH}/", "completions/"]
)
async def test_redirect_is_mapped_to_proxy(send_redirected_request, target):
    expected = (307, f"{CHAT_PATH}/?client=1")
    assert await send_redirected_request("POST", target) == expected


@pytest.mark.parametrize(
    "target", ["https://other.example/v1", "/outside", "/base//other.example"]
)
async def test_external_redirect_gives_502(send_redirected_request, caplog, target):
    assert await send_redirected_request("POST", target) == (502, None)
    assert "pass it as --upstream" in caplog.text


async def test_external_redirect_of_other_route_is_relayed(send_redirected_request):
    actual = await send_redirected_request("GET", "https://files.example/a")
    assert actual == (307, "https://files.example/a?client=1")
