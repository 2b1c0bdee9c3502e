"""The flags that several commands share, and the configuration that they produce."""

import os
from collections.abc import Mapping
from typing import Any, override

import click

from ..config.options import OPTIONS, Option
from ..errors import ConfigError
from ..policy import Placement
from ..proxy.config import DEFAULT_IDLE_TIMEOUT_SECONDS, ProxyConfig
from ..proxy.logs import LogFormat
from ..proxy.recorder import Recorder
from ..proxy.upstream import Upstream
from ..settings import Settings, load_settings

_MAX_TIMEOUT_SECONDS = 365 * 86_400


class EnvironmentOption(click.Option):
    """An option with a variable: `--log-format` reads `DEVROLE_LOG_FORMAT`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.envvar = f"DEVROLE_{self.name}".upper()

    @override
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = os.environ.get(str(self.envvar), "").strip()
        # Kubernetes sets DEVROLE_PORT=tcp://IP:PORT if a service is named devrole.
        if not value or value.startswith("tcp://"):
            return None
        return value.replace(",", " ") if self.multiple else value

    @override
    def get_error_hint(self, ctx: click.Context | None) -> str:
        return f"{super().get_error_hint(ctx)} (or {self.envvar})"


def add_option_flags(command: click.Command) -> click.Command:
    """Add `--config` to `command`, and the flag of each option that lists its name.

    `load_settings_from_flags` reads their values.
    """
    for option in OPTIONS.values():
        if command.name in option.commands:
            command.params.append(_create_flag(option))
    config_flag = click.Option(
        ["--config"],
        multiple=True,
        callback=_get_unique_value,
        metavar="FILE",
        help="A TOML file of options.",
    )
    command.params.append(config_flag)
    return command


def add_proxy_flags(command: click.Command) -> click.Command:
    """Add the flags that `build_proxy_config` reads to `command`."""
    add_option_flags(command)
    command.params += [
        EnvironmentOption(
            ["--timeout"],
            default=DEFAULT_IDLE_TIMEOUT_SECONDS,
            metavar="SECONDS",
            help="The idle timeout for the upstream, and for clients during shutdown.",
        ),
        EnvironmentOption(
            ["--flatten-tools/--no-flatten-tools"],
            help="Present Codex's MCP and subagent tools as plain functions. This "
            "changes the name and namespace of their calls in responses.",
        ),
        EnvironmentOption(
            ["--verbose/--no-verbose"],
            help="Log accepted requests as well as rejected ones.",
        ),
        EnvironmentOption(
            ["--log-format"],
            type=click.Choice(LogFormat, case_sensitive=False),
            default=LogFormat.TEXT.value,
            help="json writes one object per line.",
        ),
        EnvironmentOption(
            ["--record"],
            metavar="DIR",
            help="Save rejected requests in DIR, for `devrole explain`.",
        ),
    ]
    return command


def load_settings_from_flags(
    flags: Mapping[str, Any], *, default_placement: Placement | None = None
) -> Settings:
    """Load the settings. `flags` override the environment and the config file.

    Args:
        flags: The values of the flags that `add_option_flags` added.
        default_placement: Used wherever no source sets a placement.
    """
    values = {}
    for name, option in OPTIONS.items():
        text = flags.get(name)
        if option.parse_text and text not in (None, ()):
            values[name] = option.parse_text(text)
    return load_settings(
        {}, values, flags["config"] or "", default_placement=default_placement
    )


def build_proxy_config(
    flags: Mapping[str, Any], *, default_placement: Placement | None = None
) -> ProxyConfig:
    """Validate the values of `add_proxy_flags`, and merge the other sources.

    Args:
        default_placement: Used wherever no source sets a placement.
    """
    timeout_seconds = flags["timeout"]
    if not timeout_seconds > 0:  # also rejects NaN
        raise ConfigError(
            f"--timeout must be a positive number of seconds, not {timeout_seconds}"
        )
    settings = load_settings_from_flags(flags, default_placement=default_placement)
    if settings.upstream is None:
        raise ConfigError(
            "no upstream is set: pass --upstream URL, set DEVROLE_UPSTREAM, "
            "or add `upstream` to the config file"
        )
    if not isinstance(settings.upstream, str):
        raise ConfigError(
            "the proxy takes one upstream URL, not a table; run one for each backend"
        )
    upstream = Upstream(settings.upstream)
    return ProxyConfig(
        settings=settings,
        upstream=upstream,
        idle_timeout_seconds=min(timeout_seconds, _MAX_TIMEOUT_SECONDS),
        is_verbose=flags["verbose"],
        log_format=flags["log_format"],
        recorder=Recorder(flags["record"]) if flags["record"] else None,
        should_flatten_tools=flags["flatten_tools"] and not settings.dry_run,
    )


def _create_flag(option: Option) -> click.Option:
    if not option.metavar:
        negation = option.flag.replace("--", "--no-")
        names = [option.name, f"{option.flag}/{negation}"]
        return click.Option(names, default=None, help=option.help)
    names = [option.name, option.flag]
    if option.separator:
        help_text = f"{option.help} Repeatable."
        return click.Option(
            names, multiple=True, metavar=option.metavar, help=help_text
        )
    return click.Option(
        names,
        multiple=option.is_unique,
        callback=_get_unique_value if option.is_unique else None,
        metavar=option.metavar,
        help=option.help,
    )


def _get_unique_value(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> str | None:
    """Return the value of a `multiple` option, and reject a second, different one."""
    if len(set(values)) > 1:
        message = f"{option.opts[0]} takes one value, but was given {len(values)} times"
        raise click.UsageError(message, context)
    return values[0] if values else None
