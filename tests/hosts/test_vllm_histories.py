"""Real vLLM, with the middleware inside it, renders tool histories with defects."""

from functools import partial

import pytest

from devrole_middleware.apis import DIALECTS

from ..support.conversations import V1_APIS, build_request
from ..support.history_prompts import find_history_errors
from ..support.processes import QWEN, run_vllm
from ..support.prompts import fetch_vllm_prompt
from ..support.tools import find_case_errors

FLAGS = (
    *("--middleware", "devrole_middleware.DevRoleMiddleware"),
    *("--enable-auto-tool-choice", "--tool-call-parser"),
)


@pytest.fixture(scope="module")
def qwen():
    with run_vllm("smol", *FLAGS, "hermes", "--chat-template", QWEN) as server:
        yield server


@pytest.fixture(scope="module")
def harmony():
    with run_vllm("harmony", *FLAGS, "openai") as server:
        yield server


@pytest.fixture(scope="module")
def mistral():
    with run_vllm(
        "mistral", *FLAGS, "mistral", "--tokenizer-mode", "mistral"
    ) as server:
        yield server


@pytest.mark.parametrize("api", V1_APIS)
def test_qwen_accepts_every_effort_level(qwen, api):
    converter = DIALECTS[api]
    prompts = {
        level: fetch_vllm_prompt(
            qwen, api, build_request("U", api, **converter.build_effort_fields(level))
        )
        for level in converter.effort_levels
    }
    assert all(isinstance(prompt, str) for prompt in prompts.values()), prompts
    assert "effort is set to low" in prompts["low"]
    assert "effort is set to xhigh" in prompts["high"]
    assert prompts["medium"] != prompts["high"] == prompts["max"]


@pytest.mark.parametrize("api", V1_APIS)
@pytest.mark.parametrize("model", ["qwen", "mistral"])
def test_vllm_renders_each_text_once(request, model, api):
    fetch_prompt = partial(fetch_vllm_prompt, request.getfixturevalue(model))
    assert find_history_errors(fetch_prompt, api) == {}


@pytest.mark.parametrize("api", V1_APIS)
@pytest.mark.parametrize("model", ["qwen", "harmony"])
def test_vllm_renders_tool_definitions_and_attachments(request, model, api):
    fetch_prompt = partial(fetch_vllm_prompt, request.getfixturevalue(model))
    assert find_case_errors(fetch_prompt, api) == {}
