"""`--record`."""

import gzip
import json

import pytest
from aiohttp import web

from devrole_middleware.proxy import recorder

from ..support.conversations import PATHS, build_request, encode_json
from ..support.processes import run_cli, run_cli_process
from ..support.proxy import CHAT_BODY, accept_request


async def reject_request(request):
    return web.Response(status=400)


@pytest.fixture
def record_body(start_servers, tmp_path):
    async def record_body(body):
        """Return the file that a proxy writes in a new directory for `body`."""
        directory = tmp_path / "recordings"
        proxy, _ = await start_servers(reject_request, "--record", directory)
        await proxy.post_body(body)
        [path] = directory.iterdir()
        return path

    return record_body


async def test_rejected_request_is_recorded_for_explain(
    start_servers, tmp_path, caplog
):
    proxy, _ = await start_servers(reject_request, "--record", tmp_path)
    body = build_request("US", "messages")
    await proxy.post_body(
        gzip.compress(encode_json(body)),
        PATHS["messages"],
        headers={"Content-Encoding": "gzip"},
    )
    [path] = tmp_path.iterdir()
    assert f"Saved as {path}" in caplog.text
    assert json.loads(path.read_bytes()) == body
    assert path.name.endswith(".messages.json")
    assert run_cli_process("explain", path).stdout.startswith("API: messages")


async def test_accepted_request_is_not_recorded(start_servers, tmp_path):
    proxy, _ = await start_servers(accept_request, "--record", tmp_path)
    await proxy.post_body()
    assert not list(tmp_path.iterdir())


def test_explain_opens_version_1_recording(tmp_path):
    path = tmp_path / "20261201-120000-400-abcdefgh.messages.json"
    path.write_text(json.dumps(build_request("US", "messages"), indent=1))
    assert run_cli("explain", path).stdout.startswith("API: messages")


async def test_recording_is_private(record_body):
    path = await record_body(CHAT_BODY)
    assert path.parent.stat().st_mode & 0o777 == 0o700
    assert path.stat().st_mode & 0o777 == 0o600


async def test_recording_omits_credentials(record_body):
    server = {"name": "n", "authorization_token": "SECRET", "headers": {"x": "SECRET"}}
    body = encode_json(build_request("U", mcp_servers=[server], api_key="SECRET"))
    path = await record_body(body)
    assert "SECRET" not in path.read_text()


@pytest.mark.parametrize(
    "value",
    [
        "[" * 200 + ",".join(["0"] * 10_000) + "]" * 200,
        '"' + "é" * 10_000 + '"',
        '"\\ud800"',
    ],
    ids=["nested", "non-ASCII", "lone surrogate"],
)
async def test_recording_is_no_larger_than_body(record_body, value):
    body = f'{{"messages":[],"metadata":{value}}}'.encode()
    path = await record_body(body)
    assert len(json.loads(path.read_bytes())["metadata"]) == len(json.loads(value))
    assert path.stat().st_size <= len(body)


@pytest.mark.parametrize(
    ("limit_name", "limit"),
    [("MAX_FILE_COUNT", 2), ("MAX_TOTAL_BYTES", len(CHAT_BODY) + 1)],
)
async def test_recording_stops_at_limit(
    start_servers, tmp_path, monkeypatch, caplog, limit_name, limit
):
    monkeypatch.setattr(recorder, limit_name, limit)
    proxy, _ = await start_servers(reject_request, "--record", tmp_path)
    for _ in range(4):
        await proxy.post_body()
    assert len(list(tmp_path.iterdir())) == 2
    assert caplog.text.count("reached its limit") == 1
