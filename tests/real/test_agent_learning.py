"""Real agents on a backend with no render endpoint and no telling model name."""

import pytest

from ..support.agents import (
    UserAccount,
    assert_in_order,
    build_echo_call,
    build_launch_command,
    build_task_arguments,
)
from ..support.scripted_responses import FINAL_ANSWER
from ..support.scripted_server import run_scripted_llama_server

# A sentence from the system prompt, which a wrong policy can drop without an error.
SYSTEM_TEXTS = {
    "codex": "You are a coding agent running in the Codex CLI",
    "claude": "You are a Claude agent",
}


@pytest.mark.parametrize("template_name", ["gemma3", "mistral_nemo", "qwen3_8"])
@pytest.mark.parametrize("agent_name", SYSTEM_TEXTS)
def test_agent_succeeds_on_first_attempt(agent_name, template_name, tmp_path):
    user = UserAccount(tmp_path)
    supports_tools = template_name != "gemma3"
    script = [[build_echo_call("first")], [], [build_echo_call("second")]]
    expected_texts = ["First task.", FINAL_ANSWER, "Second task."]
    if supports_tools:
        expected_texts.insert(1, "first-output")
        expected_texts.append("second-output")

    with run_scripted_llama_server(
        template_name, script if supports_tools else [], is_opaque=True
    ) as server:
        for task in ("First task.", "Second task."):
            arguments = build_task_arguments(
                agent_name, task, should_resume=task == "Second task."
            )
            result = user.run_command(
                build_launch_command(
                    agent_name, server.url, arguments, flags=["--model", "local"]
                )
            )
            assert result.stdout.strip() == FINAL_ANSWER
            # An agent that got a rejection might recover from it by itself.
            request_count = 2 if supports_tools else 1
            assert f"Requests: {request_count}," in result.stderr
            assert "rejected: 0," in result.stderr

    for prompt in server.prompts:
        assert SYSTEM_TEXTS[agent_name] in prompt
    assert_in_order(server.prompts[-1], *expected_texts)
