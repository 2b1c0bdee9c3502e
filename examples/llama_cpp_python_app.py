"""The middleware inside llama-cpp-python's server.

Run: MODEL=m.gguf DEVROLE_TEMPLATE=m.gguf uvicorn examples.llama_cpp_python_app:app
"""

import os

from llama_cpp.server.app import create_app
from llama_cpp.server.settings import ModelSettings, ServerSettings

from devrole_middleware import DevRoleMiddleware

app = create_app(
    server_settings=ServerSettings(),
    model_settings=[ModelSettings(model=os.environ["MODEL"])],
)
app.add_middleware(DevRoleMiddleware)
