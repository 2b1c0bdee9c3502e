"""The middleware inside LiteLLM's proxy.

Run: CONFIG_FILE_PATH=config.yaml uvicorn examples.litellm_app:app
"""

from litellm.proxy.proxy_server import app

from devrole_middleware import DevRoleMiddleware

app.add_middleware(DevRoleMiddleware)
