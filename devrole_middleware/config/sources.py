"""Merges the sources of options: arguments override variables, then the file."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from ..fitting.policy_config import PolicyConfig
from ..policy import Placement, Policy
from .environment import CONFIG_VARIABLE, read_variables
from .policy_tables import (
    POLICY_KEYS,
    PolicyTable,
    build_policy_config,
    parse_policy_table,
)
from .schema import Config, convert_options, prefix_config_errors
from .toml_file import read_config_file

type DefaultPolicy = PolicyConfig | Callable[[str, str], Policy]


def load_config(
    arguments: Mapping[str, Any],
    policy_keys: Mapping[str, Any],
    config_file: str,
    default_placement: Placement | None,
) -> tuple[Config, DefaultPolicy, dict[str, PolicyConfig]]:
    """Merge every source. `load_settings` documents the parameters.

    Returns:
        The options, the default policy, and the policy of each glob in `models`.
    """
    builder = _ConfigBuilder(default_placement)
    config_file = config_file or os.environ.get(CONFIG_VARIABLE, "").strip()
    if config_file:
        source = f"config file {config_file}"
        path = Path(os.path.expanduser(config_file))
        with prefix_config_errors(source):
            builder.add_source(read_config_file(path), source, path.parent)
    for name, key, value in read_variables():
        with prefix_config_errors(name):
            builder.add_source({key: value}, name)
    builder.add_source(policy_keys)

    options = dict(arguments)
    policy = options.pop("policy", None)
    if policy is not None:  # it replaces the whole configured policy
        builder.policy_table.clear()
    builder.add_source(options)
    return (
        Config(**builder.options),
        builder.build_default_policy(policy),
        builder.build_model_policies(),
    )


class _ConfigBuilder:
    """Accumulates validated sources. A later source overrides an earlier one.

    Templates are loaded last, so that an overridden one is never downloaded.
    """

    def __init__(self, default_placement: Placement | None) -> None:
        self.options: dict[str, Any] = {}
        self.policy_table: PolicyTable = {}
        self._model_policies: dict[str, Policy | PolicyTable] = {}
        self._models_source = ""
        self._defaults = {"placement": default_placement} if default_placement else {}

    def add_source(
        self, values: Mapping[str, Any], source: str = "", directory: Path | None = None
    ) -> None:
        """Add `values`, from the file or variable that `source` names."""
        policy_values = {key: values[key] for key in values if key in POLICY_KEYS}
        self.policy_table |= parse_policy_table(policy_values, directory)
        options = convert_options(
            {key: values[key] for key in values if key not in POLICY_KEYS}
        )
        self.options |= options
        if "models" in options:
            self._models_source = source
            self._model_policies = {
                glob: _parse_model_policy(glob, value, directory)
                for glob, value in options["models"].items()
            }

    def build_default_policy(self, policy: Any) -> DefaultPolicy:
        """Combine the `policy` argument, if it is not None, with `policy_table`."""
        if isinstance(policy, Policy) or callable(policy):
            if "template" in self.policy_table:
                raise ConfigError(
                    "template cannot be combined with a Policy or a function; "
                    "pass a placement name as policy"
                )
            return self._build_policy(policy) if isinstance(policy, Policy) else policy
        overrides = {} if policy is None else parse_policy_table(policy)
        return self._build_policy(self.policy_table | overrides)

    def build_model_policies(self) -> dict[str, PolicyConfig]:
        """Build the policy of each glob in the `models` option that took effect."""
        policies = {}
        source = self._models_source
        with prefix_config_errors(source) if source else nullcontext():
            for glob, value in self._model_policies.items():
                with prefix_config_errors(f"[models] {glob!r}"):
                    policies[glob] = self._build_policy(value)
        return policies

    def _build_policy(self, value: Policy | PolicyTable) -> PolicyConfig:
        if isinstance(value, Policy):
            return PolicyConfig(value, frozenset({"placement"}), is_final=True)
        return build_policy_config(self._defaults | value)


def _parse_model_policy(
    glob: str, value: object, directory: Path | None
) -> Policy | PolicyTable:
    if isinstance(value, Policy):
        return value
    with prefix_config_errors(f"[models] {glob!r}"):
        return parse_policy_table(value, directory)
