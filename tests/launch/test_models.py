"""Model discovery, on simulated responses of each server."""

import pytest

from devrole_middleware.errors import ConfigError
from devrole_middleware.launch.models import Model, discover_model
from devrole_middleware.launch.upstream_client import UpstreamClient
from devrole_middleware.proxy.client import open_client_session
from devrole_middleware.proxy.upstream import Upstream

LLAMA_PROPERTIES = {
    "default_generation_settings": {"n_ctx": 20_000},
    "modalities": {"vision": True, "audio": False},
}


async def run_discovery(upstream, name=None, *, api_key="", warn=pytest.fail):
    address = Upstream(upstream.url)
    async with open_client_session(address) as session:
        client = UpstreamClient(session, address, api_key)
        return await discover_model(client, name, warn=warn)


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
async def test_context_size_is_read_from_model_list(upstream, field):
    set_model_list(upstream, "m", **{field: 20_000})

    assert await run_discovery(upstream) == Model("m", 20_000)
    assert len(upstream.requests) == 1


async def test_image_support_is_read_from_model_list(upstream):
    architecture = {"input_modalities": ["text", "image"]}
    set_model_list(upstream, "m", context_length=20_000, architecture=architecture)

    assert (await run_discovery(upstream)).supports_images


async def test_llama_cpp_model_name_is_encoded_in_query(upstream):
    set_model_list(upstream, "a/b&c:Q4", owned_by="llamacpp")
    upstream.routes["/props?model=a%2Fb%26c%3AQ4"] = LLAMA_PROPERTIES

    assert await run_discovery(upstream) == Model("a/b&c:Q4", 20_000, True)


async def test_llama_swap_model_is_read_through_upstream_route(upstream):
    set_model_list(upstream, "m", owned_by="llama-swap")
    upstream.routes["/upstream/m/props?model=m"] = LLAMA_PROPERTIES

    assert (await run_discovery(upstream)).context_size == 20_000


async def test_ollama_cloud_model_is_not_loaded(upstream):
    set_model_list(upstream, "m:cloud")
    upstream.routes["/api/ps"] = {"models": []}
    upstream.routes["/api/show"] = {
        "capabilities": ["completion", "vision"],
        "remote_host": "https://ollama.com:443",
        "model_info": {"general.architecture": "glm", "glm.context_length": 200_000},
    }

    assert await run_discovery(upstream) == Model("m:cloud", 200_000, True)
    assert "/api/generate" not in [target for target, _, _ in upstream.requests]


@pytest.mark.parametrize(("name", "size"), [("google/gemma", 4096), ("second", 8192)])
async def test_lm_studio_context_size_is_the_loaded_one(upstream, name, size):
    set_model_list(upstream, "google/gemma", "second")
    # LM Studio answers an unknown route with 200.
    upstream.routes["/api/ps"] = {"error": "Unexpected endpoint or method."}
    upstream.routes["/api/v1/models"] = build_lm_studio_list(
        {"google/gemma": 4096, "second": 8192}
    )

    assert await run_discovery(upstream, name) == Model(name, size, True)
    assert not any(body for _, _, body in upstream.requests)


async def test_lm_studio_model_is_loaded_first(upstream):
    def load_model():
        upstream.routes["/api/v1/models"] = build_lm_studio_list({"google/gemma": 4096})
        return {}

    set_model_list(upstream, "google/gemma", "text-embedding-nomic-embed-text-v1.5")
    upstream.routes["/api/v1/models"] = build_lm_studio_list({})
    upstream.routes["/v1/chat/completions"] = load_model

    assert await run_discovery(upstream) == Model("google/gemma", 4096, True)
    assert [body["max_tokens"] for _, _, body in upstream.requests if body] == [1]


async def test_named_model_needs_no_model_list(upstream):
    upstream.routes.clear()

    assert await run_discovery(upstream, "m") == Model("m")


async def test_unlisted_model_causes_warning(upstream):
    warnings = []

    assert await run_discovery(upstream, "locl", warn=warnings.append) == Model("locl")
    assert warnings == ["the upstream does not list 'locl'. It lists:\n  local"]


async def test_long_model_list_is_truncated(upstream):
    set_model_list(upstream, *(f"m{index:03}" for index in range(300)))

    with pytest.raises(ConfigError, match=r"300 models(?s:.*)m049\n  and 250 more$"):
        await run_discovery(upstream)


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
async def test_unusable_model_list_is_reported(upstream, response, api_key, message):
    upstream.routes["/v1/models"] = response

    with pytest.raises(ConfigError, match=message):
        await run_discovery(upstream, api_key=api_key)


@pytest.mark.parametrize(
    ("context_size", "limit"), [(None, None), (32_768, 8192), (1_000_000, 32_000)]
)
def test_output_limit_leaves_context_for_prompt(context_size, limit):
    assert Model("m", context_size).max_output_tokens == limit


async def test_output_limit_is_at_most_that_of_upstream(upstream):
    set_model_list(upstream, "m", context_window=131_072, max_completion_tokens=8192)

    assert (await run_discovery(upstream)).max_output_tokens == 8192
