import json
import shlex
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from ..support.processes import run_cli


@dataclass
class PrintedCommand:
    """The output of `devrole launch --print`, with its exit status and stderr."""

    environment: dict
    arguments: list
    exit_status: int
    stderr: str


@dataclass
class FakeUpstream:
    """A server with fixed JSON responses.

    Attributes:
        routes: For each path with its query, a JSON value, an error status, a
            tuple of both, or a function that returns one of those.
            Other paths get 404.
        requests: The target, headers and JSON body of each request.
    """

    url: str
    routes: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        upstream = self.server.upstream
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        upstream.requests.append((self.path, self.headers, json.loads(content or "{}")))
        result = upstream.routes.get(self.path, 404)
        if callable(result):
            result = result()
        status = result if isinstance(result, int) else 200
        if isinstance(result, tuple):
            status, result = result
        body = json.dumps(result).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@pytest.fixture
def upstream():
    """An upstream that lists one model, `local`, as vLLM does."""
    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        server.upstream = FakeUpstream(f"http://127.0.0.1:{server.server_port}")
        models = [{"id": "local", "max_model_len": 65536}]
        server.upstream.routes["/v1/models"] = {"data": models}
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.upstream
        server.shutdown()


@pytest.fixture
def print_command(upstream):
    """Return a function that runs `devrole launch --print` and parses its output."""

    def run_launch(agent_name, *arguments, env=None):
        result = run_cli(
            *("launch", agent_name, "--upstream", upstream.url, "--print", *arguments),
            env=env,
        )
        if result.returncode:
            return PrintedCommand({}, [], result.returncode, result.stderr)
        words = shlex.split(result.stdout.replace(" \\\n", " "), comments=True)
        index = words.index(agent_name)
        environment = dict(word.split("=", 1) for word in words[:index])
        return PrintedCommand(environment, words[index + 1 :], 0, result.stderr)

    return run_launch
