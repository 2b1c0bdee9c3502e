"""The requests that the proxy rejects before it reads their bodies."""

import json

import pytest

from devrole_middleware.proxy.server import open_listeners
from devrole_middleware.proxy.validation import RequestValidator

from ..support.proxy import run_proxy_in_process


@pytest.mark.parametrize(
    "host",
    ["localhost:1", "LOCALHOST.", "[::1]:8787", "127.0.0.2", "host.docker.internal"],
)
async def test_local_host_is_accepted(start_servers, host):
    proxy, _ = await start_servers()
    assert (await proxy.post_body(headers={"Host": host})).status == 200


@pytest.mark.parametrize("path", ["/v1/models", "/_devrole/metrics"])
@pytest.mark.parametrize(
    "host", ["a.example", "localhost.a.example:80", "127.0.0.1.example", "192.0.2.1"]
)
async def test_foreign_host_gives_403(start_servers, host, path):
    proxy, upstream = await start_servers()
    response = await proxy.send_request("GET", path, headers={"Host": host})
    assert response.status == 403
    assert b"--allow-host" in response.data
    assert not upstream.requests


@pytest.mark.parametrize(("host", "status"), [("llm.example", 200), ("b.example", 403)])
async def test_allowed_host_ignores_case_and_port(start_servers, host, status):
    proxy, _ = await start_servers(validator=RequestValidator(["LLM.example:443"]))
    assert (await proxy.post_body(headers={"Host": host})).status == status


async def test_websocket_upgrade_gives_426(start_servers):
    proxy, _ = await start_servers()
    headers = {"Connection": "Upgrade", "Upgrade": "websocket"}
    response = await proxy.send_request("GET", "/v1/responses", headers=headers)
    assert response.status == 426


async def test_proxy_loop_gives_508():
    sockets = open_listeners("127.0.0.1", 0)
    url = f"127.0.0.1:{sockets[0].getsockname()[1]}"
    async with run_proxy_in_process(url, sockets=sockets) as proxy:
        response = await proxy.post_body()
    assert response.status == 508
    assert json.loads(response.data)["error"]["code"] == "proxy_loop"
