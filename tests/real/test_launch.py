"""`devrole launch` with the four real agents, in front of llama-server."""

import json
import re
import shlex
import subprocess
import time
from contextlib import contextmanager

import pytest

from ..support.agents import (
    AGENT_NAMES,
    CODEX_OFFLINE_ARGUMENTS,
    UserAccount,
    assert_in_order,
    build_echo_call,
    build_launch_command,
    build_task_arguments,
)
from ..support.processes import wait_until
from ..support.scripted_responses import FINAL_ANSWER
from ..support.scripted_server import CONTEXT_SIZE, run_scripted_llama_server

USER_SECRET = "sk-user-secret"
# The discard port. An agent that still used the user's provider would fail.
OTHER_URL = "http://127.0.0.1:9"
USER_RULE = "Always answer in haiku."
# Each agent is set up for another provider, and has one unrelated setting: USER_RULE.
USER_FILES = {
    "codex": {
        ".codex/config.toml": f"""\
# A comment that a TOML writer would drop.
model = "other-model"
model_provider = "other"
model_context_window = 1000000
developer_instructions = "{USER_RULE}"

[model_providers.other]
name = "other"
base_url = "{OTHER_URL}/v1"
env_key = "OPENAI_API_KEY"
""",
        ".codex/auth.json": {"OPENAI_API_KEY": USER_SECRET},
    },
    "claude": {
        ".claude/settings.json": {
            "model": "opus",
            "apiKeyHelper": f"echo {USER_SECRET}",
            "env": {
                "ANTHROPIC_BASE_URL": OTHER_URL,
                "ANTHROPIC_AUTH_TOKEN": USER_SECRET,
                "ANTHROPIC_CUSTOM_HEADERS": f"X-Gateway: {USER_SECRET}",
                "ANTHROPIC_DEFAULT_OPUS_MODEL": "other-model",
                "CLAUDE_CODE_USE_BEDROCK": "1",
            },
            "hooks": {
                "SessionStart": [
                    {"hooks": [{"type": "command", "command": f"echo {USER_RULE}"}]}
                ]
            },
        },
    },
    "pi": {
        ".pi/agent/settings.json": {
            "defaultProvider": "other",
            "defaultModel": "other-model",
            "enabledModels": ["other/*"],
        },
        ".pi/agent/models.json": {
            "providers": {
                "other": {
                    "baseUrl": f"{OTHER_URL}/v1",
                    "api": "openai-completions",
                    "apiKey": USER_SECRET,
                    "models": [{"id": "other-model"}, {"id": "local"}],
                }
            }
        },
        ".pi/agent/AGENTS.md": USER_RULE,
    },
    "opencode": {
        ".config/opencode/opencode.json": {
            # opencode itself adds this key to a file that lacks it.
            "$schema": "https://opencode.ai/config.json",
            "model": "other/other-model",
            "small_model": "other/other-model",
            "enabled_providers": ["other"],
            "agent": {"build": {"model": "other/other-model", "prompt": USER_RULE}},
            "provider": {
                "other": {
                    "npm": "@ai-sdk/openai-compatible",
                    "options": {"baseURL": f"{OTHER_URL}/v1", "apiKey": USER_SECRET},
                    "models": {"other-model": {}},
                }
            },
        },
    },
}
# Text that each agent shows once it accepts input.
READY_TEXTS = {
    "codex": "local default",
    "claude": "shift+tab",
    "pi": "(auto)",
    "opencode": "Ask anything",
}


def has_hosted_tool(body):
    """Return whether the request `body` offers a tool that the backend must run."""
    tool_types = {tool.get("type", "function") for tool in body.get("tools", [])}
    # Claude Code names WebSearch as a deferred tool, and then sends a second request.
    has_deferred_search = "WebSearch" in json.dumps(body)
    return has_deferred_search or bool(tool_types - {"function", "namespace"})


@pytest.fixture
def user(tmp_path):
    return UserAccount(tmp_path)


@pytest.fixture
def server():
    with run_scripted_llama_server("qwen3_8", [[build_echo_call("first")]]) as server:
        yield server


@pytest.mark.parametrize("agent_name", AGENT_NAMES)
def test_agent_runs_from_empty_home(agent_name, user, server):
    result = user.launch_task(agent_name, server.url, "First task.")

    assert result.stdout.strip() == FINAL_ANSWER
    assert server.errors == []
    assert_in_order(server.prompts[-1], "First task.", "first-OUTPUT", "first-output")
    assert server.prompts[1].startswith(server.prompts[0])
    assert not any(has_hosted_tool(exchange.body) for exchange in server.exchanges)
    summary = result.stderr.splitlines()[-1]
    # Claude Code first counts the tokens of its deferred tools.
    request_count = len(server.exchanges) + (agent_name == "claude")
    assert f"Requests: {request_count}," in summary
    assert "rejected: 0," in summary
    [log_path] = (user.root / "tmp").glob("devrole-*")
    assert summary.endswith(f"Log: {log_path}")
    assert re.search(r"Policy for .*inline", log_path.read_text())


@pytest.mark.parametrize("agent_name", AGENT_NAMES)
def test_agent_keeps_existing_settings(agent_name, user, server):
    user.write_files(USER_FILES[agent_name])
    paths = [user.home / name for name in USER_FILES[agent_name]]
    original_contents = [path.read_bytes() for path in paths]
    server.script[0] = [build_echo_call("key=${DEVROLE_API_KEY:-unset}")]
    arguments = build_task_arguments(agent_name, "First task.")

    user.run_command(
        build_launch_command(agent_name, server.url, arguments),
        DEVROLE_API_KEY="upstream-key",
        OPENAI_API_KEY=USER_SECRET,
        ANTHROPIC_API_KEY=USER_SECRET,
        HTTP_PROXY=OTHER_URL,
    )

    assert [path.read_bytes() for path in paths] == original_contents
    assert list(user.project.iterdir()) == []
    assert server.errors == []
    assert USER_RULE in server.prompts[-1]
    assert "key=unset-output" in server.prompts[-1]
    for exchange in server.exchanges:
        assert exchange.body["model"] == "local"
        assert exchange.headers["authorization"] == "Bearer upstream-key"
        assert USER_SECRET not in repr(exchange)


def test_codex_receives_context_size(user, server):
    user.launch_task("codex", server.url, "First task.")

    [session_path] = user.home.glob(".codex/sessions/**/*.jsonl")
    sizes = re.findall(r'"model_context_window":(\d+)', session_path.read_text())
    assert set(sizes) == {str(CONTEXT_SIZE * 95 // 100)}  # Codex reserves 5%.


def test_claude_receives_context_size_beside_user_settings_flag(user, server):
    settings = json.dumps({"env": {"USER_VARIABLE": "user-value"}})
    server.script[0] = [build_echo_call("$USER_VARIABLE")]
    arguments = ["--settings", settings, "--output-format=json", "--model=haiku"]
    arguments += build_task_arguments("claude", "First task.")

    result = user.run_command(build_launch_command("claude", server.url, arguments))

    usage = json.loads(result.stdout)["modelUsage"]
    assert list(usage) == ["local"]
    assert usage["local"]["contextWindow"] == CONTEXT_SIZE
    assert server.exchanges[-1].body["max_tokens"] == CONTEXT_SIZE // 4
    assert "user-value-output" in server.prompts[-1]


def test_pi_receives_context_size(user, server):
    command = build_launch_command("pi", server.url, ["--list-models"])

    assert re.search(
        r"devrole +local +98\.3K +24\.6K", user.run_command(command).stdout
    )


def test_opencode_receives_context_size(user, server):
    command = build_launch_command("opencode", server.url, ["models", "--verbose"])

    model_id, description = user.run_command(command).stdout.split("\n", 1)

    assert model_id == "devrole/local"
    limits = json.loads(description)["limit"]
    assert limits == {"context": CONTEXT_SIZE, "output": CONTEXT_SIZE // 4}


@pytest.mark.parametrize("agent_name", ["codex", "claude"])
def test_web_search_flag_keeps_hosted_tool(agent_name, user, server):
    server.script.clear()
    arguments = build_task_arguments(agent_name, "First task.")

    user.run_command(
        build_launch_command(agent_name, server.url, arguments, flags=["--web-search"])
    )

    assert has_hosted_tool(server.exchanges[-1].body)


@pytest.mark.parametrize("user_flags", [["--search"], ["-c", "web_search=live"]])
def test_codex_flag_keeps_hosted_tool(user_flags, user, server):
    server.script.clear()
    arguments = [*user_flags, *build_task_arguments("codex", "First task.")]

    user.run_command(build_launch_command("codex", server.url, arguments))

    assert has_hosted_tool(server.exchanges[-1].body)


def test_claude_keeps_user_deny_rules(user, server):
    server.script.clear()
    file_permissions = {"allow": ["WebSearch"], "deny": ["ScheduleWakeup"]}
    user.write_files({".claude/settings.json": {"permissions": file_permissions}})
    arguments = ["--settings", '{"permissions": {"deny": ["Write"]}}']
    arguments += ["--disallowedTools=Edit", *build_task_arguments("claude", "Task.")]

    user.run_command(build_launch_command("claude", server.url, arguments))

    body = server.exchanges[-1].body
    tool_names = {tool["name"] for tool in body["tools"]}
    assert tool_names & {"Read", "ScheduleWakeup", "Write", "Edit"} == {"Read"}
    assert not has_hosted_tool(body)


class Terminal:
    """A shell in a tmux server of its own."""

    def __init__(self, user):
        self._user = user

    def run_tmux(self, *arguments):
        return subprocess.run(
            ["tmux", "-L", "test", "-f", "/dev/null", *arguments],
            cwd=self._user.project,
            env=self._user.environment
            | {"LANG": "C.UTF-8", "TMUX_TMPDIR": str(self._user.root)},
            capture_output=True,
            text=True,
            check=True,
        ).stdout

    def read_screen(self):
        return self.run_tmux("capture-pane", "-p", "-J")

    def wait_for_text(self, text, *, repeated_key=None):
        """Wait for `text`. Press `repeated_key` meanwhile: an agent may drop a key."""

        def is_shown():
            if text in self.read_screen():
                return True
            if repeated_key:
                self.run_tmux("send-keys", repeated_key)
                time.sleep(0.4)
            return False

        try:
            wait_until(is_shown, timeout_seconds=90)
        except AssertionError:
            pytest.fail(f"{text!r} is not on the screen:\n{self.read_screen()}")

    def submit_prompt(self, prompt, expected_text):
        self.run_tmux("send-keys", "-l", prompt)
        self.wait_for_text(prompt)
        self.wait_for_text(expected_text, repeated_key="Enter")


@contextmanager
def open_terminal(user):
    terminal = Terminal(user)
    terminal.run_tmux("new-session", "-d", "-x", "200", "-y", "60", "bash --norc")
    try:
        yield terminal
    finally:
        terminal.run_tmux("kill-server")


@pytest.mark.parametrize("agent_name", AGENT_NAMES)
def test_agent_owns_terminal(agent_name, user, server):
    server.script.clear()
    onboarding = {
        "hasCompletedOnboarding": True,
        "projects": {str(user.project): {"hasTrustDialogAccepted": True}},
    }
    user.write_files({".claude.json": onboarding})
    arguments = CODEX_OFFLINE_ARGUMENTS if agent_name == "codex" else ()
    command = shlex.join(build_launch_command(agent_name, server.url, arguments))

    with open_terminal(user) as terminal:
        terminal.run_tmux("send-keys", command, "Enter")
        terminal.wait_for_text(READY_TEXTS[agent_name])
        terminal.run_tmux("send-keys", "C-z")
        terminal.wait_for_text("Stopped")
        terminal.run_tmux("send-keys", 'clear; fg; echo "status=$?."', "Enter")
        terminal.wait_for_text(READY_TEXTS[agent_name])
        terminal.submit_prompt("First task.", FINAL_ANSWER)
        # The answer on the screen may be that of a request for the session's title.
        wait_until(lambda: server.prompts)
        terminal.submit_prompt("/quit", "upstream failures: 0")
        terminal.wait_for_text("status=0.")

    assert server.errors == []
    assert "First task." in server.prompts[-1]
