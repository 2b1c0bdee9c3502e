"""Reads and merges the sources of options.

In ascending precedence: the config file, the environment, flags, keyword arguments.
"""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ConfigError, require_choice
from ..policy import Placement, Policy
from .options import OPTIONS
from .policies import POLICY_KEYS, PolicyTable, build_policy_config, parse_policy_table

_CONFIG_VARIABLE = "DEVROLE_CONFIG"
_VARIABLES = (
    _CONFIG_VARIABLE,
    *(option.variable for option in OPTIONS.values() if option.parse_text),
)
# Plausible names for a deployment's own variables, although close to ours.
_UNRELATED_VARIABLES = ("DEVROLE_MODEL", "DEVROLE_PATH")
_TOP_LEVEL_KEYS = ("policy", *OPTIONS)
# The first version of the file format. A later key may be a model's name in old files.
_VERSION_1_KEYS = (
    "policy",
    "placement",
    "template",
    "system_role",
    "alternate",
    "stored",
    "note",
    "models",
    "paths",
    "max_body_size",
    "on_rewrite",
)


class _Source(NamedTuple):
    """The options that one source sets.

    Attributes:
        label: Names the file or the variable in error messages.
        directory: Searched first for a template with a relative path.
    """

    values: Mapping[str, Any]
    label: str = ""
    directory: Path | None = None


def merge_sources(
    arguments: Mapping[str, Any],
    flag_values: Mapping[str, Any],
    config_file: str,
    default_placement: Placement | None,
) -> dict[str, Any]:
    """Validate and merge every source, and load the templates that take effect.

    Args:
        arguments: Keyword arguments. None means that one is not set.
        flag_values: The parsed value of each flag that was given, by option name.
        config_file: Overrides `DEVROLE_CONFIG`, unless it is empty.
        default_placement: Used wherever no source sets a placement.

    Returns:
        The value of each option that is not a policy key. `models` maps each glob to
        a `PolicyConfig`, and `policy` is a `PolicyConfig` or the caller's function.
    """
    sources = []
    config_file = config_file or os.environ.get(_CONFIG_VARIABLE, "").strip()
    if config_file:
        sources.append(_read_config_file(config_file))
    sources += _read_variables()
    sources.append(_Source(flag_values))
    arguments = {name: value for name, value in arguments.items() if value is not None}
    policy_argument = arguments.pop("policy", None)
    sources.append(_Source(arguments))

    values: dict[str, Any] = {}
    for name, option in OPTIONS.items():
        if name not in POLICY_KEYS:
            values[name] = option.default
    policy_table: PolicyTable = {}
    models_label = ""
    for source in sources:
        source_values, source_policy_table = _validate_source(source)
        values |= source_values
        # A `policy` argument replaces the whole policy of the other sources.
        if policy_argument is None or source.values is arguments:
            policy_table |= source_policy_table
        if "models" in source_values:
            models_label = source.label
    _validate_api_key_globs(values["upstream"], values["upstream_api_key"])

    # Templates are loaded last, so that an overridden one is never downloaded.
    values["policy"] = _build_default_policy(
        policy_argument, policy_table, default_placement
    )
    model_configs = {}
    for glob, policy in values["models"].items():
        with _prefix_errors(models_label), _prefix_errors(f"[models] {glob!r}"):
            model_configs[glob] = build_policy_config(policy, default_placement)
    values["models"] = model_configs
    return values


def _validate_source(source: _Source) -> tuple[dict[str, Any], PolicyTable]:
    """Return the values of `source` that are not policy keys, and those that are."""
    values = {}
    policy_entries = {}
    with _prefix_errors(source.label):
        for name, value in source.values.items():
            if name in POLICY_KEYS:
                policy_entries[name] = value
            else:
                OPTIONS[name].validate_value(value)
                values[name] = value
        if "models" in values:
            values["models"] = _parse_model_policies(values["models"], source.directory)
        return values, parse_policy_table(policy_entries, source.directory)


def _parse_model_policies(
    models: Mapping[str, object], directory: Path | None
) -> dict[str, Policy | PolicyTable]:
    policies: dict[str, Policy | PolicyTable] = {}
    for glob, value in models.items():
        if isinstance(value, Policy):
            policies[glob] = value
            continue
        with _prefix_errors(f"[models] {glob!r}"):
            policies[glob] = parse_policy_table(value, directory)
    return policies


def _build_default_policy(
    argument: object, table: PolicyTable, default_placement: Placement | None
) -> object:
    """Combine `table` with the `policy` argument, which is None if it is not set."""
    if argument is None:
        return build_policy_config(table, default_placement)
    if not isinstance(argument, Policy) and not callable(argument):
        table = table | parse_policy_table(argument)
        return build_policy_config(table, default_placement)
    if "template" in table:
        raise ConfigError(
            "template cannot be combined with a Policy or a function; "
            "pass a placement name as policy"
        )
    if isinstance(argument, Policy):
        return build_policy_config(argument, default_placement)
    return argument


def _validate_api_key_globs(upstream: object, api_key: object) -> None:
    if not isinstance(api_key, Mapping):
        return
    if not isinstance(upstream, Mapping):
        raise ConfigError("upstream_api_key may be a table only if upstream is one")
    for glob in api_key:
        require_choice("upstream_api_key glob", glob, upstream)


def _read_config_file(file_name: str) -> _Source:
    label = f"config file {file_name}"
    path = Path(os.path.expanduser(file_name))
    with _prefix_errors(label):
        try:
            values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            raise ConfigError(f"save it as UTF-8 ({error})") from error
        except (OSError, tomllib.TOMLDecodeError) as error:
            raise ConfigError(str(error)) from error
        for key, value in values.items():
            require_choice("key", key, _TOP_LEVEL_KEYS)
            if key in POLICY_KEYS:  # `parse_policy_table` converts these.
                continue
            if key in ("models", "upstream", "upstream_api_key"):
                _validate_glob_table(key, value)
            parse_toml = OPTIONS[key].parse_toml
            if parse_toml:
                values[key] = parse_toml(value)
    return _Source(values, label, path.parent)


def _validate_glob_table(key: str, table: object) -> None:
    """Reject two mistakes that are valid TOML but corrupt a table of model globs."""
    if not isinstance(table, dict):
        return
    for glob, value in table.items():
        is_table = isinstance(value, dict)
        may_be_policy = is_table or (isinstance(value, str) and "://" not in value)
        if glob in _VERSION_1_KEYS or (glob in OPTIONS and not may_be_policy):
            raise ConfigError(
                f"[{key}] {glob!r}: this is a top-level option, not a model pattern; "
                "move it above the first [table]"
            )
        if is_table and any(name[:1].isdigit() for name in value):
            raise ConfigError(
                f"[{key}] {glob!r}: a model name that contains a dot needs quotes"
            )


def _read_variables() -> list[_Source]:
    """Return one source for each of our environment variables that is not empty."""
    for name in os.environ:
        _reject_misspelled_variable(name)
    sources = []
    for option in OPTIONS.values():
        text = os.environ.get(option.variable, "").strip()
        if not text or option.parse_text is None:
            continue
        with _prefix_errors(option.variable):
            if option.separator:
                value = option.parse_text(re.split(option.separator, text))
            else:
                value = option.parse_text(text)
        sources.append(_Source({option.name: value}, option.variable))
    return sources


def _reject_misspelled_variable(name: str) -> None:
    """Raise ConfigError if `name` differs from one of our variables only by a typo.

    Other names belong to the deployment: Kubernetes sets DEVROLE_SERVICE_HOST, and a
    script may set MY_DEVROLE_CONFIG or DEVROLE_TEMPLATE_DIR.
    """
    if not name.upper().startswith("DE") or name in _UNRELATED_VARIABLES:
        return
    if any(f"_{variable}_" in f"_{name}_" for variable in _VARIABLES):
        return
    matches = get_close_matches(name.upper(), _VARIABLES, n=1, cutoff=0.9)
    if matches:
        raise ConfigError(
            f"unknown environment variable {name!r}; did you mean {matches[0]}?"
        )


@contextmanager
def _prefix_errors(label: str) -> Iterator[None]:
    """Prepend `label`, unless it is empty, to a ConfigError raised in the block."""
    try:
        yield
    except ConfigError as error:
        if not label:
            raise
        raise ConfigError(f"{label}: {error}") from None
