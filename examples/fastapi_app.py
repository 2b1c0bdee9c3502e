"""FastAPI or Starlette, with a streamed response.

Run: uvicorn examples.fastapi_app:app
"""

import json
from collections.abc import Iterator

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from devrole_middleware import DevRoleMiddleware

from .qwen import create_completion

router = APIRouter()


@router.post("/v1/chat/completions")
async def handle_chat_request(request: Request) -> Response:
    body = await request.json()
    payload, status = create_completion(body)
    if status == 200 and body.get("stream"):
        return StreamingResponse(
            generate_events(payload["choices"][0]["message"]["content"]),
            media_type="text/event-stream",
        )
    return JSONResponse(payload, status)


def generate_events(text: str) -> Iterator[str]:
    for line in text.splitlines(keepends=True):
        chunk = {
            "object": "chat.completion.chunk",
            "choices": [{"index": 0, "delta": {"content": line}}],
        }
        yield f"data: {json.dumps(chunk)}\n\n"
    yield "data: [DONE]\n\n"


app = FastAPI()
app.include_router(router)
app.add_middleware(DevRoleMiddleware)
