"""A backend with no render endpoint. It reports only a status and a token count."""

import json
import re
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import NamedTuple

from devrole_middleware.apis import DIALECTS
from devrole_middleware.fitting.backend import HTTPResponse
from devrole_middleware.fitting.learning.token_counts import parse_generation_response
from devrole_middleware.fitting.probes import Rejection
from devrole_middleware.fitting.templates.jinja import TemplateRenderer
from devrole_middleware.fitting.templates.sources import load_templates

from .processes import TEMPLATES

COMPLETION_TEXT = "Completed."
EVENT_STREAM = "text/event-stream"


class Response(NamedTuple):
    status: int
    body: bytes
    content_type: str = "application/json"
    retry_after: str = "0"


def build_error(status, message="Failed."):
    return Response(status, json.dumps({"error": {"message": message}}).encode())


def build_error_event(message):
    data = build_error(200, message).body
    return Response(200, b"event: error\ndata: " + data + b"\n\n", EVENT_STREAM)


# Each takes the template's message and whether the request is streamed.
REJECTION_FORMATS = {
    "LM Studio": lambda message, is_streamed: (
        build_error_event(message) if is_streamed else build_error(400, message)
    ),
    "mlx-lm": lambda message, _: Response(404, json.dumps({"error": message}).encode()),
    "TGI": lambda message, _: build_error(422, message),
    "transformers": lambda *_: Response(500, b"Internal Server Error", "text/plain"),
    "llama-cpp-python": lambda message, is_streamed: (
        Response(200, b"", EVENT_STREAM) if is_streamed else build_error(500, message)
    ),
    "OpenRouter": lambda message, _: build_error(200, message),
    "llama-swap": lambda message, _: build_error_event(message),
}


@cache
def load_renderer(template_name):
    """Return a function from chat messages and tools to a prompt or a `Rejection`."""
    sources = load_templates(TEMPLATES / f"{template_name}.jinja")
    return TemplateRenderer(sources).render_conversation


class OpaqueBackend:
    """Serves the generation endpoint of every API for one model.

    Attributes:
        render: Such as the result of `load_renderer`.
        intercept: Gets each body, and may return a `Response` to send instead.
        requests: The bodies received at a generation endpoint.
        prompts: The prompts of the accepted requests.
    """

    def __init__(self, render, rejection_format="LM Studio"):
        self.render = load_renderer(render) if isinstance(render, str) else render
        self.build_rejection = REJECTION_FORMATS[rejection_format]
        self.intercept = lambda body: None
        self.count_tokens = lambda prompt: len(re.findall(r"\w+|\S", prompt))
        self.generate_text = lambda prompt: COMPLETION_TEXT
        self.requests = []
        self.headers = []
        self.prompts = []

    def handle_request(self, url, data, headers=()):
        path = url.partition("?")[0]
        apis = [api for api, each in DIALECTS.items() if path.endswith(each.endpoint)]
        if not (apis and data):
            return build_error(404, "No such route.")
        [api] = apis
        body = json.loads(data)
        self.requests.append(body)
        self.headers.append({name.lower(): value for name, value in headers})
        if response := self.intercept(body):
            return response
        prompt = self.render(*DIALECTS[api].to_chat(body))
        if isinstance(prompt, Rejection):
            return self.build_rejection(prompt.message, bool(body.get("stream")))
        self.prompts.append(prompt)
        completion = _build_completion(
            api, self.generate_text(prompt), self.count_tokens(prompt)
        )
        data = json.dumps(completion).encode()
        if body.get("stream"):
            return Response(200, b"data: " + data + b"\n\n", EVENT_STREAM)
        return Response(200, data)

    def create_generator(self, api):
        """Return the `GenerateCompletion` function for `api`."""

        async def generate_completion(body):
            response = self.handle_request(DIALECTS[api].endpoint, json.dumps(body))
            return parse_generation_response(api, *response[:2])

        return generate_completion

    def send_probe(self, request):
        response = self.handle_request(request.url, request.body, request.headers)
        return HTTPResponse(response.status, response.body)

    async def send_probe_async(self, request):
        return self.send_probe(request)


def _build_completion(api, text, token_count):
    if api == "responses":
        item = {"type": "message", "content": [{"type": "output_text", "text": text}]}
        usage = {"input_tokens": token_count}
        return {"status": "completed", "error": None, "output": [item], "usage": usage}
    if api == "messages":
        uncached_count = min(token_count, 1)
        usage = {
            "input_tokens": uncached_count,
            "cache_read_input_tokens": token_count - uncached_count,
        }
        content = [{"type": "text", "text": text}]
        return {
            "content": content,
            "model": "m",
            "stop_reason": "end_turn",
            "usage": usage,
        }
    message = {"role": "assistant", "content": text}
    if api == "ollama":
        return {"message": message, "done": True, "prompt_eval_count": token_count}
    choice = {"finish_reason": "stop", "message": message}
    return {"choices": [choice], "usage": {"prompt_tokens": token_count}}


@contextmanager
def run_opaque_backend(backend):
    """Serve `backend` from threads of this process, and yield its URL."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        wbufsize = -1

        def do_POST(self):
            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            response = backend.handle_request(self.path, data, self.headers.items())
            self.send_response(response.status)
            self.send_header("Content-Type", response.content_type)
            self.send_header("Content-Length", str(len(response.body)))
            self.send_header("Retry-After", response.retry_after)
            self.end_headers()
            self.wfile.write(response.body)

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
