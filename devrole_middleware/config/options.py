"""The declaration of each option, and the parsers of its value.

An entry of `OPTIONS` defines a key of the config file, an environment variable and a
command-line flag. A new field of `Policy` needs only that entry. Any other option also
needs its static type, in `Options` and `Settings`.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass
from inspect import iscoroutinefunction
from pkgutil import resolve_name
from typing import Any

from ..errors import ConfigError, require_choice
from ..policy import PLACEMENTS, REPAIR_NAMES, Placement

_ALL_COMMANDS = ("serve", "launch", "explain", "rewrite")
# The commas or whitespace before each `NAME=`.
_ASSIGNMENT_SEPARATOR = r"[\s,]+(?=[^\s,=]+\s*=)"
_BYTES_BY_UNIT = {
    "": 1,
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "kib": 2**10,
    "mib": 2**20,
    "gib": 2**30,
}


@dataclass(frozen=True)
class Option:
    """One option, for every source.

    Attributes:
        name: The key in the config file, and the field of `Policy` or `Settings`.
        help: The flag's description in `--help`.
        metavar: The placeholder of the flag's value. Without one, the flag is a
            boolean: `--NAME` or `--no-NAME`.
        alias: Replaces `name` in the flag and the variable.
        commands: The commands that have the flag.
        is_unique: A repeated flag with another value is an error, not an override.
        separator: Makes the flag repeatable. This pattern splits the variable's text,
            and `parse_text` receives a list of strings.
        parse_text: Converts the text of the flag or the variable. None if the option
            has neither.
        parse_toml: Converts the value in the config file or in a policy table. None
            if it needs no conversion.
        default: The value if no source sets one. `Policy` has its own defaults.
        is_valid: Checks a converted value or a keyword argument. `Policy` checks its
            own fields.
        requirement: Completes the error message "NAME must be ...".
        is_secret: The error message omits the value.
    """

    name: str
    help: str = ""
    _: KW_ONLY
    metavar: str = ""
    alias: str = ""
    commands: Sequence[str] = _ALL_COMMANDS
    is_unique: bool = False
    separator: str = ""
    parse_text: Callable[[Any], object] | None = str
    parse_toml: Callable[[object], object] | None = None
    default: object = None
    is_valid: Callable[[object], bool] | None = None
    requirement: str = ""
    is_secret: bool = False

    @property
    def flag(self) -> str:
        return "--" + (self.alias or self.name).replace("_", "-")

    @property
    def variable(self) -> str:
        return "DEVROLE_" + (self.alias or self.name).upper()

    def validate_value(self, value: object) -> None:
        """Raise ConfigError if `value` does not meet the option's requirement."""
        if self.is_valid is None or self.is_valid(value):
            return
        message = f"{self.name} must be {self.requirement}"
        if not self.is_secret:
            message += f", not {value!r}"
        raise ConfigError(message)


def parse_placement(value: object) -> Placement:
    """Parse the placement name `value`, ignoring case and surrounding whitespace."""
    name = _normalize_name(value) if isinstance(value, str) else value
    return require_choice("policy", name, PLACEMENTS)


def _normalize_name(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _parse_boolean(text: object) -> bool:
    if str(text).lower() in ("1", "true", "yes", "on"):
        return True
    if str(text).lower() in ("0", "false", "no", "off"):
        return False
    raise ConfigError(f"the value must be true or false, not {text!r}")


def _parse_names(value: object) -> list[str]:
    """Parse `value`, a comma-separated string or a list of them, into names."""
    entries = value if isinstance(value, list | tuple | Set) else [value]
    names = []
    for entry in entries:
        for part in str(entry).split(","):
            if part.strip():
                names.append(_normalize_name(part))
    return names


def _parse_field_names(value: object) -> list[str]:
    """Parse comma-separated names of JSON fields, which have underscores."""
    return [name.replace("-", "_") for name in _parse_names(value)]


def _parse_repairs(value: object) -> list[str]:
    """Parse comma-separated repair names, of which `none` stands for no repair."""
    return [name for name in _parse_names(value) if name != "none"]


def _parse_byte_size(value: object) -> int:
    """Parse `value`, a byte count with an optional unit such as `MiB`."""
    match = re.fullmatch(r"(\d[\d_]*)(?:\.0)?\s*([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in _BYTES_BY_UNIT:
        raise ConfigError(
            f"max_body_size must be a number of bytes, or like '64 MiB', not {value!r}"
        )
    return int(match[1].replace("_", "")) * _BYTES_BY_UNIT[match[2]]


def _parse_assignments(option_name: str, assignments: Sequence[str]) -> dict[str, str]:
    values = {}
    for assignment in assignments:
        name, separator, value = assignment.rpartition("=")
        if not separator:
            raise ConfigError(f"{option_name} takes NAME=VALUE, not {assignment!r}")
        values[name.strip()] = value.strip()
    return values


def _parse_model_assignments(assignments: Sequence[str]) -> dict[str, object]:
    """Parse `GLOB=PLACEMENT` and `GLOB=TEMPLATE` strings into the `models` option."""
    models: dict[str, object] = {}
    for glob, value in _parse_assignments("models", assignments).items():
        # A bare word that names no file is reported as a misspelled placement.
        may_be_template = re.search(r"[./\\{]", value) or os.path.exists(value)
        if may_be_template and _normalize_name(value) not in PLACEMENTS:
            models[glob] = {"template": value}
        else:
            models[glob] = parse_placement(value)
    return models


def _parse_path_assignments(assignments: Sequence[str]) -> dict[str, str]:
    """Parse `SUFFIX=API` strings into the `paths` option."""
    paths = _parse_assignments("paths", assignments)
    return {suffix: api.lower() for suffix, api in paths.items()}


def _parse_path_table(value: object) -> dict[str, str | None]:
    """Parse the `[paths]` table, in which `false` removes a route."""
    paths: dict[str, str | None] = {}
    for suffix, api in _require_table("paths", value).items():
        paths[suffix] = str(api).strip().lower() if api else None
    return paths


def _require_table(key: str, value: object) -> dict[str, object]:
    if not isinstance(value, dict):
        raise ConfigError(
            f"{key} must be a table: a [{key}] line, followed by one entry per line"
        )
    return value


def _import_hook(name: object) -> object:
    try:
        return resolve_name(str(name))
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"on_rewrite must name a function, as 'module:function': {error}"
        ) from error


def _is_table(value: object, value_type: type = object) -> bool:
    """Return whether `value` maps strings to instances of `value_type`."""
    if not isinstance(value, Mapping):
        return False
    return all(
        isinstance(key, str) and isinstance(entry, value_type)
        for key, entry in value.items()
    )


def _is_string_or_string_table(value: object) -> bool:
    return isinstance(value, str) or _is_table(value, str)


def _is_upstream(value: object) -> bool:
    if not isinstance(value, Mapping):
        return isinstance(value, str)
    for glob, entry in value.items():
        has_fields = _is_table(entry, str) and entry.keys() - {"model"} == {"url"}
        if not (isinstance(glob, str) and (isinstance(entry, str) or has_fields)):
            return False
    return True


def _is_byte_size(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, int):
        return False
    return 0 < value < 1 << 62


def _declare_boolean(
    name: str,
    help: str,
    *,
    default: bool | None = None,
    commands: Sequence[str] = _ALL_COMMANDS,
) -> Option:
    return Option(
        name,
        help,
        commands=commands,
        parse_text=_parse_boolean,
        default=default,
        is_valid=lambda value: isinstance(value, bool),
        requirement="true or false",
    )


# In the order of `--help`.
_DECLARATIONS = (
    Option(
        "upstream",
        "The backend's URL, with or without /v1. Required, here or as "
        "DEVROLE_UPSTREAM or in the config file.",
        metavar="URL",
        commands=("serve", "launch"),
        is_unique=True,
        is_valid=_is_upstream,
        requirement="a URL, or a table of model globs and URLs, in which an entry may "
        "be a table of url and model",
        is_secret=True,
    ),
    Option(
        "upstream_api_key",
        alias="api_key",
        commands=(),  # Other users could read a flag in the process list.
        is_valid=_is_string_or_string_table,
        requirement="a string, or a table of upstream's globs and strings",
        is_secret=True,
    ),
    Option(
        "placement",
        f"The placement of late instructions: {', '.join(PLACEMENTS)}.",
        metavar="NAME",
        alias="policy",
        parse_text=parse_placement,
        parse_toml=parse_placement,
    ),
    Option(
        "template",
        "Fit the policy to a chat template: a Jinja or GGUF file, a model directory "
        "or a Hugging Face id.",
        metavar="SOURCE",
        is_unique=True,
        is_valid=lambda value: isinstance(value, str | os.PathLike),
        requirement="a path or a Hugging Face id",
    ),
    _declare_boolean(
        "alternate", "The backend requires user and assistant turns to alternate."
    ),
    _declare_boolean("system_role", "The backend accepts a system message."),
    _declare_boolean("stored", "The backend stores Responses conversations."),
    Option(
        "repairs",
        f"A repair to apply: {', '.join(REPAIR_NAMES)}; or none.",
        metavar="NAME",
        alias="repair",
        separator=r"\s+",
        parse_text=_parse_repairs,
        parse_toml=_parse_repairs,
    ),
    Option(
        "effort_levels",
        "The reasoning effort levels that the backend accepts, such as low,medium.",
        metavar="LEVELS",
        separator=r"\s+",
        parse_text=_parse_names,
        parse_toml=_parse_names,
    ),
    Option(
        "metadata_fields",
        "The top-level fields that the backend rejects, such as client_metadata.",
        metavar="NAMES",
        separator=r"\s+",
        parse_text=_parse_field_names,
        parse_toml=_parse_field_names,
    ),
    Option(
        "note",
        "The template of a note. {text} stands for the instruction.",
        metavar="TEXT",
    ),
    Option(
        "models",
        "A placement or a template for the matching models.",
        metavar="GLOB=VALUE",
        separator=_ASSIGNMENT_SEPARATOR,
        parse_text=_parse_model_assignments,
        parse_toml=lambda value: _require_table("models", value),
        default={},
        is_valid=_is_table,
        requirement="a table of globs and policies, such as {'qwen*': 'inline'}",
    ),
    _declare_boolean(
        "fit",
        "Find each model's policy from probes, its name and rejections.",
        default=True,
    ),
    _declare_boolean(
        "dry_run",
        "Report what would be rewritten, but change nothing.",
        default=False,
        commands=("serve", "launch", "rewrite"),
    ),
    Option(
        "paths",
        "Add a route, or remove one with =off.",
        metavar="SUFFIX=API",
        commands=("serve", "launch"),
        separator=_ASSIGNMENT_SEPARATOR,
        parse_text=_parse_path_assignments,
        parse_toml=_parse_path_table,
        default={},
        is_valid=_is_table,
        requirement="a table of path suffixes and APIs, such as {'/x': 'chat'}",
    ),
    Option(
        "max_body_size",
        "The limit for a request body, such as 64MiB.  [default: 128MiB]",
        metavar="SIZE",
        parse_text=_parse_byte_size,
        parse_toml=_parse_byte_size,
        default=128 << 20,
        is_valid=_is_byte_size,
        requirement="a positive number of bytes",
    ),
    Option(
        "on_rewrite",
        commands=(),
        parse_text=None,
        parse_toml=_import_hook,
        is_valid=lambda value: callable(value) and not iscoroutinefunction(value),
        requirement="a synchronous function that takes a Report",
    ),
)
OPTIONS = {option.name: option for option in _DECLARATIONS}
