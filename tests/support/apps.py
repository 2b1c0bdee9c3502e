"""Echo apps for real servers to host.

With the query parameter `signal_directory`, an app streams instead: it sends one chunk,
waits for the file `resume`, streams until the client disconnects, and creates `closed`.
"""

import asyncio
import time
from pathlib import Path
from threading import Barrier
from urllib.request import urlopen

import flask
import litestar
import quart
from asgiref.wsgi import WsgiToAsgi
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Mount, Route, WebSocketRoute

from devrole_middleware import DevRoleMiddleware, DevRoleWSGIMiddleware, wsgi_to_asgi

CHAT = "/v1/chat/completions"
BARRIER = Barrier(8)


async def echo_request(request):
    body = await request.body()
    if "signal_directory" not in request.query_params:
        return Response(body)
    signal_directory = Path(request.query_params["signal_directory"])

    async def generate_chunks():
        try:
            yield b"first\n"
            while not (signal_directory / "resume").exists():
                await asyncio.sleep(0.01)
            while True:
                yield b"more\n"
                await asyncio.sleep(0.01)
        finally:
            (signal_directory / "closed").touch()

    return StreamingResponse(generate_chunks())


async def get_report(request):
    report = request.state.devrole_report
    return JSONResponse({"hoisted": report and report.hoisted})


async def echo_frame(websocket):
    await websocket.accept()
    await websocket.send_text(await websocket.receive_text())
    await websocket.close()


starlette_app = Starlette(
    routes=[
        Route(CHAT, echo_request, methods=["POST"]),
        Route("/report" + CHAT, get_report, methods=["POST"]),
        WebSocketRoute("/v1/responses", echo_frame),
    ]
)
starlette_app.add_middleware(DevRoleMiddleware)
mounted_app = Starlette(routes=[Mount("/inner", starlette_app)])


@litestar.post(CHAT, status_code=200)
async def echo_litestar_request(request: litestar.Request) -> bytes:
    return await request.body()


@litestar.post("/report" + CHAT, status_code=200)
async def get_litestar_report(request: litestar.Request) -> dict:
    report = request.state.devrole_report
    return {"hoisted": report and report.hoisted}


litestar_app = litestar.Litestar(
    [echo_litestar_request, get_litestar_report], middleware=[DevRoleMiddleware]
)

quart_app = quart.Quart(__name__)
quart_app.asgi_app = DevRoleMiddleware(quart_app.asgi_app)


@quart_app.post(CHAT)
async def echo_quart_request():
    return await quart.request.get_data()


@quart_app.post("/report" + CHAT)
async def get_quart_report():
    report = quart.request.scope["state"]["devrole_report"]
    return {"hoisted": report and report.hoisted}


flask_app = flask.Flask(__name__)


@flask_app.post(CHAT)
def echo_flask_request():
    body = flask.request.get_data()
    if "signal_directory" not in flask.request.args:
        return body
    signal_directory = Path(flask.request.args["signal_directory"])

    def generate_chunks():
        yield b"first\n"
        while not (signal_directory / "resume").exists():
            time.sleep(0.01)
        while True:
            yield b"more\n"
            time.sleep(0.01)

    response = flask.Response(generate_chunks())
    response.call_on_close((signal_directory / "closed").touch)
    return response


@flask_app.post("/barrier")
def wait_at_barrier():
    """Respond once `BARRIER.parties` requests are in this view at the same time."""
    return str(BARRIER.wait(timeout=60))


@flask_app.post("/report" + CHAT)
def get_flask_report():
    report = flask.request.environ["devrole.report"]
    return {"hoisted": report and report.hoisted}


wsgi_app = DevRoleWSGIMiddleware(flask_app)
bridged_app = wsgi_to_asgi(flask_app)
plain_bridge_app = DevRoleMiddleware(WsgiToAsgi(flask_app))


def create_flask_gateway(upstream):
    """Return a Flask app that forwards to `upstream`, behind the middleware."""
    app = flask.Flask(__name__)
    app.wsgi_app = DevRoleWSGIMiddleware(app.wsgi_app, upstream=upstream)

    @app.post("/<path:path>")
    def forward_request(path):
        response = urlopen(f"{upstream}/{path}", flask.request.get_data())
        return flask.Response(response, content_type=response.headers["content-type"])

    return app
