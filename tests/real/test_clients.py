"""Real clients, set up by hand, make tool calls through `serve` and llama-server."""

import re
from contextlib import contextmanager
from itertools import pairwise

import pytest
from pydantic_ai import Agent, Tool
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from ..support.agents import (
    CODEX_OFFLINE_ARGUMENTS,
    UserAccount,
    assert_in_order,
    build_echo_call,
    build_task_arguments,
)
from ..support.processes import ROOT, run_proxy
from ..support.scripted_responses import FINAL_ANSWER
from ..support.scripted_server import ShellCall, run_scripted_llama_server

SCRIPT = ([build_echo_call("first")], [], [build_echo_call("second")])

parametrize_backend = pytest.mark.parametrize(
    ("template_name", "placement"),
    [("qwen3_8", "hoist"), ("qwen3_8", "inline"), ("mistral_nemo", "hoist")],
)


@pytest.fixture
def user(tmp_path):
    return UserAccount(tmp_path)


@contextmanager
def run_backend_and_proxy(template_name, placement, script=SCRIPT):
    """Yield the scripted server and its proxy, then assert that nothing failed."""
    with (
        run_scripted_llama_server(template_name, script) as server,
        run_proxy(server.url, "--policy", placement) as proxy,
    ):
        yield server, proxy
        assert server.errors == []


def write_documented_config(user, heading, base_url):
    """Write the config file that docs/launch.md shows under `heading`."""
    section = (ROOT / "docs/launch.md").read_text().partition(f"\n### {heading}\n")[2]
    path = re.search(r"`~/(.+?)`", section)[1]
    config = re.search(r"```\w+\n(.+?)```", section, re.DOTALL)[1]
    config = re.sub(r"\bMODEL\b", "local", config)
    user.write_files({path: config.replace("http://127.0.0.1:8787", base_url)})
    return user.home / path


def run_codex(user, *arguments, should_fail=False):
    command = ["codex", *CODEX_OFFLINE_ARGUMENTS, "exec", "--skip-git-repo-check"]
    return user.run_command(
        [*command, *arguments], should_fail=should_fail, LOCAL_KEY="dummy"
    )


def assert_inline_keeps_prefix(placement, prompts):
    if placement == "inline":
        for previous_prompt, prompt in pairwise(prompts):
            # The model's response replaces the generation prompt.
            prefix = previous_prompt.rpartition("<|im_start|>assistant")[0]
            assert prompt.startswith(prefix)


def test_codex_fails_without_proxy(user):
    with run_scripted_llama_server("qwen3_8") as server:
        config_path = write_documented_config(user, "Codex", server.url)
        with config_path.open("a") as config_file:
            config_file.write("request_max_retries = 0\nstream_max_retries = 0\n")
        run_codex(user, "Hello.", should_fail=True)

    assert "System message must be at the beginning" in server.errors[0]


def test_codex_without_model_is_answered_and_hidden_tools_are_logged(user):
    with run_scripted_llama_server("qwen3_8") as server, run_proxy(server.url) as proxy:
        config_path = write_documented_config(user, "Codex", proxy.url)
        config_path.write_text(config_path.read_text().replace('model = "local"', ""))
        run_codex(user, "Hello.")

        assert_in_order(server.exchanges[-1].prompt, "You are Codex", "Hello.")
        assert "llama.cpp ignores: the default tools" in proxy.log


@parametrize_backend
def test_codex_changes_sandbox_and_compacts(template_name, placement, user):
    resume_arguments = ["-c", "sandbox_mode=danger-full-access", "resume", "--last"]
    system_text = "You are a coding agent"
    with run_backend_and_proxy(template_name, placement) as (server, proxy):
        write_documented_config(user, "Codex", proxy.url)
        run_codex(user, "--sandbox", "read-only", "First task.")
        assert "danger-full-access" not in server.prompts[-1]

        run_codex(user, *resume_arguments, "Second task.")
        assert len(server.prompts) == 4
        prompt = server.prompts[-1]
        assert_in_order(prompt, system_text, "read-only", "danger-full-access")
        assert_in_order(
            prompt, "First task.", FINAL_ANSWER, "Second task.", "second-output"
        )
        assert_inline_keeps_prefix(placement, server.prompts)

        compaction_arguments = ["-c", "model_auto_compact_token_limit=5"]
        run_codex(user, *compaction_arguments, *resume_arguments, "Third task.")
        assert any(
            "CHECKPOINT COMPACTION" in exchange.prompt
            for exchange in server.exchanges[4:]
        )
        assert_in_order(server.prompts[-1], system_text, "Third task.")
        assert proxy.log.count("tools that llama.cpp ignores") == 1


@parametrize_backend
def test_claude_code_continues_session(template_name, placement, user):
    with run_backend_and_proxy(template_name, placement) as (server, proxy):
        write_documented_config(user, "Claude Code", proxy.url)
        user.run_command(["claude", *build_task_arguments("claude", "First task.")])
        arguments = build_task_arguments("claude", "Second task.", should_resume=True)
        user.run_command(["claude", *arguments])

    prompt = server.prompts[-1]
    assert_in_order(
        prompt,
        "You are a Claude agent",
        "First task.",
        "first-output",
        FINAL_ANSWER,
        "Second task.",
        "second-output",
    )
    assert "billing-header" not in prompt
    assert_inline_keeps_prefix(placement, server.prompts)


@parametrize_backend
@pytest.mark.parametrize("model_class", [OpenAIChatModel, OpenAIResponsesModel])
def test_pydantic_ai_instructions_render_once(template_name, placement, model_class):
    def run_bash(command: str) -> str:
        """Run a command."""
        return f"{command}-output"

    script = [[ShellCall("first")], [], [ShellCall("second")]]
    with run_backend_and_proxy(template_name, placement, script) as (server, proxy):
        provider = OpenAIProvider(base_url=f"{proxy.url}/v1", api_key="dummy")
        agent = Agent(
            model_class("local", provider=provider),
            tools=[Tool(run_bash, name="bash")],
            system_prompt=["Rule one.", "Rule two."],
            instructions="Rule three.",
        )
        history = agent.run_sync("First task.").all_messages()
        result = agent.run_sync("Second task.", message_history=history)

    assert result.output == FINAL_ANSWER
    expected_texts = ["Rule one.", "Rule two.", "Rule three.", "First task."]
    expected_texts += ["first-output", FINAL_ANSWER, "Second task.", "second-output"]
    counts = {text: server.prompts[-1].count(text) for text in expected_texts}
    assert counts == dict.fromkeys(expected_texts, 1)
    assert_inline_keeps_prefix(placement, server.prompts)


@pytest.mark.parametrize(
    ("agent_name", "flags", "system_text"),
    [
        ("pi", ["--provider", "local", "--model", "local"], "running inside pi"),
        ("opencode", [], "You are opencode"),
    ],
)
def test_documented_config_works(agent_name, flags, system_text, user):
    with run_backend_and_proxy("qwen3_8", "inline") as (server, proxy):
        write_documented_config(user, agent_name, proxy.url)
        arguments = build_task_arguments(agent_name, "First task.")
        result = user.run_command([agent_name, *flags, *arguments])

    assert result.stdout.strip() == FINAL_ANSWER
    assert_in_order(server.prompts[-1], system_text, "First task.", "first-output")
