"""Real agents replay tool histories that strict templates reject or misattribute."""

import re
import signal
from itertools import pairwise

import pytest

from ..support.agents import (
    UserAccount,
    assert_in_order,
    build_echo_call,
    build_launch_command,
    build_task_arguments,
)
from ..support.processes import wait_until
from ..support.scripted_responses import FINAL_ANSWER
from ..support.scripted_server import ShellCall, run_scripted_llama_server

SCRIPT = (
    [build_echo_call("first"), build_echo_call("second")],
    [ShellCall("echo truncated-call", is_truncated=True)],
    [ShellCall("touch running; while [ -e running ]; do sleep 0.1; done")],
    [build_echo_call("third")],
)
# The text that each template itself moves or removes as a conversation grows.
UNSTABLE_TEXT_PATTERNS = {
    # The tools precede the last user message.
    "mistral_nemo": r"\[AVAILABLE_TOOLS\].*?\[/AVAILABLE_TOOLS\]",
    "llama3_1": r"\A",
    "gemma4": r"\A",
}


def interrupt_tool_call(user, agent_name, server):
    """Run the first task, and send SIGINT while its last tool call is running."""
    arguments = build_task_arguments(agent_name, "First task.")
    command = build_launch_command(agent_name, server.url, arguments)
    marker_path = user.project / "running"
    with user.start_process(command) as process:
        try:
            wait_until(
                lambda: marker_path.exists() or process.poll() is not None,
                timeout_seconds=240,
            )
            assert marker_path.exists(), (server.errors, process.communicate())
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=120)
        finally:
            marker_path.unlink(missing_ok=True)
            process.terminate()


@pytest.mark.parametrize("template_name", UNSTABLE_TEXT_PATTERNS)
@pytest.mark.parametrize("agent_name", ["codex", "claude"])
def test_agent_survives_irregular_tool_calls(agent_name, template_name, tmp_path):
    user = UserAccount(tmp_path)
    with run_scripted_llama_server(template_name, SCRIPT) as server:
        interrupt_tool_call(user, agent_name, server)
        result = user.launch_task(
            agent_name, server.url, "Second task.", should_resume=True
        )

    assert server.errors == []
    assert result.stdout.strip() == FINAL_ANSWER
    assert len(server.prompts) == len(SCRIPT) + 1
    last_prompt = server.prompts[-1]
    assert_in_order(last_prompt, "First task.", "first-OUTPUT", "first-output")
    assert_in_order(
        last_prompt,
        "second-OUTPUT",
        "second-output",
        "truncated-call",
        "touch running",
        "Second task.",
        "third-OUTPUT",
        "third-output",
    )
    if template_name == "mistral_nemo":
        # It prints call ids, so results stay in the order in which the calls finished.
        call = re.search(r'first-OUTPUT.*?"id": "(\w+)"', last_prompt, re.DOTALL)
        output = re.search(r'first-output.*?"call_id": "(\w+)"', last_prompt, re.DOTALL)
        assert output[1] == call[1]
    else:
        assert_in_order(last_prompt, "first-output", "second-output")
    pattern = re.compile(UNSTABLE_TEXT_PATTERNS[template_name], re.DOTALL)
    prompts = [pattern.sub("", prompt) for prompt in server.prompts]
    for previous_prompt, prompt in pairwise(prompts):
        assert prompt.startswith(previous_prompt)
