"""Real agents on vLLM with Qwen3.8's template, with the middleware inside vLLM."""

import pytest

from devrole_middleware.launch.agents import AGENTS, Endpoint
from devrole_middleware.launch.models import Model

from ..support.agents import (
    UserAccount,
    assert_in_order,
    build_echo_call,
    build_task_arguments,
)
from ..support.processes import QWEN, run_cli, run_vllm
from ..support.scripted_responses import FINAL_ANSWER
from ..support.scripted_server import CONTEXT_SIZE, VllmRenderer, run_scripted_server

SCRIPT = (
    [build_echo_call("first"), build_echo_call("second")],
    [],
    [build_echo_call("third")],
)
# Qwen3.8's template rejects this level. Claude Code sends it by default.
EFFORT_ARGUMENTS = {"codex": ["-c", "model_reasoning_effort=high"], "claude": []}


@pytest.fixture(scope="module")
def vllm_server():
    with run_vllm(
        "smol",
        *("--chat-template", QWEN),
        *("--middleware", "devrole_middleware.DevRoleMiddleware"),
        *("--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder"),
        *("--max-model-len", CONTEXT_SIZE),
        env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"},
    ) as server:
        yield server


@pytest.mark.parametrize("agent_name", EFFORT_ARGUMENTS)
def test_agent_completes_tool_calls(agent_name, vllm_server, tmp_path):
    user = UserAccount(tmp_path)
    with run_scripted_server(VllmRenderer(vllm_server), SCRIPT) as server:
        endpoint = Endpoint(server.url, "dummy", Model("m", CONTEXT_SIZE))
        for task in ("First task.", "Second task."):
            arguments = build_task_arguments(
                agent_name, task, should_resume=task == "Second task."
            )
            command = AGENTS[agent_name].build_command(
                endpoint, [*EFFORT_ARGUMENTS[agent_name], *arguments]
            )
            user.run_command([agent_name, *command.arguments], **command.environment)

    assert server.errors == []
    for exchange in server.exchanges:
        options = exchange.body.get("reasoning") or exchange.body["output_config"]
        assert options["effort"] == "high"
    assert_in_order(
        server.prompts[-1],
        "First task.",
        "first-OUTPUT",
        "second-OUTPUT",
        "first-output",
        "second-output",
        FINAL_ANSWER,
        "Second task.",
        "third-output",
    )


def test_launch_reads_vllm_context_size(vllm_server):
    result = run_cli("launch", "codex", "--upstream", vllm_server.url, "--print")

    assert """'model="m"'""" in result.stdout
    assert f"model_context_window={CONTEXT_SIZE} " in result.stdout
