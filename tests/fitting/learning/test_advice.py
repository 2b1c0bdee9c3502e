import shlex

import click
import pytest

from devrole_middleware import Policy
from devrole_middleware.cli.flags import add_option_flags, load_settings_from_flags
from devrole_middleware.fitting.learning.advice import (
    format_check_command,
    format_config_entry,
    format_policy_flags,
)
from devrole_middleware.settings import load_settings

POLICIES = [
    Policy("rename"),
    Policy("inline", system_role=False, alternate=True, stored=False),
    Policy(repairs={"user-first", "orphan-results"}),
    Policy(effort_levels={"low", "xhigh"}),
]
MODELS = ["qwen3.8:27b", 'it\'s "a[1]" *\\$(id) é', "--help"]


@pytest.mark.parametrize("policy", POLICIES)
def test_flags_select_the_policy(policy):
    @add_option_flags
    @click.command("serve")
    def load_policy(**flags):
        return load_settings_from_flags(flags).get_policy_config("m", "chat").policy

    arguments = shlex.split(" ".join(format_policy_flags(policy)))
    assert load_policy(arguments, standalone_mode=False) == policy


@pytest.mark.parametrize("model", [*MODELS, "line\nbreak\x1b\x7f"])
@pytest.mark.parametrize("policy", POLICIES)
def test_config_entry_selects_the_policy_for_that_model_only(tmp_path, model, policy):
    path = tmp_path / "devrole.toml"
    path.write_text(format_config_entry(model, policy))
    settings = load_settings({}, config_file=str(path))
    assert settings.get_policy_config(model, "chat").policy == policy
    assert settings.get_policy_config(model + "x", "chat").policy == Policy()


@pytest.mark.parametrize("model", MODELS)
def test_check_command_quotes_the_model(model):
    command = format_check_command("http://host/v1", model, "responses")
    expected = ["http://host/v1", "--model", model, "--api", "responses"]
    assert shlex.split(command) == ["devrole", "check", *expected]


def test_check_command_is_one_short_printable_line():
    command = format_check_command("http://host", "a\n\x1b[2J" + "x" * 9999, "chat")
    assert command.isprintable()
    assert len(command) < 400
