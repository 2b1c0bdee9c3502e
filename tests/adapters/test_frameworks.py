"""A configuration error stops start-up under each framework."""

import subprocess
import sys

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from devrole_middleware import ConfigError, DevRoleMiddleware

from ..support.adapters import create_message_queue
from ..support.processes import ROOT

DJANGO_SCRIPT = """
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application

settings.configure()
for name in ("DevRoleMiddleware", "DevRoleWSGIMiddleware"):
    settings.MIDDLEWARE = [f"devrole_middleware.{name}"]
    for get_application in (get_asgi_application, get_wsgi_application):
        try:
            get_application()
        except ValueError as error:
            print(error)
"""


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"policy": "inlnie"}, "unknown policy 'inlnie'"),
        ({"upstream": "http://upstream.test"}, "[gateway]"),
    ],
    ids=["invalid option", "missing extra"],
)
async def test_error_under_add_middleware_fails_lifespan(
    monkeypatch, options, expected
):
    monkeypatch.setitem(sys.modules, "httpx2", None)
    app = Starlette()
    app.add_middleware(DevRoleMiddleware, **options)
    incoming = create_message_queue({"type": "lifespan.startup"})
    outgoing = create_message_queue()
    with pytest.raises((ConfigError, ModuleNotFoundError)):
        await app({"type": "lifespan"}, incoming.get, outgoing.put)
    message = outgoing.get_nowait()
    assert message["type"] == "lifespan.startup.failed"
    assert expected in message["message"]


def test_django_middleware_setting_raises_with_advice():
    command = [sys.executable, "-c", DJANGO_SCRIPT]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert [line.partition("application = ")[2] for line in lines] == [
        *["DevRoleMiddleware(get_asgi_application())"] * 2,
        *["DevRoleWSGIMiddleware(get_wsgi_application())"] * 2,
    ]


def test_error_in_mounted_application_is_raised_by_request():
    sub_app = Starlette()
    sub_app.add_middleware(DevRoleMiddleware, policy="inlnie")
    app = Starlette()
    app.mount("/llm", sub_app)
    with TestClient(app) as client, pytest.raises(ConfigError, match="inlnie"):
        client.post("/llm/v1/chat/completions")


def test_error_in_wrapped_mount_is_raised_at_once():
    with pytest.raises(ConfigError, match="inlnie"):
        Starlette().mount("/llm", DevRoleMiddleware(Starlette(), policy="inlnie"))
