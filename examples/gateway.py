"""A streaming FastAPI gateway that routes to two backends by model name.

Run: QWEN_URL=http://localhost:8080 GEMMA_URL=http://localhost:8081 \
     uvicorn examples.gateway:app

Needs the `gateway` extra. BACKEND_API_KEY is the backends' key, if they have one.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase

import httpx2
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from starlette.background import BackgroundTask

from devrole_middleware import DevRoleMiddleware

BACKEND_URLS = {
    "qwen*": os.environ.get("QWEN_URL", "http://localhost:8080"),
    "gemma*": os.environ.get("GEMMA_URL", "http://localhost:8081"),
}
API_KEY = os.environ.get("BACKEND_API_KEY", "unused")


class RoutingFields(BaseModel):
    model: str


@asynccontextmanager
async def open_backend_client(app: FastAPI) -> AsyncIterator[dict[str, object]]:
    headers = {"authorization": f"Bearer {API_KEY}", "content-type": "application/json"}
    async with httpx2.AsyncClient(headers=headers, timeout=600) as client:
        yield {"backend_client": client}


app = FastAPI(lifespan=open_backend_client)
app.add_middleware(DevRoleMiddleware, upstream=BACKEND_URLS, upstream_api_key=API_KEY)


@app.post("/v1/chat/completions")
@app.post("/v1/responses")
@app.post("/v1/messages")
async def forward_request(fields: RoutingFields, request: Request) -> StreamingResponse:
    """Forward the body, which the middleware has rewritten for its backend."""
    url = get_backend_url(fields.model) + request.url.path
    client: httpx2.AsyncClient = request.state.backend_client
    backend_request = client.build_request("POST", url, content=await request.body())
    try:
        response = await client.send(backend_request, stream=True)
    except httpx2.TransportError as error:
        raise HTTPException(502, "The backend is unreachable.") from error

    report = request.state.devrole_report
    return StreamingResponse(
        response.aiter_bytes(),
        response.status_code,
        headers={"x-devrole-placement": report.placement if report else "unchanged"},
        media_type=response.headers.get("content-type"),
        background=BackgroundTask(response.aclose),
    )


def get_backend_url(model: str) -> str:
    for glob, url in BACKEND_URLS.items():
        if fnmatchcase(model, glob):
            return url.rstrip("/").removesuffix("/v1")
    raise HTTPException(404, f"The model must match one of {list(BACKEND_URLS)}.")
