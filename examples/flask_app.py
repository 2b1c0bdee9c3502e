"""Flask. Run: gunicorn examples.flask_app:app"""

from typing import Any

from flask import Flask, request

from devrole_middleware import DevRoleWSGIMiddleware

from .qwen import create_completion

app = Flask(__name__)
app.wsgi_app = DevRoleWSGIMiddleware(app.wsgi_app)


@app.post("/v1/chat/completions")
def handle_chat_request() -> tuple[dict[str, Any], int]:
    return create_completion(request.get_json())
