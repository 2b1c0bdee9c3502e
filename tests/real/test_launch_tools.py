"""Codex's MCP and subagent tools, in front of llama-server."""

import json
import sys

import pytest

from ..support import mcp_server
from ..support.agents import (
    UserAccount,
    assert_in_order,
    build_launch_command,
    build_task_arguments,
)
from ..support.scripted_responses import FINAL_ANSWER
from ..support.scripted_server import NamedCall, ShellCall, run_scripted_llama_server

CODEX_CONFIG = f"""\
[mcp_servers.tickets]
command = {json.dumps(sys.executable)}
args = ["-I", {json.dumps(mcp_server.__file__)}]
required = true
"""


@pytest.fixture
def server():
    with run_scripted_llama_server("qwen3_8") as server:
        server.is_fragmented = True
        yield server


@pytest.fixture
def launch_codex(tmp_path, server):
    user = UserAccount(tmp_path)
    user.write_files({".codex/config.toml": CODEX_CONFIG})
    arguments = build_task_arguments("codex", "First task.")

    def launch_codex(*flags):
        command = build_launch_command("codex", server.url, arguments, flags=flags)
        return user.run_command(command)

    return launch_codex


def test_codex_calls_flattened_mcp_tool(server, launch_codex):
    name = "mcp__tickets__get_ticket"
    server.script.append([NamedCall(name, {"ticket_number": 4711})])

    result = launch_codex("--flatten-tools")

    assert result.stdout.strip() == FINAL_ANSWER
    assert server.errors == []
    first_prompt, second_prompt = server.prompts
    assert_in_order(first_prompt, name, mcp_server.TOOL["description"], "ticket_number")
    assert second_prompt.startswith(first_prompt)
    assert_in_order(second_prompt, f"<function={name}>", "Ticket 4711 is closed.")
    assert "--flatten-tools" not in result.stderr


def test_codex_calls_flattened_subagent_tool(server, launch_codex):
    name = "multi_agent_v1__spawn_agent"
    # The parent is blocked, so the second response goes to the subagent.
    wait_call = ShellCall("until [ -e done ]; do sleep 0.1; done")
    server.script.append([NamedCall(name, {"message": "Subtask."}), wait_call])
    server.script.append([ShellCall("touch done")])

    launch_codex("--flatten-tools")

    assert server.errors == []
    assert f'"name": "{name}"' in server.prompts[0]
    *_, last_prompt = [prompt for prompt in server.prompts if "First task." in prompt]
    assert_in_order(last_prompt, f"<function={name}>", "<tool_response>", '"agent_id"')
    subagent_prompts = [
        prompt for prompt in server.prompts if "First task." not in prompt
    ]
    assert "Subtask." in subagent_prompts[0]


def test_ignored_tools_are_named_on_terminal(server, launch_codex):
    result = launch_codex()

    assert "get_ticket" not in server.prompts[0]
    lines = [line for line in result.stderr.splitlines() if "--flatten-tools" in line]
    assert [line.split()[1] for line in lines] == ["Warning:", "The"]
    for line in lines:
        assert "MCP server `tickets`" in line
        assert "subagents" in line
