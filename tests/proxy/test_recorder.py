"""`--record`."""

import gzip
import json
from pathlib import Path

import pytest
from aiohttp import web

from devrole_middleware.proxy import recorder
from devrole_middleware.proxy.recorder import Recorder

from ..support.conversations import PATHS, build_request, encode_json
from ..support.processes import run_cli
from ..support.proxy import CHAT_BODY, accept_request


async def reject_request(request):
    return web.Response(status=400)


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


async def test_accepted_request_is_not_recorded(start_servers, tmp_path):
    proxy, _ = await start_servers(accept_request, "--record", tmp_path)
    await proxy.post_body()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_version_1", [False, True])
def test_explain_opens_recording(tmp_path, is_version_1):
    body = build_request("US", "messages")
    path = Recorder(str(tmp_path)).save_request(encode_json(body), "messages", 400)
    if is_version_1:
        path = tmp_path / "20261201-120000-400-abcdefgh.messages.json"
        path.write_text(json.dumps(body, indent=1))
    assert run_cli("explain", path).stdout.startswith("API: messages")


def test_recording_is_private(tmp_path):
    directory = tmp_path / "new"
    path = Path(Recorder(str(directory)).save_request(CHAT_BODY, "chat", 400))
    assert directory.stat().st_mode & 0o777 == 0o700
    assert path.stat().st_mode & 0o777 == 0o600


def test_recording_omits_credentials(tmp_path):
    server = {"name": "n", "authorization_token": "SECRET", "headers": {"x": "SECRET"}}
    body = encode_json(build_request("U", mcp_servers=[server], api_key="SECRET"))
    path = Path(Recorder(str(tmp_path)).save_request(body, "chat", 400))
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
def test_recording_is_no_larger_than_body(tmp_path, value):
    body = f'{{"messages":[],"metadata":{value}}}'.encode()
    path = Path(Recorder(str(tmp_path)).save_request(body, "chat", 400))
    assert path.read_bytes() == body


@pytest.mark.parametrize(
    ("limit_name", "limit"),
    [("MAX_FILE_COUNT", 2), ("MAX_TOTAL_BYTES", len(CHAT_BODY) + 1)],
)
def test_recording_stops_at_limit(tmp_path, monkeypatch, caplog, limit_name, limit):
    monkeypatch.setattr(recorder, limit_name, limit)
    request_recorder = Recorder(str(tmp_path))
    for _ in range(4):
        request_recorder.save_request(CHAT_BODY, "chat", 400)
    assert len(list(tmp_path.iterdir())) == 2
    assert caplog.text.count("reached its limit") == 1
