"""Policy tables: the keys that configure the default policy, or one glob's policy."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..errors import ConfigError, require_choice, require_extra
from ..fitting.policy_config import PolicyConfig
from ..policy import Placement, Policy
from .options import OPTIONS

# Validated values, by field of `Policy` or under `template`.
type PolicyTable = dict[str, Any]

# Only fitting sets the field that is not in the repr.
_FIELD_NAMES = [field.name for field in fields(Policy) if field.repr]
POLICY_KEYS = ("policy", "template", *_FIELD_NAMES)


def parse_policy_table(value: object, directory: Path | None = None) -> PolicyTable:
    """Validate and flatten `value`, a placement name or a table of `POLICY_KEYS`.

    Args:
        directory: Searched first for a template with a relative path.
    """
    entries = value if isinstance(value, Mapping) else {"placement": value}
    table: PolicyTable = {}
    for key, entry in entries.items():
        for name, parsed_value in _parse_entry(key, entry, directory).items():
            if name in table:
                raise ConfigError(f"{name} is given twice")
            table[name] = parsed_value
    Policy(**_get_policy_fields(table))  # validates the values
    return table


def build_policy_config(
    value: Policy | PolicyTable, default_placement: Placement | None
) -> PolicyConfig:
    """Build the configuration for `value`, fitted to its template if it names one.

    Args:
        default_placement: Used if `value` is a table with no placement.
    """
    if isinstance(value, Policy):
        return PolicyConfig(value, frozenset({"placement"}), is_final=True)
    policy_fields = _get_policy_fields(value)
    if default_placement:
        policy_fields.setdefault("placement", default_placement)
    policy = Policy(**policy_fields)
    explicit_fields = frozenset(policy_fields)
    config = PolicyConfig(policy, explicit_fields, is_final=policy.placement == "off")
    if "template" not in value or config.is_final:
        return config
    with require_extra("templates"):
        from ..fitting.templates.jinja import fit_to_template

    fitted_policy = fit_to_template(value["template"], policy.placement)
    if fitted_policy is None:
        return config
    return PolicyConfig(
        config.apply_overrides(fitted_policy),
        explicit_fields,
        is_final=True,
        reason="fitted to the given template",
    )


def _parse_entry(key: str, value: Any, directory: Path | None) -> PolicyTable:
    require_choice("key", key, POLICY_KEYS)
    if key in ("policy", "placement") and isinstance(value, Mapping):
        return parse_policy_table(value, directory)
    option = OPTIONS["placement" if key == "policy" else key]
    if option.parse_toml:
        value = option.parse_toml(value)
    option.validate_value(value)
    if key == "template" and directory is not None:
        path = directory / value.strip()
        # Unlike Path.exists, this accepts Jinja text that is too long for a path.
        if os.path.exists(path):
            value = str(path)
    return {option.name: value}


def _get_policy_fields(table: PolicyTable) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key != "template"}
