"""The settings of `devrole launch` that keep the prompt cache."""

import pytest

from ..support.agents import UserAccount, build_launch_command, build_task_arguments
from ..support.scripted_server import run_scripted_llama_server

REASONING = "Scripted reasoning."


@pytest.fixture
def user(tmp_path):
    return UserAccount(tmp_path)


@pytest.mark.parametrize(
    ("agent_name", "build", "server_flags", "is_preserved"),
    [
        ("codex", "llama-old", [], True),
        ("pi", "llama-old", [], True),
        ("codex", "llama", ["--no-reasoning-preserve"], False),
    ],
)
def test_old_reasoning(user, agent_name, build, server_flags, is_preserved):
    with run_scripted_llama_server(
        "qwen3_6", build=build, server_flags=server_flags
    ) as server:
        server.reasoning = REASONING
        user.launch_task(agent_name, server.url, "First task.")
        user.launch_task(agent_name, server.url, "Second task.", should_resume=True)

    assert server.errors == []
    assert (REASONING in server.prompts[-1]) == is_preserved
    assert ("chat_template_kwargs" in server.exchanges[-1].body) == is_preserved


@pytest.mark.parametrize(
    ("variables", "is_preloaded"), [({}, True), ({"ENABLE_TOOL_SEARCH": "true"}, False)]
)
def test_claude_preloads_tools_unless_user_declines(user, variables, is_preloaded):
    user.write_files({".claude/settings.json": {"env": variables}})
    arguments = build_task_arguments("claude", "First task.")

    with run_scripted_llama_server("qwen3_8") as server:
        user.run_command(build_launch_command("claude", server.url, arguments))

    assert server.errors == []
    assert ('"name": "NotebookEdit"' in server.prompts[0]) == is_preloaded
    assert ('"name": "ToolSearch"' in server.prompts[0]) != is_preloaded
