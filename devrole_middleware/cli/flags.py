"""The middleware's options as command-line flags."""

from collections.abc import Callable, Mapping
from typing import Any

import click

from ..config import (
    parse_byte_size,
    parse_model_assignments,
    parse_names,
    parse_path_assignments,
    parse_placement,
    parse_repairs,
)
from ..policy import PLACEMENTS, REPAIR_NAMES, Placement
from ..settings import Options, Settings, load_settings

# The flags whose values are keys of a policy table as they are.
_POLICY_KEY_FLAGS = ("template", "system_role", "alternate", "stored", "note")


def get_single_value(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> str | None:
    """Return the value of a `multiple` option, and reject a second, different one."""
    if len(set(values)) > 1:
        message = f"{option.opts[0]} takes one value, but was given {len(values)} times"
        raise click.UsageError(message, context)
    return values[0] if values else None


def add_middleware_flags[Command: Callable[..., None]](command: Command) -> Command:
    """Add the flags that `load_settings_from_flags` reads to `command`."""
    options = [
        click.option(
            "--policy",
            metavar="NAME",
            help=f"The placement of late instructions: {', '.join(PLACEMENTS)}.",
        ),
        click.option(
            "--template",
            multiple=True,
            callback=get_single_value,
            metavar="SOURCE",
            help="Fit the policy to a chat template: a Jinja or GGUF file, a model "
            "directory or a Hugging Face id.",
        ),
        click.option(
            "--alternate/--no-alternate",
            default=None,
            help="The backend requires user and assistant turns to alternate.",
        ),
        click.option(
            "--system-role/--no-system-role",
            default=None,
            help="The backend accepts a system message.",
        ),
        click.option(
            "--stored/--no-stored",
            default=None,
            help="The backend stores Responses conversations.",
        ),
        click.option(
            "--repair",
            multiple=True,
            metavar="NAME",
            help=f"A repair to apply: {', '.join(REPAIR_NAMES)}; or none. Repeatable.",
        ),
        click.option(
            "--effort-levels",
            multiple=True,
            metavar="LEVELS",
            help="The reasoning effort levels that the backend accepts, such as "
            "low,medium.",
        ),
        click.option(
            "--fit/--no-fit",
            default=None,
            help="Find each model's policy from probes, its name and rejections.",
        ),
        click.option(
            "--note",
            metavar="TEXT",
            help="The template of a note. {text} stands for the instruction.",
        ),
        click.option(
            "--models",
            multiple=True,
            metavar="GLOB=VALUE",
            help="A placement or a template for the matching models. Repeatable.",
        ),
        click.option(
            "--max-body-size",
            metavar="SIZE",
            help="The limit for a request body, such as 64MiB.  [default: 128MiB]",
        ),
        click.option(
            "--config",
            multiple=True,
            callback=get_single_value,
            metavar="FILE",
            help="A TOML file of options.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def load_settings_from_flags(
    flags: Mapping[str, Any],
    command_options: Options | None = None,
    *,
    default_placement: Placement | None = None,
) -> Settings:
    """Load the settings. `flags` override the environment and the config file.

    Args:
        command_options: Options from flags that only one command has.
        default_placement: Used wherever no source sets a placement.
    """
    options = Options(fit=flags["fit"]) | (command_options or {})
    if flags["models"]:
        options["models"] = parse_model_assignments(flags["models"])
    if flags.get("paths"):
        options["paths"] = parse_path_assignments(flags["paths"])
    if flags["max_body_size"]:
        options["max_body_size"] = parse_byte_size(flags["max_body_size"])

    policy_keys = {
        name: flags[name] for name in _POLICY_KEY_FLAGS if flags[name] is not None
    }
    if flags["policy"]:
        policy_keys["placement"] = parse_placement(flags["policy"])
    if flags["repair"]:
        policy_keys["repairs"] = parse_repairs(flags["repair"])
    if flags["effort_levels"]:
        policy_keys["effort_levels"] = parse_names(flags["effort_levels"])
    return load_settings(
        options, policy_keys, flags["config"] or "", default_placement=default_placement
    )
