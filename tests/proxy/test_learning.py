"""Learning from rejections, through the proxy."""

import asyncio
import json

import pytest
from aiohttp import web

from devrole_middleware.proxy import relay

from ..support.conversations import (
    APIS,
    PATHS,
    build_request,
    encode_json,
    find_markers,
)
from ..support.opaque_backend import (
    COMPLETION_TEXT,
    EVENT_STREAM,
    REJECTION_FORMATS,
    OpaqueBackend,
    build_error,
    build_error_event,
)
from ..support.proxy import (
    CHAT_BODY,
    CHAT_PATH,
    TEST_TIMEOUT_SECONDS,
    format_request_head,
    run_proxy_in_process,
    run_upstream,
    wait_until_async,
)

STREAM_BODY = encode_json(build_request("UDU", stream=True))
ENDPOINTS = tuple(PATHS.values())


@pytest.fixture
def start_proxy(exit_stack):
    """Return a function that starts a proxy whose upstream has no render endpoint."""

    async def start_proxy(handler, *flags, path_suffix=ENDPOINTS):
        async def handle_request(request):
            if request.path.endswith(path_suffix):
                return await handler(request)
            return web.Response(status=404)

        upstream = await exit_stack.enter_async_context(run_upstream(handle_request))
        return await exit_stack.enter_async_context(
            run_proxy_in_process(upstream.url, *flags)
        )

    return start_proxy


def create_handler(backend, path=None):
    """Serve `backend`, sending each streamed response in two chunks."""

    async def handle_request(request):
        result = backend.handle_request(
            path or request.path, await request.read(), request.headers.items()
        )
        headers = {"Content-Type": result.content_type}
        if result.content_type != EVENT_STREAM:
            return web.Response(status=result.status, body=result.body, headers=headers)
        response = web.StreamResponse(status=result.status, headers=headers)
        await response.prepare(request)
        for chunk in (result.body[:10], result.body[10:]):
            await asyncio.sleep(0.001)
            await response.write(chunk)
        return response

    return handle_request


def list_real_requests(backend):
    return [body for body in backend.requests if "<U0>" in json.dumps(body)]


@pytest.mark.parametrize("rejection_format", REJECTION_FORMATS)
@pytest.mark.parametrize("body", [CHAT_BODY, STREAM_BODY], ids=["whole", "streamed"])
async def test_rejected_request_is_retried_once(start_proxy, rejection_format, body):
    backend = OpaqueBackend("gemma3", rejection_format)
    proxy = await start_proxy(create_handler(backend))
    response = await proxy.post_body(body)
    assert COMPLETION_TEXT.encode() in response.data
    assert b"error" not in response.data
    assert len(list_real_requests(backend)) == 2
    assert sorted(find_markers(backend.prompts[-1])) == sorted(
        find_markers(body.decode())
    )


@pytest.mark.parametrize("api", APIS)
async def test_learned_policy_applies_to_next_request(start_proxy, api):
    backend = OpaqueBackend("gemma3")
    proxy = await start_proxy(create_handler(backend))
    body = encode_json(build_request("UDU", api))
    await proxy.post_body(body, PATHS[api])
    backend.requests.clear()
    assert (await proxy.post_body(body, PATHS[api])).status == 200
    assert len(backend.requests) == 1


async def test_learning_is_logged_and_counted(start_proxy, caplog):
    backend = OpaqueBackend("gemma3")
    proxy = await start_proxy(create_handler(backend))
    await proxy.post_body()
    assert "--alternate" in caplog.text
    assert "Rejected" not in caplog.text
    metrics = await proxy.get_metrics()
    assert {
        f"devrole_synthetic_requests_total {len(backend.requests) - 2}.0",
        "devrole_retries_total 1.0",
        "devrole_learned_policies_total 1.0",
        'devrole_requests_total{api="chat",status="200"} 1.0',
    } <= set(metrics.splitlines())
    assert 'status="400"' not in metrics


async def test_concurrent_rejections_cause_one_search(start_proxy):
    backend = OpaqueBackend("gemma3")
    proxy = await start_proxy(create_handler(backend))
    responses = await asyncio.gather(*(proxy.post_body() for _ in range(50)))
    assert [response.status for response in responses] == [200] * 50
    assert len(backend.requests) - len(list_real_requests(backend)) <= 40
    assert "devrole_learned_policies_total 1.0" in await proxy.get_metrics()


@pytest.mark.parametrize(
    ("rejection", "log_text"),
    [
        (build_error(400, "Content filter."), "Rejected with 400"),
        (build_error_event("Content filter."), "Rejected in a 200 response"),
    ],
)
async def test_unrelated_rejection_is_relayed_unchanged(
    start_proxy, caplog, rejection, log_text
):
    backend = OpaqueBackend(lambda messages, tools: str(messages))
    backend.intercept = lambda body: rejection if "<U0>" in json.dumps(body) else None
    proxy = await start_proxy(create_handler(backend))
    response = await proxy.post_body(STREAM_BODY)
    assert (response.status, response.data) == (rejection.status, rejection.body)
    assert len(list_real_requests(backend)) == 1
    assert log_text in caplog.text
    assert "devrole check" in caplog.text
    assert proxy.proxy.get_counts().rejected_count == 1


@pytest.mark.parametrize("flag", ["--no-fit", "--dry-run"])
async def test_flag_turns_learning_off(start_proxy, flag):
    backend = OpaqueBackend("gemma3")
    proxy = await start_proxy(create_handler(backend), flag)
    assert (await proxy.post_body(encode_json(build_request("UU")))).status == 400
    assert len(backend.requests) == 1


@pytest.mark.parametrize("path", ["/custom", f"/openai{CHAT_PATH}"])
async def test_synthetic_requests_use_client_path_and_key(start_proxy, path):
    backend = OpaqueBackend("gemma3")
    handler = create_handler(backend, CHAT_PATH)
    proxy = await start_proxy(handler, "--paths", "/custom=chat", path_suffix=path)
    response = await proxy.post_body(path=path, headers={"Authorization": "Bearer k"})
    assert response.status == 200
    assert {headers["authorization"] for headers in backend.headers} == {"Bearer k"}


async def test_token_count_route_causes_no_generation(start_proxy):
    backend = OpaqueBackend("gemma3")
    path = f"{PATHS['messages']}/count_tokens"
    handler = create_handler(backend, PATHS["messages"])
    proxy = await start_proxy(handler, path_suffix=(path, PATHS["messages"]))
    await proxy.post_body(encode_json(build_request("UU", "messages")), path)
    assert len(backend.requests) == 1


@pytest.mark.parametrize(
    ("flags", "hold_seconds", "first_chunk"),
    [([], 0.01, b""), ([], 3600, b"data: {}\n\n"), (["--no-fit"], 3600, b"")],
    ids=["after the timeout", "after the first event", "at once without learning"],
)
async def test_headers_are_released(
    start_proxy, monkeypatch, flags, hold_seconds, first_chunk
):
    may_finish = asyncio.Event()
    late_error = build_error_event("Late.").body
    request_count = 0

    async def stream_late_error(request):
        nonlocal request_count
        request_count += 1
        response = web.StreamResponse(headers={"Content-Type": EVENT_STREAM})
        await response.prepare(request)
        await response.write(first_chunk)
        await may_finish.wait()
        await response.write(late_error)
        return response

    monkeypatch.setattr(relay, "FIRST_EVENT_TIMEOUT_SECONDS", hold_seconds)
    proxy = await start_proxy(stream_late_error, *flags)
    async with proxy.session.post(proxy.url + CHAT_PATH, data=STREAM_BODY) as response:
        may_finish.set()
        assert await response.read() == first_chunk + late_error
    assert request_count == 1


async def test_disconnect_during_search_sends_no_retry(start_proxy):
    backend = OpaqueBackend("gemma3")
    handle_request = create_handler(backend)

    async def close_client_during_search(request):
        if b"<U0>" not in await request.read():
            writer.close()
            await wait_until_async(lambda: not proxy.proxy.open_request_count)
        return await handle_request(request)

    proxy = await start_proxy(close_client_during_search)
    head = format_request_head(CHAT_PATH, f"Content-Length: {len(CHAT_BODY)}")
    _, writer = await proxy.open_connection(head + CHAT_BODY)
    async with asyncio.timeout(TEST_TIMEOUT_SECONDS):
        while "devrole_learned_policies_total 1.0" not in await proxy.get_metrics():
            await asyncio.sleep(0.01)
    assert len(list_real_requests(backend)) == 1
