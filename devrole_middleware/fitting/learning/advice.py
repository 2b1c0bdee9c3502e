"""Formats a policy as flags or as a config entry, and the `check` command line."""

import glob
import shlex

from msgspec import json

from ...policy import REPAIR_NAMES, Policy

_SWITCH_NAMES = ("system_role", "alternate", "stored")
_MAX_MODEL_NAME_LENGTH = 300


def format_policy_flags(policy: Policy) -> list[str]:
    """Return the flags of `devrole serve` that select `policy`."""
    flags = [f"--policy {policy.placement}"]
    for name, value in _list_changed_switches(policy):
        prefix = "--" if value else "--no-"
        flags.append(prefix + name.replace("_", "-"))
    flags += [f"--repair {name}" for name in _list_repairs(policy)]
    if policy.effort_levels:
        levels = ",".join(sorted(policy.effort_levels))
        flags.append(f"--effort-levels {shlex.quote(levels)}")
    if policy.metadata_fields:
        flags.append(f"--metadata-fields {','.join(sorted(policy.metadata_fields))}")
    return flags


def format_config_entry(model: str, policy: Policy) -> str:
    """Return the TOML table that selects `policy` for `model` in a config file."""
    values: dict[str, object] = {"policy": policy.placement}
    values.update(_list_changed_switches(policy))
    if policy.repairs:
        values["repairs"] = _list_repairs(policy)
    if policy.effort_levels:
        values["effort_levels"] = sorted(policy.effort_levels)
    if policy.metadata_fields:
        values["metadata_fields"] = sorted(policy.metadata_fields)
    lines = [f"[models.{_format_toml_string(glob.escape(model))}]"]
    for name, value in values.items():
        lines.append(f"{name} = {json.format(json.encode(value), indent=0).decode()}")
    return "\n".join(lines)


def format_check_command(url: str, model: str, api: str) -> str:
    """Return the `devrole check` command for `model`, safe to log and to paste."""
    model = ascii(model[:_MAX_MODEL_NAME_LENGTH])[1:-1] if _is_unsafe(model) else model
    arguments = ["devrole", "check", url, "--model", model]
    if api != "chat":
        arguments += ["--api", api]
    return shlex.join(arguments)


def _is_unsafe(model: str) -> bool:
    return len(model) > _MAX_MODEL_NAME_LENGTH or not model.isprintable()


def _list_changed_switches(policy: Policy) -> list[tuple[str, bool]]:
    default = Policy()
    return [
        (name, getattr(policy, name))
        for name in _SWITCH_NAMES
        if getattr(policy, name) != getattr(default, name)
    ]


def _list_repairs(policy: Policy) -> list[str]:
    return [name for name in REPAIR_NAMES if name in policy.repairs]


def _format_toml_string(text: str) -> str:
    characters = [
        character
        if character.isprintable() and character not in '"\\'
        else f"\\U{ord(character):08X}"
        for character in text
    ]
    return f'"{"".join(characters)}"'
