"""An upstream for `serve` that captures the session's requests and relays probes."""

from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue
from threading import Thread

import httpx

from .conversations import MARKER_PATTERN


class CapturingRelay(ThreadingHTTPServer):
    """Puts each body with a marker in `bodies`, and relays the rest to `client`."""

    request_queue_size = 128

    def __init__(self, client):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.client = client
        self.bodies = SimpleQueue()
        self.url = f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if MARKER_PATTERN.search(body.decode()):
            self.server.bodies.put(body)
            response = httpx.Response(200, json={})
        else:
            response = self.server.client.request(self.command, self.path, content=body)
        self.send_response_only(response.status_code)
        for name in ("content-type", "server"):
            if name in response.headers:
                self.send_header(name, response.headers[name])
        self.send_header("content-length", str(len(response.content)))
        self.end_headers()
        self.wfile.write(response.content)

    do_GET = do_POST


@contextmanager
def run_relay(upstream_url):
    headers = {"content-type": "application/json", "connection": "close"}
    with (
        httpx.Client(base_url=upstream_url, headers=headers, timeout=300) as client,
        CapturingRelay(client) as relay,
    ):
        Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
