"""Runs the code blocks of docs/recipes.md, and checks the prompts that Qwen3.8 renders.

Each block runs in a process of its own, followed by the calls that a reader would add.
"""

import json
import os
import subprocess
import sys
from shlex import split
from textwrap import dedent

import pytest

from examples.qwen import create_completion

from ..support.processes import (
    CLI_COMMAND,
    PARTS,
    QWEN,
    ROOT,
    get_last_prompt,
    run_llama_router,
    run_llama_server,
    run_process,
)
from ..test_docs import CODE_BLOCK

FRAMEWORKS = PARTS / "frameworks"
FRAMEWORKS_PYTHON = FRAMEWORKS / "bin/python"
DOCUMENTED_SERVER_URL = "http://localhost:8080"
DOCUMENTED_PROXY_URL = "http://127.0.0.1:8787"

# Qwen3.8's template rejects a system message that is not the first message.
MESSAGES = [
    {"role": "system", "content": "You are a tutor."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Name a prime."},
]
EXPECTED_PROMPT = (
    "<|im_start|>system\nYou are a tutor.<|im_end|>\n"
    "<|im_start|>user\nHi<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\nHello<|im_end|>\n"
    "<|im_start|>user\n<system-reminder>\nBe brief.\n</system-reminder>\n\n"
    "Name a prime.<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)

# By heading, the number of requests and the code that sends them.
FRAMEWORK_CALLS = {
    "OpenAI Agents SDK": (
        1,
        """
        from agents import Runner

        Runner.run_sync(agent, MESSAGES[1:])
        """,
    ),
    "Pydantic AI": (
        1,
        """
        from pydantic_ai import messages

        history = [
            messages.ModelRequest([messages.UserPromptPart("Hi")]),
            messages.ModelResponse([messages.TextPart("Hello")]),
            messages.ModelRequest([messages.SystemPromptPart("Be brief.")]),
        ]
        agent.run_sync("Name a prime.", message_history=history)
        """,
    ),
    "LangChain": (
        2,
        """
        import asyncio

        llm.invoke(MESSAGES)
        asyncio.run(llm.ainvoke(MESSAGES))
        """,
    ),
    "LlamaIndex": (
        2,
        """
        import asyncio
        from llama_index.core.llms import ChatMessage

        messages = [ChatMessage(**message) for message in MESSAGES]
        llm.chat(messages)
        asyncio.run(llm.achat(messages))
        """,
    ),
}


@pytest.fixture
def llama():
    """A server for each test, so that its last prompt is never another test's."""
    with run_llama_server(QWEN, "-t", "1", "-n", "4", "-c", "512") as server:
        yield server


def read_code_blocks(heading):
    """Return the code blocks between `heading` and the next heading."""
    page = (ROOT / "docs/recipes.md").read_text()
    section = page.split(f"# {heading}\n")[1].split("\n##")[0]
    return [code for _, code in CODE_BLOCK.findall(section)]


def run_command(command, directory, env=None):
    """Run `command` with no inherited variable, so that no tracing is configured."""
    env = {
        "HOME": str(directory),
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(ROOT),
        **(env or {}),
    }
    return subprocess.run(
        command, cwd=directory, env=env, capture_output=True, text=True, timeout=300
    )


def run_python(interpreter, directory, *blocks, env=None):
    """Run `blocks` as one script, in which `MESSAGES` is defined."""
    script = "\n".join([f"MESSAGES = {MESSAGES}", *map(dedent, blocks)])
    result = run_command([interpreter, "-c", script], directory, env)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("heading", FRAMEWORK_CALLS)
def test_framework_sends_requests_through_transport(llama, tmp_path, heading):
    request_count, calls = FRAMEWORK_CALLS[heading]
    [recipe] = read_code_blocks(heading)
    recipe = recipe.replace(DOCUMENTED_SERVER_URL, llama.url)
    (tmp_path / "devrole.toml").write_text('on_rewrite = "builtins:print"')
    env = {"DEVROLE_CONFIG": "devrole.toml"}
    result = run_python(FRAMEWORKS_PYTHON, tmp_path, recipe, calls, env=env)
    assert result.stdout.count("Report(") == request_count
    assert get_last_prompt(llama) == EXPECTED_PROMPT


@pytest.fixture
def run_ai_sdk(llama, tmp_path):
    command_line, recipe = read_code_blocks("Use the Vercel AI SDK")
    _, *arguments = split(command_line.replace(DOCUMENTED_SERVER_URL, llama.url))
    (tmp_path / "node_modules").symlink_to(FRAMEWORKS / "node_modules")
    calls = f"""
        const messages = {json.dumps(MESSAGES)};
        const reply = await generateReply(messages.slice(0, 2));
        await generateReply(messages.toSpliced(2, 1, ...reply.responseMessages));
        process.stdout.write(reply.text);
    """

    def run_ai_sdk(removed_text=""):
        """Run two turns of a conversation, without `removed_text` in the recipe."""
        script = recipe.replace(DOCUMENTED_PROXY_URL, proxy.url) + calls
        (tmp_path / "main.mjs").write_text(script.replace(removed_text, ""))
        return run_command(["node", "main.mjs"], tmp_path)

    command = [*CLI_COMMAND, *arguments, "--port", "{port}"]
    with run_process(command, health_path="/_devrole/health") as proxy:
        yield run_ai_sdk


def test_ai_sdk_sends_earlier_reply_through_proxy(llama, run_ai_sdk):
    result = run_ai_sdk()
    assert result.returncode == 0, result.stderr
    assert result.stdout
    expected = EXPECTED_PROMPT.replace("Hello", result.stdout.strip())
    assert get_last_prompt(llama) == expected


def test_ai_sdk_sends_item_reference_without_store_false(run_ai_sdk):
    result = run_ai_sdk(removed_text="store: false")
    assert "Cannot determine type of 'item'" in result.stderr


def test_gateway_fits_model_behind_each_alias(tmp_path):
    [recipe] = read_code_blocks("Serve models under aliases")
    recipe = recipe.replace('"gemma"', '"gemma3"').replace('"qwen"', '"qwen3_8"')
    # Without fitting, Gemma 3 rejects the two adjacent user turns.
    calls = """
        from fastapi.testclient import TestClient

        messages = [
            {"role": "user", "content": "Hi"},
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": "Name a prime."},
        ]
        with TestClient(app) as gateway:
            for alias in ("fast", "smart", "unknown"):
                body = {"model": alias, "messages": messages, "max_tokens": 1}
                print(gateway.post("/v1/chat/completions", json=body).status_code)
    """
    env = {"BACKEND_API_KEY": "dummy"}
    with run_llama_router("gemma3", "qwen3_8") as router:
        recipe = recipe.replace(DOCUMENTED_SERVER_URL, router.url)
        result = run_python(sys.executable, tmp_path, recipe, calls, env=env)
        assert result.stdout.split() == ["200", "200", "404"]
        assert result.stderr == ""  # a failed probe is logged as a warning
        gemma_prompt = get_last_prompt(router, "gemma3")
        qwen_prompt = get_last_prompt(router, "qwen3_8")
    assert "user\nBe brief.\n\nHi\n\nName a prime.<end_of_turn>" in gemma_prompt
    assert (
        "Be brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>user\nName a prime.<|im_end|>"
    ) in qwen_prompt


def test_logger_names_policy_and_omits_prompt(llama, tmp_path):
    [recipe] = read_code_blocks("Log the policy of each model")
    calls = f"""
        import httpx2
        from devrole_middleware import DevRoleTransport

        httpx2.Client(transport=DevRoleTransport(), timeout=60).post(
            "{llama.url}/v1/chat/completions",
            json={{"model": "qwen", "messages": MESSAGES}},
        )
    """
    [record] = run_python(sys.executable, tmp_path, recipe, calls).stderr.splitlines()
    assert record.startswith("INFO:devrole_middleware:")
    assert all(text in record for text in ("qwen", "hoist", "llama.cpp"))
    assert "Be brief." not in record
    assert get_last_prompt(llama) == EXPECTED_PROMPT


def test_request_span_has_report_attributes(tmp_path):
    [recipe] = read_code_blocks("Record rewrites in OpenTelemetry")
    calls = """
        import json
        from fastapi.testclient import TestClient
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import (
            InMemorySpanExporter,
        )

        exporter = InMemorySpanExporter()
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)

        @app.post("/v1/chat/completions")
        def echo_body(body: dict):
            return body

        body = {"model": "m", "messages": MESSAGES}
        response = TestClient(app).post("/v1/chat/completions", json=body)
        [span] = [span for span in exporter.get_finished_spans() if not span.parent]
        print(json.dumps([response.json(), dict(span.attributes)]))
    """
    result = run_python(FRAMEWORKS_PYTHON, tmp_path, recipe, calls)
    body, attributes = json.loads(result.stdout)
    payload, _ = create_completion(body)
    assert payload["choices"][0]["message"]["content"] == EXPECTED_PROMPT
    assert attributes["http.route"] == "/v1/chat/completions"
    assert attributes["devrole.placement"] == "hoist"
    assert attributes["devrole.noted"] == 1


DJANGO_SITE = """
import json

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.urls import path

from devrole_middleware import DevRoleWSGIMiddleware
from examples.qwen import create_completion

def handle_chat_request(request):
    report = get_report(request)
    payload, _ = create_completion(json.loads(request.body))
    return JsonResponse(payload | {"noted": report and report.noted})

urlpatterns = [path("v1/chat/completions", handle_chat_request)]
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["testserver"])
application = DevRoleWSGIMiddleware(get_wsgi_application())
"""


def test_django_view_gets_report_except_from_django_test_clients(tmp_path):
    [view_recipe] = read_code_blocks("Read the report in a Django view")
    [client_recipe] = read_code_blocks("Test a Django view")
    (tmp_path / "mysite").mkdir()
    (tmp_path / "mysite/wsgi.py").write_text(view_recipe + DJANGO_SITE)
    calls = """
        import asyncio
        import json
        from django.core.asgi import get_asgi_application
        from django.test import AsyncClient, Client
        from devrole_middleware import DevRoleMiddleware

        transport = httpx2.ASGITransport(DevRoleMiddleware(get_asgi_application()))
        asgi_client = httpx2.AsyncClient(transport=transport, base_url=client.base_url)
        path = "/v1/chat/completions"
        body = {"model": "m", "messages": MESSAGES}
        responses = [
            client.post(path, json=body),
            asyncio.run(asgi_client.post(path, json=body)),
            Client().post(path, body, "application/json"),
            asyncio.run(AsyncClient().post(path, body, "application/json")),
        ]
        print(json.dumps([response.json() for response in responses]))
    """
    result = run_python(sys.executable, tmp_path, client_recipe, calls)
    payloads = json.loads(result.stdout)
    assert [payload["noted"] for payload in payloads] == [1, 1, None, None]
    for payload in payloads[:2]:
        assert payload["choices"][0]["message"]["content"] == EXPECTED_PROMPT
    for payload in payloads[2:]:
        assert "must be at the beginning" in payload["error"]["message"]
