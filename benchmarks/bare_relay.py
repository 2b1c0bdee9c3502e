"""The baseline for `devrole serve`: an aiohttp relay with the rewrite and nothing else.

It has no fitting, learning, validation, timeout, metrics or log.

usage: python -m benchmarks.bare_relay UPSTREAM_URL PORT
"""

import asyncio
import sys

import aiohttp
import uvloop
from aiohttp import web

from devrole_middleware import Policy
from devrole_middleware.apis import DIALECTS
from devrole_middleware.request import parse_request, rewrite_request

CONNECTION_HEADERS = ("Host", "Connection", "Content-Length", "Transfer-Encoding")
POLICY = Policy()


def rewrite_body(body):
    result = rewrite_request(parse_request(body, DIALECTS["chat"]), POLICY)
    return result.body if result else body


def copy_headers(headers):
    headers = headers.copy()
    for name in CONNECTION_HEADERS:
        headers.popall(name, None)
    return headers


async def run_relay(upstream_url, port):
    async def relay_request(request):
        async with session.post(
            upstream_url + request.raw_path,
            headers=copy_headers(request.headers),
            data=rewrite_body(await request.read()),
        ) as upstream_response:
            status = upstream_response.status
            headers = copy_headers(upstream_response.headers)
            if upstream_response.content_length is not None:
                body = await upstream_response.read()
                return web.Response(status=status, headers=headers, body=body)
            response = web.StreamResponse(status=status, headers=headers)
            await response.prepare(request)
            async for chunk in upstream_response.content.iter_any():
                await response.write(chunk)
            return response

    async with aiohttp.ClientSession(auto_decompress=False) as session:
        server = web.Server(relay_request, access_log=None)
        loop = asyncio.get_running_loop()
        listener = await loop.create_server(server, "127.0.0.1", port)
        await listener.serve_forever()


if __name__ == "__main__":
    uvloop.run(run_relay(sys.argv[1], int(sys.argv[2])))
