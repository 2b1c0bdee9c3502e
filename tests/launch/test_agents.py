"""The command of each agent. tests/real runs them with the real agents."""

import json
import tomllib

import pytest

from ..support.agents import AGENT_NAMES

each_agent = pytest.mark.parametrize("agent_name", AGENT_NAMES)


@each_agent
def test_user_arguments_come_last(print_command, agent_name):
    arguments = ["--flag", "a b", "--", "--settings", ""]

    assert print_command(agent_name, "--", *arguments).arguments[-5:] == arguments


@each_agent
def test_unknown_context_size_is_omitted(upstream, print_command, agent_name):
    upstream.routes["/v1/models"] = {"data": [{"id": "local"}]}

    command = print_command(agent_name)

    assert command.exit_status == 0
    assert "None" not in repr(command)
    assert "null" not in repr(command)


@pytest.mark.parametrize("name", ["1.5", 'a"b', r"C:\models\m.gguf", "模型🦙"])
def test_codex_model_name_is_toml_string(print_command, name):
    arguments = print_command("codex", "--model", name).arguments

    assert tomllib.loads("\n".join(arguments[1::2]))["model"] == name


@pytest.mark.parametrize("form", ["inline", "file", "assignment"])
def test_claude_merges_user_settings(print_command, form, tmp_path):
    text = json.dumps({"theme": "dark", "env": {"A": "1", "ANTHROPIC_MODEL": "other"}})
    path = tmp_path / "settings.json"
    path.write_text(text, encoding="utf-8-sig")
    arguments = {
        "inline": ["--settings", text],
        "file": ["--settings", str(path)],
        "assignment": [f"--settings={path}"],
    }[form]

    command = print_command("claude", "--", *arguments, "-p")

    flag, value, other_argument = command.arguments
    assert (flag, other_argument) == ("--settings", "-p")
    settings = json.loads(value)
    assert settings["theme"] == "dark"
    assert settings["env"]["A"] == "1"
    assert settings["env"]["ANTHROPIC_MODEL"] == "local"


@pytest.mark.parametrize(
    "value", ["{broken", "no-such-file.json", '{"permissions": {"deny": 7}}']
)
def test_claude_reports_invalid_user_settings(print_command, value):
    command = print_command("claude", "--", "--settings", value)

    assert command.exit_status == 2
    assert "--settings" in command.stderr


def test_opencode_merges_user_config_variable(print_command):
    env = {"OPENCODE_CONFIG_CONTENT": '{"agent": {"plan": {"steps": 3}}}'}

    command = print_command("opencode", env=env)

    config = json.loads(command.environment["OPENCODE_CONFIG_CONTENT"])
    assert config["agent"]["plan"] == {"steps": 3, "model": "devrole/local"}


def test_opencode_rejects_model_name_that_it_would_expand(print_command):
    command = print_command("opencode", "--model", "{file:notes.txt}")

    assert command.exit_status == 2
    assert "cannot use a model name" in command.stderr


@pytest.mark.parametrize("agent_name", ["pi", "opencode"])
@pytest.mark.parametrize("modalities", [["text"], ["text", "image"]])
def test_image_input_follows_model(upstream, print_command, agent_name, modalities):
    [entry] = upstream.routes["/v1/models"]["data"]
    entry["architecture"] = {"input_modalities": modalities}

    variables = "".join(print_command(agent_name).environment.values())

    assert ('"image"' in variables) == ("image" in modalities)


@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        ([], {}, "auto:25"),
        ([], {"ENABLE_TOOL_SEARCH": "true"}, None),
        (["--context-size", "65535"], {}, None),
        (["--model", "claude-opus-5", "--context-size", "200000"], {}, None),
        (["--dry-run"], {}, None),
    ],
)
def test_claude_preloads_tools(print_command, monkeypatch, flags, env, expected):
    monkeypatch.delenv("ENABLE_TOOL_SEARCH", raising=False)

    command = print_command("claude", *flags, env=env)

    assert command.environment.get("ENABLE_TOOL_SEARCH") == expected
    assert "ENABLE_TOOL_SEARCH" not in repr(command.arguments)


def test_codex_warning_names_ignored_tools(upstream, print_command, tmp_path):
    config = "[mcp_servers.tickets]\n[mcp_servers.unused]\nenabled = false\n"
    (tmp_path / "config.toml").write_text(config)
    env = {"CODEX_HOME": str(tmp_path)}
    assert "--flatten-tools" not in print_command("codex", env=env).stderr

    upstream.routes["/v1/models"] = {"data": [{"id": "local", "owned_by": "llamacpp"}]}
    properties = {"default_generation_settings": {"n_ctx": 65536}}
    upstream.routes["/props?model=local"] = properties

    stderr = print_command("codex", env=env).stderr
    assert "upstream: MCP server `tickets`, subagents, " in stderr
    assert "pass --flatten-tools" in stderr
    assert "not see" not in print_command("codex", "--flatten-tools", env=env).stderr
    assert "not see" not in print_command("claude", env=env).stderr


@pytest.mark.parametrize(
    ("version", "is_warned"), [("0.33.3", True), ("0.41.0", False)]
)
def test_codex_warning_depends_on_ollama_version(
    upstream, print_command, version, is_warned
):
    upstream.routes["/v1/models"] = {"data": [{"id": "local"}]}
    upstream.routes["/api/ps"] = {"models": []}
    upstream.routes["/api/show"] = {"capabilities": []}
    upstream.routes["/api/version"] = {"version": version}

    assert ("--flatten-tools" in print_command("codex").stderr) == is_warned
