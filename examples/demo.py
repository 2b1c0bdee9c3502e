"""Sends user, developer, user to Qwen3.8's template, with and without the middleware.

Run: make demo
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import openai
import uvicorn
from fastapi import FastAPI

from .fastapi_app import app, router

MESSAGES = [
    {"role": "user", "content": "Hi there"},
    {"role": "developer", "content": "Answer with exactly one word."},
    {"role": "user", "content": "What is the capital of France?"},
]


@contextmanager
def serve_app(asgi_app: FastAPI) -> Iterator[str]:
    """Serve `asgi_app` from a thread, and yield its base URL."""
    server = uvicorn.Server(uvicorn.Config(asgi_app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = True
            thread.join()


def print_response(asgi_app: FastAPI) -> None:
    """Send `MESSAGES` to `asgi_app`, and print the error or the prompt."""
    with serve_app(asgi_app) as base_url:
        client = openai.OpenAI(base_url=base_url, api_key="unused")
        try:
            completion = client.chat.completions.create(
                model="qwen3.8", messages=MESSAGES
            )
        except openai.BadRequestError as error:
            print(f"  {error.status_code} {error.body['message']}")
        else:
            print("  200, and the model's prompt is:\n")
            print(completion.choices[0].message.content.rstrip())


def main() -> None:
    print("The request:")
    for message in MESSAGES:
        print(f"  {message['role']:10} {message['content']}")

    print("\nWithout the middleware:")
    plain_app = FastAPI()
    plain_app.include_router(router)
    print_response(plain_app)

    print("\nWith app.add_middleware(DevRoleMiddleware):")
    print_response(app)


if __name__ == "__main__":
    main()
