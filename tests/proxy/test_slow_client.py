"""Flow control between a fast upstream and a client that stops reading.

These tests run `serve` as a process, because its event loop has its own TLS layer.
"""

import http.client
import socket
import socketserver
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from threading import Thread

import pytest
import trustme

from ..support.processes import run_proxy
from ..support.proxy import CHAT_BODY, CHAT_PATH, TEST_TIMEOUT_SECONDS

EVENTS = b'data: {"choices":[{"delta":{"content":"token"}}]}\n\n' * 50
STALL_SECONDS = 0.3


class StreamHandler(socketserver.StreamRequestHandler):
    """Sends `X-Chunk-Count` chunks, and closes the connection at once."""

    def handle(self):
        self.rfile.readline()
        headers = http.client.parse_headers(self.rfile)
        self.rfile.read(int(headers["Content-Length"]))
        chunk_count = int(headers["X-Chunk-Count"])
        with suppress(OSError):
            self.request.sendall(
                b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
                b"Connection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
            )
            for _ in range(chunk_count):
                self.request.sendall(b"%x\r\n%b\r\n" % (len(EVENTS), EVENTS))
                self.server.sent_size += len(EVENTS)
            self.request.sendall(b"0\r\n\r\n")
            if isinstance(self.request, ssl.SSLSocket):
                self.request.setblocking(False)
                self.request.unwrap()  # sends close_notify without awaiting the reply


@pytest.fixture(scope="module", params=["http", "https"])
def servers(request, tmp_path_factory):
    """The proxy's port, and its upstream."""
    authority = trustme.CA()
    authority_path = tmp_path_factory.mktemp("tls") / "ca.pem"
    authority.cert_pem.write_to_path(authority_path)
    address = ("127.0.0.1", 0)
    with socketserver.ThreadingTCPServer(address, StreamHandler) as upstream:
        upstream.daemon_threads = True
        upstream.sent_size = 0
        if request.param == "https":
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            upstream.socket = context.wrap_socket(upstream.socket, server_side=True)
        upstream.socket.listen(64)
        Thread(target=upstream.serve_forever, args=[0.005], daemon=True).start()
        url = f"{request.param}://127.0.0.1:{upstream.server_address[1]}"
        env = {"SSL_CERT_FILE": str(authority_path)}
        with run_proxy(url, "--no-fit", env=env) as proxy:
            yield proxy.port, upstream
        upstream.shutdown()


@contextmanager
def open_stream(port, chunk_count):
    """Yield the proxy's response, with its body unread."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as client:
        client.sock = socket.socket()
        client.sock.settimeout(TEST_TIMEOUT_SECONDS)
        # With loopback's segment size, the kernel would buffer several megabytes.
        client.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)
        client.sock.connect(("127.0.0.1", port))
        client.request("POST", CHAT_PATH, CHAT_BODY, {"X-Chunk-Count": chunk_count})
        yield client.getresponse()


def test_response_is_complete_if_upstream_closes_first(servers):
    port, _ = servers

    def read_after_stall(chunk_count):
        with open_stream(port, chunk_count) as response:
            time.sleep(STALL_SECONDS)
            return len(response.read())

    # The sizes put the end of the response in each buffer between the two peers.
    chunk_counts = range(100, 1000, 45)
    with ThreadPoolExecutor(len(chunk_counts)) as executor:
        sizes = list(executor.map(read_after_stall, chunk_counts))
    assert sizes == [chunk_count * len(EVENTS) for chunk_count in chunk_counts]


def test_stalled_client_blocks_upstream(servers):
    port, upstream = servers
    upstream.sent_size = 0
    response_size = 100 << 20
    with open_stream(port, response_size // len(EVENTS)):
        previous_size = None
        while upstream.sent_size != previous_size:
            previous_size = upstream.sent_size
            time.sleep(STALL_SECONDS)
    assert upstream.sent_size < response_size / 2
