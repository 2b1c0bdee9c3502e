"""A mock of the inference servers' render routes, with real templates and faults.

llama.cpp, Ollama and vLLM are also tested for real. The other mocks follow source
code: KoboldCpp 1.127's `koboldcpp.py`, and llama-swap's `internal/server/`.
"""

import asyncio
import json
import re
from functools import cache
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from devrole_middleware.apis import DIALECTS
from devrole_middleware.fitting.backend import HTTPRequest, HTTPResponse
from devrole_middleware.fitting.templates.jinja import TemplateRenderer
from devrole_middleware.fitting.templates.sources import load_templates

from .processes import TEMPLATES

CHAT_PATH = "/v1/chat/completions"
COUNT_PATH = "/v1/messages/count_tokens"
_MODEL_PATHS = {
    "llama.cpp": ["/apply-template", "/tokenize", COUNT_PATH],
    "vllm": ["/tokenize", "/detokenize", COUNT_PATH],
    "koboldcpp": ["/api/extra/tokencount"],
    "ollama": ["/api/chat"],
}


class ReceivedRequest(NamedTuple):
    path: str
    model: str | None
    body: dict
    headers: dict


class FakeInferenceServer:
    """Serves as an ASGI `app`, and as a probe's `send` and `send_async`.

    The chat route returns the rendered prompt in the field `prompt`.

    Attributes:
        kind: `llama.cpp`, `vllm`, `koboldcpp`, `ollama`, `llama-swap`, or `other`,
            which has only the chat route.
        swapped_server: Behind llama-swap, a FakeInferenceServer in place of llama.cpp.
        templates: The template name of each model; under None, of any model.
        key: The required Authorization header, if any.
        convert_messages: Changes the chat messages that the Messages route renders.
        queued_statuses: Replace the next responses. None leaves a response as it is.
        intercept: Called with each ReceivedRequest. It may return an HTTPResponse
            to use instead, or raise.
        blocking_events: By model, an asyncio.Event that async requests wait for.
    """

    def __init__(self, kind, templates, key=None):
        self.kind = kind
        self.templates = templates
        self.key = key
        self.swapped_server = None
        self.convert_messages = lambda messages: messages
        self.received_requests = []
        self.queued_statuses = []
        self.intercept = lambda request: None
        self.blocking_events = {}
        route = Route("/{path:path}", self._handle_asgi, methods=["GET", "POST"])
        self.app = Starlette(routes=[route])
        if kind == "vllm":  # identifies the server to a middleware inside it
            self.app.state.online_renderer = object()

    def send(self, request):
        return self._build_response(self._record_request(request))

    async def send_async(self, request):
        received = self._record_request(request)
        if received.model in self.blocking_events:
            await self.blocking_events[received.model].wait()
        await asyncio.sleep(0)
        return self._build_response(received)

    async def _handle_asgi(self, request):
        url = f"/{request.path_params['path']}?{request.url.query}"
        body = await request.body()
        response = await self.send_async(
            HTTPRequest(request.method, url, body, request.headers.items())
        )
        headers = {"server": response.server, "content-type": "application/json"}
        return Response(response.body, response.status, headers)

    def _record_request(self, request):
        url = urlsplit(request.url)
        body = json.loads(request.body or "{}")
        model = body.get("model", parse_qs(url.query).get("model", [None])[0])
        headers = {name.lower(): value for name, value in request.headers}
        received = ReceivedRequest(unquote(url.path), model, body, headers)
        self.received_requests.append(received)
        return received

    def _build_response(self, request):
        if response := self.intercept(request):
            return response
        status = self.queued_statuses.pop(0) if self.queued_statuses else None
        if status:
            content = {"error": "injected fault"}
        elif self.key and request.headers.get("authorization") != self.key:
            status, content = 401, {"error": "invalid API key"}
        elif self.kind == "llama-swap":
            status, content = self._route_llama_swap(request)
        else:
            status, content = self._route_request(self.kind, request)
        return HTTPResponse(status, json.dumps(content).encode(), self.kind)

    def _route_llama_swap(self, request):
        if request.path == "/api/version":
            return 200, {"version": "300", "commit": "abc", "build_date": "2027"}
        for model in self.templates:
            if request.path.startswith(prefix := f"/upstream/{model}/"):
                path = "/" + request.path.removeprefix(prefix)
                request = request._replace(path=path)
                if server := self.swapped_server:
                    return server._route_request(server.kind, request)
                return self._route_request("llama.cpp", request._replace(model=model))
        if request.path.startswith("/upstream/"):
            return 404, {"error": "model not found"}
        return self._route_request("other", request)

    def _route_request(self, kind, request):
        template = self.templates.get(None) or self.templates.get(request.model)
        match kind, request.path:
            case "llama.cpp", "/props" if template or request.model is None:
                return 200, {"chat_template": template, "build_info": "b1"}
            case "vllm", "/v1/models":
                return 200, {"data": [{"id": name} for name in self.templates]}
            case "koboldcpp", "/props":
                return 200, {"chat_template": template}
            case "koboldcpp", "/api/extra/version":
                return 200, {"result": "KoboldCpp"}
            case (("koboldcpp" | "ollama"), "/api/version"):
                return 200, {"version": "0.7.0"}
            case "ollama", "/api/tags":
                models = [
                    {"name": f"{name}:latest", "digest": digest}
                    for name, digest in self.templates.items()
                ]
                return 200, {"models": models}
            case "llama.cpp", "/props":
                pass
            case _, path if path not in (CHAT_PATH, *_MODEL_PATHS.get(kind, ())):
                return 404, {"detail": "Not Found"}
        if template is None:
            message = f"The model `{request.model}` does not exist."
            return 404, {"error": {"message": message}}
        if request.path == "/detokenize":
            return 200, {"prompt": "".join(request.body["tokens"])}
        if "messages" not in request.body:
            if request.path == "/tokenize":
                return 200, {"tokens": _tokenize(request.body.get("content", ""))}
            return 400, {"error": "'messages' is required"}
        if (kind, request.path) == ("llama.cpp", "/tokenize"):
            return 200, {"tokens": []}
        return self._render_request(template, request)

    def _render_request(self, template, request):
        api = "messages" if "/messages" in request.path else "chat"
        messages, tools = DIALECTS[api].to_chat(request.body)
        if api == "messages":
            messages = self.convert_messages(messages)
        prompt = _render_prompt(template, json.dumps([messages, tools]))
        if not isinstance(prompt, str):
            return 400, {"error": {"message": prompt.message}}
        if request.body.get("_debug_render_only"):
            return 200, {"_debug_info": {"rendered_template": prompt}}
        contents = {
            "/tokenize": {"tokens": _tokenize(prompt)},
            COUNT_PATH: {"input_tokens": len(_tokenize(prompt))},
        }
        return 200, contents.get(request.path, {"prompt": prompt})


def _tokenize(text):
    """Return a token for each word and each other character. A token is its text."""
    return re.findall(r"(?s) ?[a-zA-Z]+|.", text)


@cache
def get_renderer(template):
    return TemplateRenderer(load_templates(TEMPLATES / f"{template}.jinja"))


@cache
def _render_prompt(template, conversation_json):
    return get_renderer(template).render_conversation(*json.loads(conversation_json))
