"""The effect of each option on the ASGI and WSGI middleware."""

import io

import pytest

from devrole_middleware import (
    DevRoleMiddleware,
    DevRoleWSGIMiddleware,
    Policy,
    rewrite,
    wsgi_to_asgi,
)

from .support.adapters import ADAPTERS, CHAT
from .support.conversations import build_request, encode_json

BODY = encode_json(build_request("UDU"))

each_adapter = pytest.mark.parametrize("send_request", ADAPTERS)


@each_adapter
@pytest.mark.parametrize(
    ("path", "api"),
    [
        ("/chat/completions", "chat"),
        ("/a/b/v1/chat/completions/", "chat"),
        ("/v1/chat/completions/render", "chat"),
        ("/tokenize", "chat"),
        ("/apply-template", "chat"),
        ("/v1/responses/compact", "responses"),
        ("/v1/responses/input_tokens", "responses"),
        ("/v1/responses/render", "responses"),
        ("/anthropic/v1/messages", "messages"),
        ("/v1/messages/count_tokens", "messages"),
        ("/my/chat", "chat"),
        ("/raw/chat/completions", None),
        ("/v1/completions", None),
        ("/v1/groupchat/completions", None),
        ("/v1/responses/resp_1/cancel", None),
        ("/v1/threads/t/messages", None),
        ("/api/chat", "ollama"),
        ("/api/generate", None),
    ],
)
def test_path_selects_api(send_request, path, api):
    body = encode_json(build_request("UDU", "responses") | build_request("UDU"))
    actual = send_request(
        body, path, paths={"my/chat": "chat", "/raw/chat/completions": None}
    )
    assert actual.body == (rewrite(body, api) if api else body)


@each_adapter
def test_only_post_is_rewritten(send_request):
    assert send_request(BODY, method="PUT").body == BODY


def test_wsgi_body_of_unknown_length_is_not_read():
    stream = io.BytesIO(BODY)
    environ = {"REQUEST_METHOD": "POST", "PATH_INFO": CHAT, "wsgi.input": stream}
    assert (
        DevRoleWSGIMiddleware(lambda environ, _: environ["wsgi.input"])(environ, None)
        is stream
    )
    assert stream.tell() == 0


@each_adapter
@pytest.mark.parametrize(
    ("model", "placement"),
    [("gpt-5", "rename"), ("o3", "off"), ("qwen", "inline"), (7, "inline")],
)
def test_first_matching_model_glob_applies(send_request, model, placement):
    body = encode_json(build_request("UDU", model=model))
    actual = send_request(
        body, policy="inline", models={"gpt-*": "rename", "[go]*": Policy("off")}
    )
    assert actual.body == rewrite(body, policy=placement)


@each_adapter
def test_policy_function_selects_policy(send_request):
    actual = send_request(
        BODY,
        policy=lambda model, api: Policy.for_backend(
            "https://api.openai.com/v1", model, api
        ),
    )
    assert actual.body == rewrite(BODY, policy="rename")


@pytest.mark.parametrize(
    "adapter", [DevRoleMiddleware, DevRoleWSGIMiddleware, wsgi_to_asgi]
)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"policy": "hoisted"},
            "'hoisted'; choose from hoist, inline, hoist-only",
        ),
        ({"polcy": "hoist"}, "'polcy'; choose from policy, template, models"),
        ({"models": {"a": "unknown"}}, "'unknown'; choose from hoist"),
        ({"models": ["a"]}, "models must be a table"),
        (
            {"paths": {"/a": "openai"}},
            "'openai'; choose from chat, responses, messages",
        ),
        ({"paths": ["/a"]}, "paths must be a table"),
        ({"max_body_size": 0}, "positive"),
        ({"max_body_size": "1MB"}, "positive"),
        ({"fit": "no"}, "true or false"),
        ({"on_rewrite": "print"}, "function"),
        ({"upstream": "ftp://127.0.0.1"}, "upstream must be a URL"),
        ({"upstream": {"a": "http://127.0.0.1:port"}}, "upstream must be a URL"),
        ({"upstream": "127.0.0.1:1", "upstream_api_key": "a\nb"}, "printable ASCII"),
        ({"template": "missing.jinja"}, "'missing.jinja' is not a file"),
    ],
)
def test_invalid_option_fails_at_construction(adapter, options, message):
    with pytest.raises(ValueError, match=message):
        adapter(None, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Policy("up"), "choose from hoist"),
        (lambda: Policy(note="no placeholder"), "{text}"),
        (lambda: Policy(alternate="no"), "true or false"),
        (lambda: Policy(repairs={"user_frist"}), "choose from user-first"),
        (lambda: Policy(repairs="user-first"), "a list of names"),
        (lambda: rewrite(b"", api="gemini"), "choose from chat"),
    ],
)
def test_invalid_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@each_adapter
def test_on_rewrite_exception_is_logged_and_ignored(send_request, caplog):
    def raise_key_error(report):
        raise KeyError(report.model)

    body = encode_json(build_request("UDU", model="\x1b[2J\nm"))
    assert send_request(body, on_rewrite=raise_key_error).body == rewrite(body)
    assert caplog.messages == [
        "on_rewrite raised KeyError('\\x1b[2J\\nm'); the request is still forwarded"
    ]
