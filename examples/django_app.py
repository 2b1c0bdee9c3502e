"""Django on WSGI, on ASGI, and through `wsgi_to_asgi`.

gunicorn examples.django_app:wsgi
uvicorn examples.django_app:asgi
uvicorn examples.django_app:bridged
"""

import json

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpRequest, JsonResponse
from django.urls import path

from devrole_middleware import DevRoleMiddleware, DevRoleWSGIMiddleware, wsgi_to_asgi

from .qwen import create_completion

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["localhost", "127.0.0.1"])


def handle_chat_request(request: HttpRequest) -> JsonResponse:
    payload, status = create_completion(json.loads(request.body))
    return JsonResponse(payload, status=status)


urlpatterns = [path("v1/chat/completions", handle_chat_request)]

wsgi = DevRoleWSGIMiddleware(get_wsgi_application())
asgi = DevRoleMiddleware(get_asgi_application())
bridged = wsgi_to_asgi(get_wsgi_application())
