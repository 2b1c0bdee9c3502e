"""Model discovery, on simulated responses of each server."""

import json
import re
from typing import NamedTuple

import pytest

LLAMA_PROPERTIES = {
    "default_generation_settings": {"n_ctx": 20_000},
    "modalities": {"vision": True, "audio": False},
}


class Model(NamedTuple):
    name: str
    context_size: int | None = None
    supports_images: bool = False


def get_opencode_model(command):
    """Return the name and the configuration of the model in opencode's `command`."""
    config = json.loads(command.environment["OPENCODE_CONFIG_CONTENT"])
    [entry] = config["provider"]["devrole"]["models"].items()
    return entry


@pytest.fixture
def discover_model(print_command):
    """Return a function that returns the Model that an agent is given."""

    def run_launch(*flags):
        command = print_command("opencode", *flags)
        assert "does not list" not in command.stderr
        name, config = get_opencode_model(command)
        context_size = config.get("limit", {}).get("context")
        return Model(name, context_size, "modalities" in config)

    return run_launch


def set_model_list(upstream, *names, **fields):
    upstream.routes["/v1/models"] = {"data": [{"id": name} | fields for name in names]}


def build_lm_studio_list(instances):
    loaded_instances = [
        {"id": instance_id, "config": {"context_length": size}}
        for instance_id, size in instances.items()
    ]
    model = {
        "key": "google/gemma",
        "max_context_length": 262_144,
        "loaded_instances": loaded_instances,
        "capabilities": {"vision": True},
    }
    return {"models": [{"key": "embed", "loaded_instances": []}, model]}


@pytest.mark.parametrize(
    "field", ["max_model_len", "context_length", "context_window", "max_context_length"]
)
def test_context_size_is_read_from_model_list(upstream, discover_model, field):
    set_model_list(upstream, "m", **{field: 20_000})

    assert discover_model() == Model("m", 20_000)
    assert len(upstream.requests) == 1


def test_image_support_is_read_from_model_list(upstream, discover_model):
    architecture = {"input_modalities": ["text", "image"]}
    set_model_list(upstream, "m", context_length=20_000, architecture=architecture)

    assert discover_model().supports_images


def test_llama_cpp_model_name_is_encoded_in_query(upstream, discover_model):
    set_model_list(upstream, "a/b&c:Q4", owned_by="llamacpp")
    upstream.routes["/props?model=a%2Fb%26c%3AQ4"] = LLAMA_PROPERTIES

    assert discover_model() == Model("a/b&c:Q4", 20_000, True)


def test_llama_cpp_context_size_is_the_loaded_one(upstream, discover_model):
    set_model_list(upstream, "m", owned_by="llamacpp", context_length=262_144)
    upstream.routes["/props?model=m"] = LLAMA_PROPERTIES

    assert discover_model().context_size == 20_000


def test_llama_swap_model_is_read_through_upstream_route(upstream, discover_model):
    set_model_list(upstream, "m", owned_by="llama-swap")
    upstream.routes["/upstream/m/props?model=m"] = LLAMA_PROPERTIES

    assert discover_model().context_size == 20_000


def test_ollama_cloud_model_is_not_loaded(upstream, discover_model):
    set_model_list(upstream, "m:cloud")
    upstream.routes["/api/ps"] = {"models": []}
    upstream.routes["/api/show"] = {
        "capabilities": ["completion", "vision"],
        "remote_host": "https://ollama.com:443",
        "model_info": {"general.architecture": "glm", "glm.context_length": 200_000},
    }

    assert discover_model() == Model("m:cloud", 200_000, True)
    assert "/api/generate" not in [target for target, _, _ in upstream.requests]


@pytest.mark.parametrize(("name", "size"), [("google/gemma", 4096), ("second", 8192)])
def test_lm_studio_context_size_is_the_loaded_one(upstream, discover_model, name, size):
    set_model_list(upstream, "google/gemma", "second")
    # LM Studio answers an unknown route with 200.
    upstream.routes["/api/ps"] = {"error": "Unexpected endpoint or method."}
    upstream.routes["/api/v1/models"] = build_lm_studio_list(
        {"google/gemma": 4096, "second": 8192}
    )

    assert discover_model("--model", name) == Model(name, size, True)
    assert not any(body for _, _, body in upstream.requests)


def test_lm_studio_model_is_loaded_first(upstream, discover_model):
    def load_model():
        upstream.routes["/api/v1/models"] = build_lm_studio_list({"google/gemma": 4096})
        return {}

    set_model_list(upstream, "google/gemma", "text-embedding-nomic-embed-text-v1.5")
    upstream.routes["/api/v1/models"] = build_lm_studio_list({})
    upstream.routes["/v1/chat/completions"] = load_model

    assert discover_model() == Model("google/gemma", 4096, True)
    assert [body["max_tokens"] for _, _, body in upstream.requests if body] == [1]


def test_named_model_needs_no_model_list(upstream, discover_model):
    upstream.routes.clear()

    assert discover_model("--model", "m") == Model("m")


def test_unlisted_model_causes_warning(print_command):
    command = print_command("opencode", "--model", "locl")

    assert get_opencode_model(command) == ("locl", {})
    assert "the upstream does not list 'locl'. It lists:\n  local\n" in command.stderr


def test_long_model_list_is_truncated(upstream, print_command):
    set_model_list(upstream, *(f"m{index:03}" for index in range(300)))

    stderr = print_command("opencode").stderr

    assert re.search(r"300 models(?s:.*)m049\n  and 250 more$", stderr)


@pytest.mark.parametrize(
    ("response", "api_key", "message"),
    [
        (401, "", "needs an API key.*Set DEVROLE_API_KEY"),
        (401, "wrong", "rejected the API key"),
        (503, "", "still loading"),
        (404, "", "no model list.*--model"),
        ("<html>", "", "no model list.*--model"),
        ({"data": None}, "", "lists no chat model"),
        ({"data": [{"id": "m\0"}]}, "", "unprintable"),
    ],
)
def test_unusable_model_list_is_reported(
    upstream, print_command, response, api_key, message
):
    upstream.routes["/v1/models"] = response

    command = print_command("opencode", env={"DEVROLE_API_KEY": api_key})

    assert command.exit_status == 2
    assert re.search(message, command.stderr)


@pytest.mark.parametrize(
    ("fields", "expected_limit"),
    [
        ({"max_model_len": 32_768}, 8192),
        ({"max_model_len": 1_000_000}, 32_000),
        ({"context_window": 131_072, "max_completion_tokens": 4096}, 4096),
    ],
)
def test_output_limit_fits_context_and_upstream(
    upstream, print_command, fields, expected_limit
):
    set_model_list(upstream, "m", **fields)

    _, config = get_opencode_model(print_command("opencode"))

    assert config["limit"]["output"] == expected_limit


def is_web_search_enabled(print_command, *flags):
    """Return whether Codex and Claude Code keep web search, on which they agree."""
    codex_arguments = print_command("codex", *flags).arguments
    settings = json.loads(print_command("claude", *flags).arguments[1])
    is_enabled = 'web_search="disabled"' not in codex_arguments
    assert is_enabled == ("permissions" not in settings)
    return is_enabled


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("qwen", {}, False),
        ("gpt-oss-20b", {}, False),
        ("claude-opus-5", {"max_model_len": 20_000}, False),
        ("m", {"owned_by": "llamacpp"}, False),
        ("claude-opus-5", {"owned_by": "llamacpp"}, False),
        ("claude-opus-5", {}, True),
        ("openai/gpt-5", {"context_length": 20_000}, True),
    ],
)
def test_web_search_follows_server(upstream, print_command, name, fields, expected):
    set_model_list(upstream, name, **fields)
    if "owned_by" in fields:
        upstream.routes[f"/props?model={name}"] = LLAMA_PROPERTIES

    assert is_web_search_enabled(print_command) == expected


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        ({"cloud": {"disabled": False}}, True),
        ({"cloud": {"disabled": True}}, False),
        (404, False),
    ],
)
def test_web_search_follows_ollama_cloud(upstream, print_command, status, expected):
    set_model_list(upstream, "m")
    upstream.routes["/api/ps"] = {"models": []}
    upstream.routes["/api/show"] = {"capabilities": ["completion"]}
    upstream.routes["/api/status"] = status

    assert is_web_search_enabled(print_command) == expected


def test_hosted_provider_keeps_web_search(upstream, print_command, monkeypatch):
    monkeypatch.setattr(
        "devrole_middleware.launch.models.is_hosted_provider",
        lambda url: url == upstream.url,
    )

    assert is_web_search_enabled(print_command)
    assert not is_web_search_enabled(print_command, "--no-web-search")


@pytest.mark.parametrize("flag", ["--web-search", "--dry-run"])
def test_flag_keeps_web_search(print_command, flag):
    assert is_web_search_enabled(print_command, flag)


@pytest.mark.parametrize(("agent_name", "expected"), [("claude", True), ("pi", False)])
def test_disabled_web_search_is_reported(print_command, agent_name, expected):
    assert ("--web-search" in print_command(agent_name).stderr) == expected
