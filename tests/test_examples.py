"""The examples run, and their template gets the late instruction."""

import subprocess
import sys

import openai
import pytest

from examples.demo import MESSAGES

from .support.processes import ROOT, run_app_server

PROMPT_START = (
    "<|im_start|>system\nAnswer with exactly one word.<|im_end|>\n"
    "<|im_start|>user\nHi there<|im_end|>"
)


def create_completion(server, **options):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    return client.chat.completions.create(model="m", messages=MESSAGES, **options)


@pytest.mark.parametrize(
    ("server_name", "app"),
    [
        ("gunicorn", "flask_app:app"),
        ("gunicorn", "django_app:wsgi"),
        ("uvicorn", "django_app:asgi"),
        ("uvicorn", "django_app:bridged"),
    ],
)
def test_example_renders_instruction(server_name, app):
    with run_app_server(server_name, f"examples.{app}") as server:
        completion = create_completion(server)
    assert completion.choices[0].message.content.startswith(PROMPT_START)


def test_fastapi_example_streams_response():
    with run_app_server("uvicorn", "examples.fastapi_app:app") as server:
        stream = create_completion(server, stream=True)
        chunks = [chunk.choices[0].delta.content for chunk in stream]
    assert len(chunks) > 3
    assert "".join(chunks).startswith(PROMPT_START)


def test_demo_prints_rejection_and_then_prompt():
    command = [sys.executable, "-m", "examples.demo"]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert output.index("400 Unexpected message role.") < output.index(PROMPT_START)
