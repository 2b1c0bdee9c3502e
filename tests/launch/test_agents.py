"""The commands of the agents. tests/real runs them with the real agents."""

import json
import tomllib

import pytest

from devrole_middleware.errors import ConfigError
from devrole_middleware.launch.agents import AGENTS, Endpoint, PrivateArgument
from devrole_middleware.launch.models import Model

MODEL = Model("local", 65_536)


def build_command(agent_name, *arguments, model=MODEL):
    endpoint = Endpoint("http://127.0.0.1:1234", "proxy-key", model)
    return AGENTS[agent_name].build_command(endpoint, arguments)


@pytest.mark.parametrize("agent_name", AGENTS)
def test_proxy_key_is_not_in_process_list(agent_name):
    command = build_command(agent_name)

    assert "proxy-key" in command.environment.values()
    for argument in command.arguments:
        assert "proxy-key" not in argument or isinstance(argument, PrivateArgument)


@pytest.mark.parametrize("agent_name", AGENTS)
def test_user_arguments_come_last(agent_name):
    arguments = ["--flag", "a b", "--", "--settings", ""]

    assert list(build_command(agent_name, *arguments).arguments[-5:]) == arguments


@pytest.mark.parametrize("agent_name", AGENTS)
def test_unknown_context_size_is_omitted(agent_name):
    command = repr(build_command(agent_name, model=Model("local")))

    assert "None" not in command
    assert "null" not in command


@pytest.mark.parametrize("name", ["1.5", 'a"b', r"C:\models\m.gguf", "模型🦙"])
def test_codex_model_name_is_toml_string(name):
    arguments = build_command("codex", model=Model(name)).arguments

    assert tomllib.loads("\n".join(arguments[1::2]))["model"] == name


@pytest.mark.parametrize("form", ["inline", "file", "assignment"])
def test_claude_merges_user_settings(form, tmp_path):
    text = json.dumps({"theme": "dark", "env": {"A": "1", "ANTHROPIC_MODEL": "other"}})
    path = tmp_path / "settings.json"
    path.write_text(text, encoding="utf-8-sig")
    arguments = {
        "inline": ["--settings", text],
        "file": ["--settings", str(path)],
        "assignment": [f"--settings={path}"],
    }[form]

    flag, value, other_argument = build_command("claude", *arguments, "-p").arguments

    assert (flag, other_argument) == ("--settings", "-p")
    settings = json.loads(value)
    assert settings["theme"] == "dark"
    assert settings["env"]["A"] == "1"
    assert settings["env"]["ANTHROPIC_MODEL"] == "local"


@pytest.mark.parametrize("value", ["{broken", "no-such-file.json"])
def test_claude_reports_invalid_user_settings(value):
    with pytest.raises(ConfigError, match="--settings"):
        build_command("claude", "--settings", value)


def test_opencode_merges_user_config_variable(monkeypatch):
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"agent": {"plan": {"steps": 3}}}')

    config = json.loads(
        build_command("opencode").environment["OPENCODE_CONFIG_CONTENT"]
    )

    assert config["agent"]["plan"] == {"steps": 3, "model": "devrole/local"}


def test_opencode_rejects_model_name_that_it_would_expand():
    with pytest.raises(ConfigError, match="model name"):
        build_command("opencode", model=Model("{file:notes.txt}"))


@pytest.mark.parametrize("agent_name", ["pi", "opencode"])
@pytest.mark.parametrize("supports_images", [False, True])
def test_image_input_follows_model(agent_name, supports_images):
    command = build_command(agent_name, model=Model("local", 65_536, supports_images))

    assert ('"image"' in "".join(command.environment.values())) == supports_images
