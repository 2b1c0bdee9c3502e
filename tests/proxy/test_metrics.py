"""The metrics, and the counts that `devrole launch` prints."""

from aiohttp import web

from devrole_middleware.proxy.metrics import RequestCounts

from ..support.conversations import build_request, encode_json


async def send_status(request):
    if "abort" in request.query:
        request.transport.abort()
    return web.Response(status=int(request.query.get("status", 200)))


async def test_counts_cover_generation_routes(start_servers):
    proxy, _ = await start_servers(send_status)
    unchanged_body = encode_json(build_request("U"))
    await proxy.post_body()
    await proxy.post_body(params={"status": 400})
    await proxy.post_body(unchanged_body)
    await proxy.post_body(unchanged_body, params={"abort": 1})
    await proxy.send_request("GET", "/v1/models?status=404")
    assert proxy.proxy.get_counts() == RequestCounts(
        request_count=3, rewritten_count=2, rejected_count=1, upstream_failure_count=1
    )


async def test_metrics_have_documented_labels(start_servers):
    proxy, _ = await start_servers(send_status)
    await proxy.post_body(params={"status": 400})
    await proxy.send_request("GET", "/v1/models")
    assert {
        'devrole_requests_total{api="chat",status="400"} 1.0',
        'devrole_requests_total{api="other",status="200"} 1.0',
        'devrole_rewrites_total{api="chat",placement="hoist"} 1.0',
        'devrole_instructions_total{action="hoisted"} 1.0',
        "devrole_rewrite_seconds_count 1.0",
    } <= set((await proxy.get_metrics()).splitlines())
