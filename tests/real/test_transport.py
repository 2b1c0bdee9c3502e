"""`DevRoleTransport` under the real SDKs, and gateways, in front of llama-server."""

import asyncio
from itertools import count

import anthropic
import httpx
import httpx2
import openai
import pytest
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from devrole_middleware import DevRoleTransport

from ..support.conversations import build_request, find_markers
from ..support.processes import (
    TEMPLATES,
    get_last_prompt,
    run_app_server,
    run_llama_server,
)

REQUEST_NUMBERS = count(10)


@pytest.fixture(scope="module")
def gemma():
    """Gemma 3 rejects a hoisted `U D U`. No test names it, so only probes help."""
    with run_llama_server(TEMPLATES / "gemma3.jinja", "-t", "1") as server:
        yield server


def build_arguments(api, model="m", role_sequence="UDU"):
    """Return SDK arguments whose last message has a marker of its own."""
    messages = build_request(role_sequence)["messages"]
    messages[-1]["content"] += f" <R{next(REQUEST_NUMBERS)}>"
    arguments = {"model": model, "stream": True, "extra_body": {"temperature": 0}}
    if api == "responses":
        return arguments | {"input": messages, "max_output_tokens": 4}
    return arguments | {"messages": messages, "max_tokens": 4}


def assert_prompt_is_complete(server, arguments):
    actual = find_markers(get_last_prompt(server))
    assert sorted(actual) == sorted(find_markers(arguments))


def get_resource(client, api):
    return client.responses if api == "responses" else client.chat.completions


def create_openai_client(url, http_client=None):
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key="unused", http_client=http_client, max_retries=0
    )


def test_default_policy_is_rejected_without_probes(gemma):
    http_client = openai.DefaultHttpxClient(transport=DevRoleTransport(fit=False))
    client = create_openai_client(gemma.url, http_client)
    with client, pytest.raises(openai.APIStatusError, match="must alternate"):
        client.chat.completions.create(**build_arguments("chat"))


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("client_type", [openai.DefaultHttpxClient, httpx.Client])
def test_sync_openai_sdk_is_fitted(gemma, client_type, api):
    arguments = build_arguments(api)
    http_client = client_type(transport=DevRoleTransport())
    with create_openai_client(gemma.url, http_client) as client:
        assert len(list(get_resource(client, api).create(**arguments))) > 1
    assert_prompt_is_complete(gemma, arguments)


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize(
    "client_type", [openai.DefaultAsyncHttpxClient, httpx.AsyncClient]
)
async def test_async_openai_sdk_is_fitted_under_concurrency(gemma, client_type, api):
    arguments = build_arguments(api)

    async def count_events(client):
        stream = await get_resource(client, api).create(**arguments)
        return len([event async for event in stream])

    async with openai.AsyncOpenAI(
        base_url=f"{gemma.url}/v1",
        api_key="unused",
        http_client=client_type(transport=DevRoleTransport()),
        max_retries=0,
    ) as client:
        event_counts = await asyncio.gather(*(count_events(client) for _ in range(3)))
    assert min(event_counts) > 1
    assert_prompt_is_complete(gemma, arguments)


class GenerationOnlyTransport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """Hides llama-server's render endpoint, as a hosted provider would."""

    def __init__(self, inner):
        self.inner = inner

    def handle_request(self, request):
        if not request.url.path.startswith("/v1/"):
            return httpx2.Response(404)
        return self.inner.handle_request(request)

    async def handle_async_request(self, request):
        if not request.url.path.startswith("/v1/"):
            return httpx2.Response(404)
        return await self.inner.handle_async_request(request)


def test_sync_stream_is_retried_under_learned_policy(gemma):
    arguments = build_arguments("chat")
    with httpx2.HTTPTransport() as inner:
        transport = DevRoleTransport(GenerationOnlyTransport(inner))
        client = create_openai_client(gemma.url, httpx2.Client(transport=transport))
        assert len(list(client.chat.completions.create(**arguments))) > 1
    assert_prompt_is_complete(gemma, arguments)


async def test_async_stream_is_retried_under_learned_policy(gemma):
    arguments = build_arguments("responses")
    async with httpx2.AsyncHTTPTransport() as inner:
        transport = DevRoleTransport(GenerationOnlyTransport(inner))
        client = openai.AsyncOpenAI(
            base_url=f"{gemma.url}/v1",
            api_key="unused",
            http_client=httpx2.AsyncClient(transport=transport),
            max_retries=0,
        )
        stream = await client.responses.create(**arguments)
        assert len([event async for event in stream]) > 1
    assert_prompt_is_complete(gemma, arguments)


def test_sync_anthropic_sdk_is_fitted(gemma):
    arguments = build_arguments("messages", role_sequence="USU")
    with anthropic.Anthropic(
        base_url=gemma.url,
        api_key="unused",
        http_client=anthropic.DefaultHttpxClient(transport=DevRoleTransport()),
    ) as client:
        assert len(list(client.messages.create(**arguments))) > 1
    assert_prompt_is_complete(gemma, arguments)


async def test_async_anthropic_sdk_uses_configured_placement(gemma):
    arguments = build_arguments("messages", role_sequence="US")
    transport = DevRoleTransport(policy="hoist-all")
    async with anthropic.AsyncAnthropic(
        base_url=gemma.url,
        api_key="unused",
        http_client=anthropic.DefaultAsyncHttpxClient(transport=transport),
    ) as client:
        assert [event async for event in await client.messages.create(**arguments)]
    markers = find_markers(get_last_prompt(gemma))
    assert (markers[0], markers[-1]) == ("S1", "U0")


async def test_pydantic_ai_keeps_leading_system_messages(llama):
    async with openai.DefaultAsyncHttpxClient(transport=DevRoleTransport()) as client:
        provider = OpenAIProvider(
            base_url=f"{llama.url}/v1", api_key="unused", http_client=client
        )
        model = OpenAIChatModel("m", provider=provider)
        agent = Agent(model, system_prompt=["<S0>", "<S1>"])
        await agent.run("<U2>", model_settings={"max_tokens": 8, "temperature": 0})
    assert find_markers(get_last_prompt(llama)) == ["S0", "S1", "U2"]


def test_fastapi_gateway_example_fits_each_backend(gemma, llama):
    env = {"GEMMA_URL": gemma.url, "QWEN_URL": llama.url}
    with (
        run_app_server("uvicorn", "examples.gateway:app", env=env) as gateway,
        create_openai_client(gateway.url) as client,
    ):
        for api in ("chat", "responses"):
            # These aliases match the example's globs, but no model family.
            for model, backend in (("gemmaish", gemma), ("qwenish", llama)):
                arguments = build_arguments(api, model)
                stream = get_resource(client, api).create(**arguments)
                assert len(list(stream)) > 1
                assert stream.response.headers["x-devrole-placement"] != "unchanged"
                assert_prompt_is_complete(backend, arguments)


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_flask_gateway_fits_upstream(gemma, api):
    arguments = build_arguments(api)
    app = f"tests.support.apps:create_flask_gateway({gemma.url!r})"
    with (
        run_app_server("gunicorn", app) as gateway,
        create_openai_client(gateway.url) as client,
    ):
        assert len(list(get_resource(client, api).create(**arguments))) > 1
    assert_prompt_is_complete(gemma, arguments)
