"""Authentication of clients, and replacement of their credentials."""

import pytest

from ..support.conversations import PATHS
from ..support.proxy import run_proxy_in_process, run_upstream

CLIENT_CREDENTIALS = {
    "Authorization": "Bearer CLIENT",
    "X-Api-Key": "CLIENT",
    "Api-Key": "CLIENT",
    "Cookie": "session=CLIENT",
    "OpenAI-Organization": "CLIENT",
    "ChatGPT-Account-ID": "CLIENT",
}


@pytest.mark.parametrize(
    ("api_key", "expected"), [("UPSTREAM", "Bearer UPSTREAM"), ("", None)]
)
async def test_upstream_api_key_applies_to_requests_and_probes(api_key, expected):
    async with (
        run_upstream() as upstream,
        run_proxy_in_process(upstream.url, upstream_api_key=api_key) as proxy,
    ):
        await proxy.post_body(headers=CLIENT_CREDENTIALS)
        await proxy.send_request("GET", "/v1/models", headers=CLIENT_CREDENTIALS)
    assert len(upstream.requests) > 2
    for request in upstream.requests:
        assert "CLIENT" not in str(request.headers)
        assert request.headers.get("authorization") == expected


async def test_upstream_api_key_keeps_anthropic_version(start_servers):
    proxy, upstream = await start_servers(upstream_api_key="UPSTREAM")
    headers = CLIENT_CREDENTIALS | {"Anthropic-Version": "2030-01-01"}
    await proxy.post_body(path=PATHS["messages"], headers=headers)
    [request] = upstream.requests
    assert request.headers["x-api-key"] == "UPSTREAM"
    assert request.headers["anthropic-version"] == "2030-01-01"


async def test_api_key_variable_is_not_added_by_serve(start_servers, monkeypatch):
    monkeypatch.setenv("DEVROLE_API_KEY", "OPERATOR")
    proxy, upstream = await start_servers()
    await proxy.post_body()
    assert "OPERATOR" not in str(upstream.requests)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer KEY"}, 200),
        ({"X-Api-Key": "KEY", "Authorization": "Bearer other"}, 200),
        ({"Authorization": "Bearer KÉY"}, 401),
        ({}, 401),
    ],
)
async def test_client_api_key_is_required(start_servers, headers, status):
    proxy, upstream = await start_servers(client_api_key="KEY")
    assert (await proxy.post_body(headers=headers)).status == status
    assert bool(upstream.requests) == (status == 200)
