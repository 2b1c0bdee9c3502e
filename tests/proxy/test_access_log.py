"""The log lines about requests."""

import asyncio
import gzip
import shlex

import pytest
from aiohttp import web

from devrole_middleware.errors import RequestError
from devrole_middleware.proxy import access_log

from ..support.conversations import (
    APIS,
    PATHS,
    build_request,
    encode_json,
    find_markers,
)


async def send_status(request):
    return web.Response(status=int(request.headers.get("X-Status", 200)))


@pytest.fixture
def get_log_line(caplog):
    async def get_log_line(proxy, body, *, api="chat", status=400):
        """Send `body` for a response with `status`, and return the last log line."""
        headers = {"X-Status": str(status), "Authorization": "Bearer SECRET"}
        path = f"{PATHS[api]}?key=SECRET"
        await proxy.post_body(encode_json(body), path, headers=headers)
        assert "SECRET" not in caplog.text
        assert not find_markers(caplog.text)
        return caplog.messages[-1] if caplog.messages else ""

    return get_log_line


@pytest.mark.parametrize("api", APIS)
async def test_rejection_logs_roles_and_check_command(start_servers, get_log_line, api):
    proxy, upstream = await start_servers(send_status)
    api_flag = "" if api == "chat" else f" --api {api}"
    assert await get_log_line(proxy, build_request("DDUUCT", api), api=api) == (
        f"Rejected with 400: 'm' on {api}, placement hoist; D D U U C T -> S U U C T. "
        f"To test the backend, run: devrole check {upstream.url} --model m{api_flag}"
    )


async def test_log_line_has_roles_before_and_after(start_servers, get_log_line):
    proxy, _ = await start_servers(send_status)
    assert "U D U -> S U U" in await get_log_line(proxy, build_request("UDU"))


async def test_rewritten_body_over_limit_keeps_upstream_status(
    start_servers, get_log_line, monkeypatch
):
    def reject_body(*arguments):
        raise RequestError(413, "too_many_values", "Too many values.")

    monkeypatch.setattr(access_log, "parse_request", reject_body)
    proxy, _ = await start_servers(send_status)
    line = await get_log_line(proxy, build_request("UDU"), status=418)
    assert line == "Rejected with 418: 'm' on chat, placement hoist; U D U -> unknown"


async def test_long_role_sequence_is_abbreviated(start_servers, get_log_line):
    proxy, _ = await start_servers(send_status)
    line = await get_log_line(proxy, build_request("UA" * 50), status=418)
    roles = "U A U A U A (84 more) U A U A U A U A U A"
    assert (
        line == f"Rejected with 418: 'm' on chat, placement hoist; {roles} -> {roles}"
    )


async def test_model_name_is_escaped(start_servers, get_log_line):
    proxy, _ = await start_servers(send_status)
    line = await get_log_line(proxy, build_request("U", model="a\nb\x1b"))
    assert line.isprintable()
    assert "'a\\nb\\x1b' on chat" in line


async def test_check_command_quotes_model_and_omits_query(start_servers, get_log_line):
    proxy, upstream = await start_servers(send_status, url_suffix="?k=SECRET")
    line = await get_log_line(proxy, build_request("U", model="a'; b $(c)"))
    arguments = shlex.split(line.partition("run: ")[2])
    assert arguments[2:] == [f"{upstream.url}?QUERY", "--model", "a'; b $(c)"]


async def test_rejection_names_known_cause(start_servers, get_log_line):
    proxy, _ = await start_servers(send_status)
    line = await get_log_line(proxy, build_request("XU", "responses"), api="responses")
    assert "--repair tool-declarations" in line


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (
            "exceeds the available context size",
            " (the prompt exceeds the context size)",
        ),
        ("Jinja Exception: Unexpected item", " (the chat template failed)"),
        ("Invalid value", ""),
    ],
)
async def test_line_starts_with_status_and_cause(
    start_servers, get_log_line, message, cause, is_compressed
):
    async def send_error(request):
        body = encode_json({"error": {"message": f"{message}: SECRET"}})
        response = web.StreamResponse(status=400)
        if is_compressed:
            body = gzip.compress(body)
            response.headers["Content-Encoding"] = "gzip"
        await response.prepare(request)
        await asyncio.sleep(0.01)  # The body follows the headers.
        await response.write(body)
        return response

    proxy, _ = await start_servers(send_error)
    line = await get_log_line(proxy, build_request("U"))
    assert line.startswith(f"Rejected with 400{cause}: 'm' on chat")


async def test_only_applied_repairs_are_listed(start_servers, get_log_line):
    flags = ["--repair", "user-first", "--repair", "empty-turns"]
    proxy, _ = await start_servers(send_status, *flags)
    assert "hoist; U -> U" in await get_log_line(proxy, build_request("U"))
    assert "hoist, repairs user-first; " in await get_log_line(
        proxy, build_request("AU")
    )


@pytest.mark.parametrize(("status", "rejected_count"), [(404, 0), (400, 1)])
async def test_missing_count_route_is_not_a_rejection(
    start_servers, caplog, status, rejected_count
):
    proxy, _ = await start_servers(send_status)
    body = encode_json(build_request("U", "messages"))
    headers = {"X-Status": str(status)}

    response = await proxy.post_body(body, "/v1/messages/count_tokens", headers=headers)

    assert response.status == status
    assert proxy.proxy.get_counts().rejected_count == rejected_count
    assert caplog.text.count("WARNING") == rejected_count


async def test_401_suggests_api_key(start_servers, get_log_line):
    proxy, _ = await start_servers(send_status)
    line = await get_log_line(proxy, build_request("U"), status=401)
    assert line.endswith("U -> U. Check the API key")


async def test_accepted_request_is_not_logged(start_servers, get_log_line):
    proxy, _ = await start_servers(send_status)
    assert "Accepted" not in await get_log_line(proxy, build_request("DU"), status=200)


async def test_verbose_logs_accepted_request(start_servers, get_log_line):
    proxy, _ = await start_servers(send_status, "--verbose")
    line = await get_log_line(proxy, build_request("DU"), status=200)
    assert line == "Accepted with 200: 'm' on chat, placement hoist; D U -> S U"


@pytest.mark.parametrize(
    ("path", "expected"),
    [("/v1/models", "/v1/models"), ("/keys/sk-SECRET", "another route")],
)
async def test_verbose_hides_paths_with_ids(start_servers, caplog, path, expected):
    proxy, _ = await start_servers(send_status, "--verbose")
    await proxy.send_request("GET", path)
    assert caplog.messages == [f"Accepted with 200: GET {expected}, not rewritten"]
