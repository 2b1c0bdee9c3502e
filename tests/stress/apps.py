"""The backends of the soak test."""

import asyncio
import json
import re
from collections import Counter

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from devrole_middleware import DevRoleMiddleware, DevRoleWSGIMiddleware

from ..support.conversations import PATHS
from ..support.faulty_histories import EVERY_REPAIR
from ..support.opaque_backend import REJECTION_FORMATS, OpaqueBackend

STRICT_TEMPLATES = ("gemma3", "mistral_nemo", "qwen3_8")

_accepted_request_ids = set()
_request_counts = Counter(client=0, synthetic=0, duplicate=0)


async def echo_body(request):
    """Stream the request body back in two chunks."""
    body = await request.body()

    async def generate_chunks():
        yield body[: len(body) // 2]
        await asyncio.sleep(0.002)
        yield body[len(body) // 2 :]

    return StreamingResponse(generate_chunks())


def echo_wsgi_body(environ, start_response):
    start_response("200 OK", [("Content-Type", "application/json")])
    return [environ["wsgi.input"].read()]


async def echo_prompt(request):
    """Reject the request or return its prompt, as a backend with no render endpoint.

    The number in the model's name selects the template and the rejection format.
    """
    body = await request.body()
    model_number = int(json.loads(body)["model"].removeprefix("alias-"))
    formats = list(REJECTION_FORMATS)
    backend = OpaqueBackend(
        STRICT_TEMPLATES[model_number % len(STRICT_TEMPLATES)],
        formats[model_number % len(formats)],
    )
    backend.generate_text = lambda prompt: prompt
    response = backend.handle_request(request.url.path, body)

    match = re.search(rb"<Q(\d+)>", body)
    _request_counts["client" if match else "synthetic"] += 1
    if match:
        _request_counts["duplicate"] += match[1] in _accepted_request_ids
        if backend.prompts:
            _accepted_request_ids.add(match[1])
    headers = {"x-accepted": str(bool(backend.prompts))}
    return Response(response.body, response.status, headers, response.content_type)


async def get_request_counts(request):
    return JSONResponse(_request_counts)


def create_app(endpoint, *other_routes):
    routes = [Route(path, endpoint, methods=["POST"]) for path in PATHS.values()]
    return Starlette(routes=[*routes, *other_routes])


echo_app = create_app(echo_body)
strict_app = create_app(echo_prompt, Route("/counts", get_request_counts))
asgi_app = DevRoleMiddleware(echo_app, policy=EVERY_REPAIR)
wsgi_app = DevRoleWSGIMiddleware(echo_wsgi_body, policy=EVERY_REPAIR)
