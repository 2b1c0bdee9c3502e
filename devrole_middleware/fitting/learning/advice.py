"""Formats a policy as flags or as a config entry, and the `check` command line."""

import glob
import shlex

from msgspec import json

from ...policy import REPAIR_NAMES, Policy
from ..resolver import MAX_MODEL_NAME_LENGTH

_SWITCH_NAMES = ("system_role", "alternate", "stored")


def format_policy_flags(policy: Policy) -> list[str]:
    """Return the flags of `devrole serve` that select `policy`."""
    flags = []
    for name, value in _build_options(policy).items():
        flag_name = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag_name}" if value else f"--no-{flag_name}")
        elif isinstance(value, str):
            flags.append(f"--{flag_name} {value}")
        elif name == "repairs":
            flags += [f"--repair {repair_name}" for repair_name in value]
        else:
            flags.append(f"--{flag_name} {','.join(value)}")
    return flags


def format_config_entry(model: str, policy: Policy) -> str:
    """Return the TOML table that selects `policy` for `model` in a config file."""
    lines = [f"[models.{_format_toml_string(glob.escape(model))}]"]
    for name, value in _build_options(policy).items():
        lines.append(f"{name} = {json.format(json.encode(value), indent=0).decode()}")
    return "\n".join(lines)


def format_check_command(url: str, model: str, api: str) -> str:
    """Return the `devrole check` command for `model`, safe to log and to paste."""
    if len(model) > MAX_MODEL_NAME_LENGTH or not model.isprintable():
        model = ascii(model[:MAX_MODEL_NAME_LENGTH])[1:-1]
    arguments = ["devrole", "check", url, "--model", model]
    if api != "chat":
        arguments += ["--api", api]
    return shlex.join(arguments)


def _build_options(policy: Policy) -> dict[str, str | bool | list[str]]:
    """Return the placement of `policy` and each field that is not the default."""
    options: dict[str, str | bool | list[str]] = {"policy": policy.placement}
    for name in _SWITCH_NAMES:
        if getattr(policy, name) != getattr(Policy(), name):
            options[name] = getattr(policy, name)
    if policy.repairs:
        options["repairs"] = [name for name in REPAIR_NAMES if name in policy.repairs]
    if policy.effort_levels:
        options["effort_levels"] = sorted(policy.effort_levels)
    if policy.metadata_fields:
        options["metadata_fields"] = sorted(policy.metadata_fields)
    return options


def _format_toml_string(text: str) -> str:
    characters = [
        character
        if character.isprintable() and character not in '"\\'
        else f"\\U{ord(character):08X}"
        for character in text
    ]
    return f'"{"".join(characters)}"'
