"""`devrole serve`, and the flags that it shares with `devrole launch`."""

import copy
import os
from collections.abc import Callable, Mapping
from ipaddress import ip_address
from typing import Any, override

import click

from ..errors import ConfigError
from ..policy import Placement
from ..proxy.config import DEFAULT_IDLE_TIMEOUT_SECONDS, ProxyConfig
from ..proxy.forward_proxy import find_forward_proxy
from ..proxy.logs import LogFormat, configure_logging, logger
from ..proxy.recorder import Recorder
from ..proxy.server import open_listeners
from ..proxy.upstream import Upstream
from ..proxy.validation import RequestValidator
from ..proxy.workers import run_workers
from .flags import add_middleware_flags, get_single_value, load_settings_from_flags

_MAX_TIMEOUT_SECONDS = 365 * 86_400


class _EnvironmentOption(click.Option):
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


def add_proxy_flags[Command: Callable[..., None]](command: Command) -> Command:
    """Add the flags that `build_proxy_config` reads to `command`."""
    options = [
        click.option(
            "--upstream",
            multiple=True,
            callback=get_single_value,
            metavar="URL",
            help="The backend's URL, with or without /v1. Required, here or as "
            "DEVROLE_UPSTREAM or in the config file.",
        ),
        click.option(
            "--timeout",
            cls=_EnvironmentOption,
            default=DEFAULT_IDLE_TIMEOUT_SECONDS,
            metavar="SECONDS",
            help="The idle timeout for the upstream, and for clients during shutdown.",
        ),
        click.option(
            "--dry-run/--no-dry-run",
            default=None,
            help="Log and count each rewrite, but forward the original request.",
        ),
        click.option(
            "--verbose/--no-verbose",
            cls=_EnvironmentOption,
            help="Log accepted requests as well as rejected ones.",
        ),
        click.option(
            "--log-format",
            cls=_EnvironmentOption,
            type=click.Choice(LogFormat, case_sensitive=False),
            default=LogFormat.TEXT.value,
            help="json writes one object per line.",
        ),
        click.option(
            "--record",
            cls=_EnvironmentOption,
            metavar="DIR",
            help="Save rejected requests in DIR, for `devrole explain`.",
        ),
        add_middleware_flags,
        click.option(
            "--paths",
            multiple=True,
            metavar="SUFFIX=API",
            help="Add a route, or remove one with =off. Repeatable.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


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
    settings = load_settings_from_flags(
        flags,
        {"upstream": flags["upstream"], "dry_run": flags["dry_run"]},
        default_placement=default_placement,
    )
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
    find_forward_proxy(upstream.origin)  # fails here instead of in each worker
    return ProxyConfig(
        settings=settings,
        upstream=upstream,
        idle_timeout_seconds=min(timeout_seconds, _MAX_TIMEOUT_SECONDS),
        is_verbose=flags["verbose"],
        log_format=flags["log_format"],
        recorder=Recorder(flags["record"]) if flags["record"] else None,
    )


@click.command(short_help="Run a rewriting proxy in front of a backend.")
@click.option(
    "--host",
    cls=_EnvironmentOption,
    default="127.0.0.1",
    metavar="ADDRESS",
    help="The address to listen on.",
)
@click.option(
    "--port",
    cls=_EnvironmentOption,
    default=8787,
    type=click.IntRange(1, 65535),
    metavar="N",
    help="The port to listen on.",
)
@click.option(
    "--allow-host",
    cls=_EnvironmentOption,
    multiple=True,
    metavar="NAME",
    help="Another Host header to accept, or '*'. Repeatable.",
)
@click.option(
    "--workers",
    cls=_EnvironmentOption,
    default=1,
    type=click.IntRange(1),
    metavar="N",
    help="The number of worker processes.",
)
@add_proxy_flags
def serve(
    *, host: str, port: int, allow_host: tuple[str, ...], workers: int, **flags: Any
) -> None:
    """Run a streaming proxy that rewrites requests for a backend.

    The proxy probes llama.cpp, Ollama, vLLM and SGLang for each model's policy. For
    other backends it uses the URL and the model's name, and learns from rejections.

    Each flag has an environment variable: --log-format reads DEVROLE_LOG_FORMAT.

    \b
    Example:
      devrole serve --upstream http://localhost:8080
    """
    config = build_proxy_config(flags)
    sockets = open_listeners(host, port)
    addresses = [ip_address(listener.getsockname()[0]) for listener in sockets]
    if not allow_host and not all(address.is_loopback for address in addresses):
        allow_host = ("*",)
    config = copy.replace(config, validator=RequestValidator((host, *allow_host)))

    configure_logging(log_format=config.log_format)
    url_host = f"[{host}]" if ":" in host else host
    upstream_url = config.upstream.base_url
    logger.info("Relaying http://%s:%d/v1 to %s", url_host, port, upstream_url)
    if config.settings.dry_run:
        logger.info("Dry run: every request is forwarded unchanged")
    for line in config.settings.describe_final_policies():
        logger.info("%s", line)
    run_workers(config, sockets, workers)
