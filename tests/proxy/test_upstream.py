"""The mapping of a client's path to the upstream's URL."""

import pytest

from devrole_middleware.proxy.upstream import Upstream

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize(
    ("url", "path", "expected"),
    [
        ("localhost:8080", CHAT, f"http://localhost:8080{CHAT}"),
        (" http://h/v1/ ", "/props", "http://h/props"),
        ("http://h/v1", "/chat/completions", f"http://h{CHAT}"),
        (f"http://[::1]:1{CHAT}", "/v1/models", "http://[::1]:1/v1/models"),
        ("https://h/openai", CHAT, f"https://h/openai{CHAT}"),
        ("https://h/a/v1/messages", "/v1/messages", "https://h/a/v1/messages"),
        (
            "https://chatgpt.com/backend-api/codex",
            "/v1/responses",
            "https://chatgpt.com/backend-api/codex/responses",
        ),
        ("localhost:11434/api/chat", "/api/chat", "http://localhost:11434/api/chat"),
        ("localhost:11434/api", "/api/tags", "http://localhost:11434/api/tags"),
        ("https://h/v1beta/openai/", CHAT, "https://h/v1beta/openai/chat/completions"),
        (
            "https://h/openai/deployments/m?api-version=1",
            CHAT,
            "https://h/openai/deployments/m/chat/completions?api-version=1",
        ),
    ],
)
def test_build_url_accepts_root_base_or_endpoint(url, path, expected):
    assert str(Upstream(url).build_url(path)) == expected
