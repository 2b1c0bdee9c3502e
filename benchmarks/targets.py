"""Factories of benchmark targets: callables that process one sample on each call."""

import asyncio
import gzip
import os
import subprocess
import sys
from functools import partial
from io import BytesIO
from unittest.mock import patch

import httpx2
import msgspec
import orjson

from devrole_middleware import (
    DevRoleMiddleware,
    DevRoleTransport,
    DevRoleWSGIMiddleware,
    rewrite,
)
from devrole_middleware.apis import DIALECTS
from devrole_middleware.datasets.lines import LineRewriter
from devrole_middleware.fitting.backend import HTTPRequest
from devrole_middleware.pipeline import Pipeline
from devrole_middleware.settings import load_settings
from tests.support.conversations import (
    INSTRUCTION_ROLES,
    PATHS,
    get_items_field,
    get_text,
)
from tests.support.fake_inference_server import FakeInferenceServer
from tests.support.processes import ROOT, run_app_server

CODECS = {
    "orjson": (orjson.loads, orjson.dumps),
    "msgspec": (msgspec.json.decode, msgspec.json.encode),
}
llama_app = FakeInferenceServer("llama.cpp", {"m": "qwen3_8"}).app


def freeze_policy_cache():
    """Stop the clock of each Pipeline created in the context, so no policy expires."""
    return patch.dict(Pipeline.__init__.__kwdefaults__, clock=lambda: 0.0)


class ReferenceMiddleware:
    """Replaces the request body with `transform_body(body)`."""

    def __init__(self, app, transform_body):
        self._app = app
        self._transform_body = transform_body

    async def __call__(self, scope, receive, send):
        body = self._transform_body((await receive())["body"])
        headers = [pair for pair in scope["headers"] if pair[0] != b"content-length"]
        headers.append((b"content-length", b"%d" % len(body)))

        async def replay_body():
            return {"type": "http.request", "body": body}

        await self._app(scope | {"headers": headers}, replay_body, send)


async def receive_one_message(scope, receive, send):
    await receive()


def _run_without_event_loop(call_app):
    """Run the coroutine that `call_app` returns. It must not suspend."""
    for _ in call_app().__await__():
        raise RuntimeError("the target waited for I/O")


def _create_asgi_call(app, scope, message):
    async def receive():
        return message

    return lambda: app(dict(scope), receive, None)


def _create_http_call(app, sample, path=None):
    headers = {
        "host": "localhost",
        "authorization": "Bearer key",
        "content-type": "application/json",
        "content-length": str(len(sample.body)),
    }
    if sample.encoding:
        headers["content-encoding"] = sample.encoding
    scope = {
        "type": "http",
        "method": "POST",
        "path": path or PATHS[sample.api],
        "root_path": "",
        "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
    }
    return _create_asgi_call(app, scope, {"type": "http.request", "body": sample.body})


def create_http_target(app, sample, path=None):
    """Post `sample` to the ASGI `app`, by default on its API's path."""
    return partial(_run_without_event_loop, _create_http_call(app, sample, path))


def create_round_trip_target(sample, codec):
    """Decode the whole body with `codec`, hoist every instruction, and encode it."""
    decode_json, encode_json = CODECS[codec]
    items_field = get_items_field(sample.api)

    def hoist_instructions(body):
        request = decode_json(gzip.decompress(body) if sample.encoding else body)
        items = request[items_field]
        texts = [
            get_text(item.get("content"))
            for item in items
            if item.get("role") in INSTRUCTION_ROLES
        ]
        turns = [item for item in items if item.get("role") not in INSTRUCTION_ROLES]
        system_message = {"role": "system", "content": "\n\n".join(texts)}
        request[items_field] = [system_message, *turns]
        return encode_json(request)

    app = ReferenceMiddleware(receive_one_message, hoist_instructions)
    return create_http_target(app, sample)


def create_ceiling_target(sample):
    """Scan the body and, if a rewrite would change it, encode it. Apply no rule."""
    scan_body = DIALECTS[sample.api].scanner.scan_body
    is_rewritten = rewrite(sample.body, sample.api) != sample.body

    def scan_and_encode(body):
        records = scan_body(body)
        return msgspec.json.encode(records) if is_rewritten else body

    app = ReferenceMiddleware(receive_one_message, scan_and_encode)
    return create_http_target(app, sample)


def create_asgi_target(sample, policy="hoist", **options):
    app = DevRoleMiddleware(receive_one_message, policy=policy, **options)
    return create_http_target(app, sample)


def create_websocket_target(sample):
    text = '{"type":"response.create",' + sample.body[1:].decode()
    call_app = _create_asgi_call(
        DevRoleMiddleware(receive_one_message, policy="hoist"),
        {"type": "websocket", "path": PATHS["responses"]},
        {"type": "websocket.receive", "text": text},
    )
    return partial(_run_without_event_loop, call_app)


def create_wsgi_target(sample):
    def read_body(environ, start_response):
        return [environ["wsgi.input"].read()]

    app = DevRoleWSGIMiddleware(read_body, policy="hoist")
    environ = {
        "REQUEST_METHOD": "POST",
        "PATH_INFO": PATHS[sample.api],
        "CONTENT_LENGTH": str(len(sample.body)),
    }
    return lambda: app(environ | {"wsgi.input": BytesIO(sample.body)}, None)


def create_bytes_target(sample):
    return partial(rewrite, sample.body, sample.api, "hoist")


def create_dict_target(sample):
    return partial(rewrite, orjson.loads(sample.body), sample.api, "hoist")


def create_str_target(sample):
    return partial(rewrite, sample.body.decode(), sample.api, "hoist")


class FakeTransport:
    """Sends probes to a fake `server_kind` with Qwen3.8, and accepts `sample`."""

    def __init__(self, server_kind, sample):
        self._server = FakeInferenceServer(server_kind, {"m": "qwen3_8"})
        self._path = PATHS[sample.api]
        self._response = httpx2.Response(200, json={"choices": []})

    def handle_request(self, request):
        if request.url.path == self._path:
            return self._response
        probe = HTTPRequest(request.method, str(request.url), request.read(), ())
        response = self._server.send(probe)
        headers = {"server": response.server}
        return httpx2.Response(response.status, headers=headers, content=response.body)


@freeze_policy_cache()
def create_transport_target(sample, server_kind="other", **options):
    url = f"http://localhost{PATHS[sample.api]}"
    request = httpx2.Request("POST", url, content=sample.body)
    transport = DevRoleTransport(FakeTransport(server_kind, sample), **options)
    return partial(transport.handle_request, request)


@freeze_policy_cache()
def create_rejected_transport_target(sample):
    """Send `sample` to a backend that rejects it and accepts any synthetic request."""
    url = f"http://localhost{PATHS[sample.api]}"
    body = b'{"is_invalid":true,' + sample.body[1:]
    choice = {"message": {"content": "."}, "finish_reason": "length"}
    completion = {"choices": [choice], "usage": {"prompt_tokens": 100}}

    def handle_request(request):
        if request.url != url:
            return httpx2.Response(404)
        if b'"is_invalid"' in request.read():
            return httpx2.Response(400, json={"error": "Unknown field."})
        return httpx2.Response(200, json=completion)

    transport = DevRoleTransport(httpx2.MockTransport(handle_request))
    return partial(transport.handle_request, httpx2.Request("POST", url, content=body))


def create_batch_line_target(sample):
    envelope = b'{"custom_id":"1","method":"POST","url":"%b","body":%b}'
    line = envelope % (PATHS[sample.api].encode(), sample.body)
    return create_bare_line_target(sample._replace(body=line))


def create_bare_line_target(sample):
    rewriter = LineRewriter(load_settings({"policy": "hoist"}))
    return partial(rewriter.rewrite_line, sample.body)


def create_preference_row_target(sample):
    """Rewrite the messages of `sample` as the prompt of a TRL preference row."""
    completion = [{"role": "assistant", "content": "Done."}]
    prompt = orjson.loads(sample.body)["messages"]
    row = {"prompt": prompt, "chosen": completion, "rejected": completion}
    return create_bare_line_target(sample._replace(body=orjson.dumps(row)))


def _fit_middleware(middleware, sample):
    """Send `sample` once on an event loop, so that later calls find a cached policy."""
    call_app = _create_http_call(middleware, sample)
    asyncio.run(call_app())
    return partial(_run_without_event_loop, call_app)


@freeze_policy_cache()
def create_vllm_target(sample):
    """Run the middleware inside a fake vLLM with Qwen3.8."""
    backend = FakeInferenceServer("vllm", {"m": "qwen3_8"})

    async def app(scope, receive, send):
        if scope["path"] == PATHS[sample.api]:
            await receive()
        else:
            await backend.app(scope, receive, send)

    app.state = backend.app.state
    return _fit_middleware(DevRoleMiddleware(app), sample)


@freeze_policy_cache()
def create_gateway_target(sample):
    """Run the middleware in a gateway whose upstream is a fake llama.cpp."""
    with run_app_server("uvicorn", "benchmarks.targets:llama_app") as upstream:
        middleware = DevRoleMiddleware(receive_one_message, upstream=upstream.url)
        return _fit_middleware(middleware, sample)


def create_process_target(code):
    """Run the Python source `code` in a new interpreter, and return its output."""
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # As in an installed package.
    command = [sys.executable, "-c", code]
    return partial(subprocess.check_output, command, cwd=ROOT, env=env)
