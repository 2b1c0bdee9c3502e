"""`--dry-run`."""

import gzip

import pytest

from ..support.proxy import CHAT_BODY, accept_request

GZIP_HEADERS = {"Content-Encoding": "gzip"}


async def test_dry_run_forwards_original_request(start_servers):
    proxy, upstream = await start_servers(accept_request, "--dry-run")
    body = gzip.compress(CHAT_BODY)
    await proxy.post_body(body, headers=GZIP_HEADERS)
    [request] = upstream.requests
    assert (request.body, request.headers["content-encoding"]) == (body, "gzip")


async def test_dry_run_logs_and_counts_rewrite(start_servers, caplog):
    proxy, _ = await start_servers(accept_request, "--dry-run")
    await proxy.post_body()
    assert "U D U -> S U U. Dry run: the original request" in caplog.messages[-1]
    expected = 'devrole_rewrites_total{api="chat",placement="hoist"} 1.0'
    assert expected in await proxy.get_metrics()


@pytest.mark.filterwarnings("ignore:Sending a large body")
@pytest.mark.parametrize(
    ("body", "options"),
    [
        (CHAT_BODY + b" " * (5 << 20), {}),
        (CHAT_BODY + b" " * (5 << 20), {"chunked": True}),
        (gzip.compress(b" " * (1 << 20)), {"headers": GZIP_HEADERS}),
        (b'{"messages":' + b"[" * 400_000, {}),
    ],
    ids=["too large", "too large and chunked", "too large decompressed", "too deep"],
)
async def test_dry_run_forwards_body_over_limit(start_servers, caplog, body, options):
    flags = ("--dry-run", "--max-body-size", "500kb")
    proxy, upstream = await start_servers(accept_request, *flags)
    assert (await proxy.post_body(body, **options)).status == 200
    assert [request.body for request in upstream.requests] == [body]
    assert caplog.messages[-1].endswith("not rewritten")
