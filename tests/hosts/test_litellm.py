"""The callback and the middleware in real LiteLLM, in front of real llama-server."""

import json
import os
import subprocess
from itertools import count

import httpx
import pytest

from devrole_middleware import rewrite

from ..support.conversations import PATHS, build_request, find_markers, get_items_field
from ..support.opaque_backend import OpaqueBackend, build_error, run_opaque_backend
from ..support.processes import (
    LITELLM_ENV,
    LITELLM_KEY,
    PARTS,
    ROOT,
    TEMPLATES,
    find_free_port,
    get_last_prompt,
    read_modelfile,
    run_litellm_proxy,
    run_llama_server,
    run_ollama,
)
from ..support.prompts import read_ollama_prompt
from ..support.render_backend import RenderBackend

MESSAGES = build_request("UDU")["messages"]
REQUEST_NUMBERS = count()


@pytest.fixture(scope="module")
def gemma():
    """Gemma 3 rejects a hoisted `U D U`. Its name here is `m`, so only probes help."""
    with run_llama_server(TEMPLATES / "gemma3.jinja", "-t", "1") as server:
        yield server


@pytest.fixture(scope="module")
def deployments(gemma):
    credentials = {"api_base": f"{gemma.url}/v1", "api_key": "dummy"}
    unreachable = {"api_base": f"http://127.0.0.1:{find_free_port()}/v1"}
    return {
        "native": {"model": "openai/m", **credentials},
        "bridged": {
            "model": "hosted_vllm/m",
            "use_chat_completions_api": True,
            **credentials,
        },
        "failing": {"model": "openai/gpt-5", **credentials, **unreachable},
    }


@pytest.fixture(scope="module")
def litellm_proxy(deployments):
    with run_litellm_proxy(
        deployments,
        litellm_settings={"callbacks": "devrole_middleware.adapters.litellm.callback"},
        router_settings={"fallbacks": [{"failing": ["bridged"]}], "num_retries": 0},
    ) as server:
        yield server


@pytest.fixture(scope="module")
def call_sdk():
    """Yield a function that runs one command in `litellm_worker`."""
    with subprocess.Popen(
        [PARTS / "litellm/bin/python", "-m", "tests.hosts.litellm_worker"],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"], **LITELLM_ENV},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as worker:

        def send_command(function, *args, setup=(), **kwargs):
            command = {"env": {}, "api_base": None, "credential": {}, "options": {}}
            command |= dict(setup, function=function, args=args, kwargs=kwargs)
            print(json.dumps(command), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        yield send_command


def build_unique_request(api, model, role_sequence="UDU"):
    """Return a request with a late instruction, and a text that identifies it."""
    limit_field = "max_output_tokens" if api == "responses" else "max_tokens"
    if api == "messages":
        role_sequence = role_sequence.replace("D", "S")
    body = build_request(role_sequence, api, model=model, **{limit_field: 16})
    request_id = f"(request {next(REQUEST_NUMBERS)})"
    body[get_items_field(api)][0]["content"] += request_id
    return body, request_id


def assert_prompt_is_complete(server, body, request_id):
    prompt = get_last_prompt(server)
    assert request_id in prompt
    assert sorted(find_markers(prompt)) == sorted(find_markers(body))


def post_to_proxy(server, api, body):
    headers = {"authorization": f"Bearer {LITELLM_KEY}"}
    response = httpx.post(
        server.url + PATHS[api], json=body, headers=headers, timeout=120
    )
    assert response.status_code == 200, response.text


@pytest.mark.parametrize("model", ["native", "bridged", "failing"])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_proxy_callback_fits_deployment(gemma, litellm_proxy, api, model):
    body, request_id = build_unique_request(api, model)
    post_to_proxy(litellm_proxy, api, body)
    assert_prompt_is_complete(gemma, body, request_id)


def test_middleware_runs_in_proxy_app(gemma, deployments, monkeypatch):
    monkeypatch.setenv("DEVROLE_UPSTREAM", gemma.url)
    with run_litellm_proxy(deployments, "examples.litellm_app:app") as server:
        for api, model in (
            ("chat", "native"),
            ("responses", "native"),
            ("responses", "bridged"),
        ):
            body, request_id = build_unique_request(api, model)
            post_to_proxy(server, api, body)
            assert_prompt_is_complete(gemma, body, request_id)


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
@pytest.mark.parametrize(
    ("function", "api", "positional_fields", "is_streamed"),
    [
        ("completion", "chat", (), False),
        ("completion", "chat", ("model", "messages"), True),
        ("acompletion", "chat", (), False),
        ("acompletion", "chat", ("model",), False),
        ("acompletion", "chat", ("model", "messages"), False),
        ("responses", "responses", (), False),
        ("responses", "responses", ("input", "model"), False),
        ("aresponses", "responses", (), False),
        ("anthropic.messages.acreate", "messages", (), False),
    ],
)
def test_sdk_call_is_rewritten(
    gemma, call_sdk, provider, function, api, positional_fields, is_streamed
):
    # LiteLLM alone would turn `U D U` into `U S U`, which Gemma 3 accepts.
    body, request_id = build_unique_request(api, f"{provider}/m", "UDUU")
    kwargs = body | {"api_base": f"{gemma.url}/v1", "api_key": "dummy"}
    args = [kwargs.pop(name) for name in positional_fields]
    result = call_sdk(function, *args, stream=is_streamed, **kwargs)
    assert result == {"status": 200, "args": args}
    assert_prompt_is_complete(gemma, body, request_id)


def test_local_model_named_claude_is_fitted(gemma, call_sdk):
    body, request_id = build_unique_request("messages", "anthropic/claude-opus-5")
    call_sdk("anthropic.messages.acreate", api_base=gemma.url, api_key="dummy", **body)
    assert_prompt_is_complete(gemma, body, request_id)


@pytest.mark.parametrize(
    ("model", "setup", "placement"),
    [
        ("openai/gpt-5", {}, "rename"),
        (
            "azure/gpt-5",
            {"env": {"AZURE_API_BASE": "https://a.openai.azure.com"}},
            "rename",
        ),
        ("azure/gpt-5", {"api_base": "https://a.openai.azure.com"}, "rename"),
        ("anthropic/claude-opus-5", {}, "off"),
        ("gemini/gemini-3-pro", {}, "off"),
        ("vertex_ai_beta/gemini-3-pro", {}, "off"),
        ("vertex_ai/claude-opus-5", {}, "off"),
        ("bedrock/converse/meta.llama3-3-70b-instruct-v1:0", {}, "off"),
        ("bedrock/amazon.nova-pro-v1:0", {}, "off"),
        ("bedrock/invoke/meta.llama2-13b-chat-v1", {}, "hoist"),
        ("openrouter/anthropic/claude-opus-5", {}, "off"),
        ("openrouter/someone/model-claude-distill", {}, "hoist"),
        ("no-such-provider/m", {}, "off"),
    ],
)
def test_hosted_deployment_gets_placement(call_sdk, model, setup, placement):
    actual = call_sdk("hook", model=model, messages=MESSAGES, setup=setup)
    assert actual == rewrite(MESSAGES, policy=placement)


@pytest.mark.parametrize(
    ("model", "placement"),
    [("claude-opus-5", "off"), ("Qwen-Claude-Opus-Distill", "hoist")],
)
def test_anthropic_provider_without_render_endpoint(call_sdk, model, placement):
    with run_opaque_backend(OpaqueBackend("qwen3_8")) as url:
        actual = call_sdk(
            "hook", model=f"anthropic/{model}", messages=MESSAGES, api_base=url
        )
    assert actual == rewrite(MESSAGES, policy=placement)


@pytest.mark.parametrize("source", ["api_base", "env", "credential"])
def test_deployment_is_probed_at_its_url_with_its_key(call_sdk, source):
    backend = RenderBackend("gemma3")
    with run_opaque_backend(backend) as url:
        setup, kwargs = {
            "api_base": ({"api_base": url}, {"api_key": "k"}),
            "env": ({"env": {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "k"}}, {}),
            "credential": (
                {"credential": {"api_base": url, "api_key": "k"}},
                {"litellm_credential_name": "saved"},
            ),
        }[source]
        messages = call_sdk(
            "hook", model="openai/gpt-5", messages=MESSAGES, setup=setup, **kwargs
        )
    assert backend.render_markers({"messages": messages}) == ["D1", "U0", "U2"]
    assert backend.get_probe_header_values("authorization") == {"Bearer k"}


@pytest.mark.parametrize("function", ["completion", "acompletion"])
@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_rejection_teaches_next_call(call_sdk, function, provider):
    backend = OpaqueBackend("gemma3")
    # LiteLLM has a retry of its own for the wording of Gemma's error.
    backend.build_rejection = lambda *_: build_error(400)
    with run_opaque_backend(backend) as url:
        kwargs = build_request(
            "SUU", model=f"{provider}/m", api_base=f"{url}/v1", api_key="k"
        )
        statuses = [call_sdk(function, **kwargs)["status"] for _ in range(2)]
    assert statuses == [400, 200]
    assert find_markers(backend.prompts[-1]) == ["S0", "U1", "U2"]
    assert {headers["authorization"] for headers in backend.headers} == {"Bearer k"}


@pytest.mark.parametrize("function", ["completion", "acompletion"])
def test_rejection_on_messages_teaches_next_call(call_sdk, function):
    """LiteLLM reads this credential only after the policy has been resolved."""
    backend = OpaqueBackend("qwen3_8")
    with run_opaque_backend(backend) as url:
        kwargs = build_request("SAU", model="anthropic/m", api_base=url)
        kwargs["setup"] = {"env": {"ANTHROPIC_AUTH_TOKEN": "k"}}
        backend.intercept = lambda body: (
            body["messages"][0]["role"] != "user" and build_error(400)
        )
        statuses = [call_sdk(function, **kwargs)["status"] for _ in range(2)]
    assert statuses == [400, 200]


@pytest.mark.parametrize("function", ["completion", "acompletion"])
def test_dry_run_changes_nothing(call_sdk, function):
    backend = RenderBackend("gemma3")
    backend.build_rejection = lambda *_: build_error(400)
    with run_opaque_backend(backend) as url:
        kwargs = build_request(
            "UU", model="openai/m", api_base=url + "/v1", api_key="k"
        )
        result = call_sdk(function, setup={"options": {"dry_run": True}}, **kwargs)
    assert result["status"] == 400
    assert {len(body["messages"]) for body in backend.requests} == {2}


@pytest.fixture(scope="module")
def ollama():
    modelfile = read_modelfile("llama31_ollama") + "\nPARAMETER num_thread 1"
    with run_ollama(modelfiles={"m": modelfile}, model_file="empty.gguf") as server:
        yield server


@pytest.mark.parametrize("is_positional", [False, True])
@pytest.mark.parametrize("function", ["completion", "acompletion"])
def test_late_instruction_survives_ollama_truncation(
    ollama, call_sdk, function, is_positional
):
    def fetch_markers(messages):
        offset = ollama.log_path.stat().st_size
        arguments = {"model": "ollama_chat/m", "messages": messages}
        args = arguments.values() if is_positional else ()
        kwargs = {} if is_positional else arguments
        kwargs |= {"api_base": ollama.url, "num_ctx": 512, "max_tokens": 1}
        assert call_sdk(function, *args, **kwargs)["status"] == 200
        return find_markers(read_ollama_prompt(ollama, offset))

    messages = build_request("SUASUAUAU")["messages"]
    assert fetch_markers(messages) == find_markers(messages)
    messages[5]["content"] += " word" * 600
    assert fetch_markers(messages) == ["S0", "S3", "U6", "A7", "U8"]
