"""A relay that lets real agents make tool calls on a model too small to make one.

A real server converts each request and renders its prompt. If it rejects the request,
the agent gets that rejection. Otherwise the relay sends the next scripted response.
"""

import hashlib
import json
import re
import socket
import time
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random
from threading import Lock, Thread
from typing import NamedTuple

import httpx

from .processes import TEMPLATES, run_llama_server, wait_until
from .scripted_responses import ToolCall, encode_response

CONTEXT_SIZE = 98_304
_APIS = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
}
# The name of each client's shell tool, and of its parameter.
_SHELL_TOOLS = {"exec_command": "cmd", "Bash": "command", "bash": "command"}


class ShellCall(NamedTuple):
    """A scripted call of the agent's shell tool."""

    command: str
    is_truncated: bool = False


class NamedCall(NamedTuple):
    """A scripted call of any tool."""

    name: str
    arguments: dict


class Rendering(NamedTuple):
    prompt: str
    token_count: int


@dataclass
class Exchange:
    """A generation request, with its prompt or else the server's error."""

    headers: dict
    body: dict
    prompt: str = ""
    error: str = ""

    @property
    def is_synthetic(self):
        """Whether the proxy made up the request, to learn from a rejection."""
        limit = self.body.get("max_output_tokens") or self.body.get("max_tokens")
        return limit is not None and limit <= 16

    @property
    def shell_tool_name(self):
        for tool in self.body.get("tools") or ():
            name = tool.get("function", tool).get("name")
            if name in _SHELL_TOOLS:
                return name
        return None


class LlamaRenderer:
    """Renders with a llama-server whose context is too small for any prompt.

    Its `exceed_context_size_error` shows that the converter and template have passed.
    """

    def __init__(self, server):
        self.server = server
        self.client = httpx.Client(base_url=server.url, timeout=120)

    def render_request(self, path, body):
        """Return a Rendering, or the httpx.Response that rejects `body`."""
        log_offset = self.server.log_path.stat().st_size
        response = self.client.post(path, json=body)
        error = response.json()["error"]
        if error["type"] != "exceed_context_size_error":
            return response
        if _APIS[path] != "chat":
            body = wait_until(lambda: self._find_converted_request(log_offset))
        prompt = self.client.post("/apply-template", json=body).json()["prompt"]
        return Rendering(prompt, error["n_prompt_tokens"])

    def _find_converted_request(self, log_offset):
        # A thread writes the log, so earlier requests' lines may follow `log_offset`.
        # Only a generation request logs the context size error after its conversion.
        with self.server.log_path.open(errors="replace") as log_file:
            log_file.seek(log_offset)
            log, is_complete, _ = log_file.read().rpartition("send_error: task id")
        requests = re.findall(r"converted request: (.*)", log)
        return is_complete and requests and json.loads(requests[-1])


class VllmRenderer:
    """Renders with vLLM's render server."""

    def __init__(self, server):
        self.client = httpx.Client(base_url=server.url, timeout=120)

    def render_request(self, path, body):
        """Return a Rendering, or the httpx.Response that rejects `body`."""
        response = self.client.post(f"{path}/render", json=body)
        if response.status_code != 200:
            return response
        tokens = response.json()["token_ids"]
        response = self.client.post("/detokenize", json={"tokens": tokens})
        return Rendering(response.json()["prompt"], len(tokens))


@dataclass
class ScriptedServer:
    """The state of the relay.

    Attributes:
        script: The tool calls of each coming response to a request that offers a
            shell tool. An empty list, or the end of the script, is a final answer.
        is_opaque: Answer 404 on every route but the three generation routes.
        reasoning: The reasoning in each response.
        is_fragmented: Send each scripted response in chunks of 1 to 20 bytes.
    """

    renderer: LlamaRenderer | VllmRenderer
    script: deque
    is_opaque: bool
    url: str = ""
    reasoning: str = ""
    is_fragmented: bool = False
    exchanges: list = field(default_factory=list)

    @property
    def prompts(self):
        """The prompts of the accepted requests that offered a shell tool."""
        return [
            exchange.prompt
            for exchange in self.exchanges
            if exchange.prompt
            and exchange.shell_tool_name
            and not exchange.is_synthetic
        ]

    @property
    def errors(self):
        return [exchange.error for exchange in self.exchanges if exchange.error]

    def handle_request(self, method, target, headers, content):
        """Return the status, body and content type of the response."""
        path = target.partition("?")[0]
        if path in _APIS:
            return self._generate_response(path, Exchange(headers, json.loads(content)))
        if self.is_opaque:
            return 404, b'{"error": "not found"}', "application/json"
        response = self.renderer.client.request(
            method,
            target,
            content=content,
            headers={"content-type": "application/json"},
        )
        body = re.sub(rb'"n_ctx":\d+', b'"n_ctx":%d' % CONTEXT_SIZE, response.content)
        return response.status_code, body, "application/json"

    def _generate_response(self, path, exchange):
        result = self.renderer.render_request(path, exchange.body)
        if isinstance(result, httpx.Response):
            exchange.error = result.text
            self.exchanges.append(exchange)
            return result.status_code, result.content, "application/json"
        exchange.prompt = result.prompt
        self.exchanges.append(exchange)
        tool_calls = []
        if self.script and exchange.shell_tool_name and not exchange.is_synthetic:
            tool_calls = [
                _build_tool_call(call, exchange.shell_tool_name)
                for call in self.script.popleft()
            ]
        body, content_type = encode_response(
            _APIS[path],
            tool_calls,
            index=len(self.exchanges),
            input_tokens=result.token_count,
            is_streamed=exchange.body.get("stream"),
            reasoning=self.reasoning,
        )
        return 200, body, content_type


def _build_tool_call(call, tool_name):
    if isinstance(call, NamedCall):
        call_id = f"call_{hashlib.md5(repr(call).encode()).hexdigest()}"
        return ToolCall(call_id, call.name, json.dumps(call.arguments))
    arguments = json.dumps({_SHELL_TOOLS[tool_name]: call.command})
    if call.is_truncated:
        arguments = arguments.removesuffix('"}')
    # As long as the ids of llama-server, where Mistral's template demands 9 characters.
    call_id = f"call_{hashlib.md5(call.command.encode()).hexdigest()}"
    return ToolCall(call_id, tool_name, arguments)


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        with self.server.lock:
            status, body, content_type = self.server.state.handle_request(
                self.command, self.path, headers, content
            )
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        if self.server.state.is_fragmented and content_type == "text/event-stream":
            self._write_fragments(body)
        else:
            self.wfile.write(body)

    do_GET = do_POST

    def _write_fragments(self, body):
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        random = Random(len(body))
        while body:
            size = random.randint(1, 20)
            self.wfile.write(body[:size])
            body = body[size:]
            time.sleep(0.001)  # The reader would otherwise get several at once.

    def log_message(self, *arguments):
        pass


@contextmanager
def run_scripted_server(renderer, script=(), *, is_opaque=False):
    """Yield a ScriptedServer that listens on a free loopback port."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _RequestHandler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        server.state = ScriptedServer(renderer, deque(script), is_opaque, url)
        server.lock = Lock()
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server.state
        finally:
            server.shutdown()


@contextmanager
def run_scripted_llama_server(
    template_name, script=(), *, is_opaque=False, build="llama", server_flags=()
):
    """Yield a ScriptedServer in front of llama-server, whose model is `local`."""
    flags = ["--alias", "local", "--verbose", "--no-warmup", "-t", "1", "-c", "256"]
    # The smallest -c is 256, but a slot's context is capped at the model's.
    flags += ["--override-kv", "llama.context_length=int:2"]
    template = TEMPLATES / f"{template_name}.jinja"
    with run_llama_server(template, *flags, *server_flags, build=build) as llama_server:
        renderer = LlamaRenderer(llama_server)
        with (
            renderer.client,
            run_scripted_server(renderer, script, is_opaque=is_opaque) as server,
        ):
            yield server
