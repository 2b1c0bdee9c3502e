"""`devrole serve`."""

import copy
from ipaddress import ip_address
from typing import Any

import click

from ..proxy.logs import configure_logging, logger
from ..proxy.server import open_listeners
from ..proxy.validation import RequestValidator
from ..proxy.workers import run_workers
from .flags import EnvironmentOption, add_proxy_flags, build_proxy_config


@add_proxy_flags
@click.command(short_help="Run a rewriting proxy in front of a backend.")
@click.option(
    "--host",
    cls=EnvironmentOption,
    default="127.0.0.1",
    metavar="ADDRESS",
    help="The address to listen on.",
)
@click.option(
    "--port",
    cls=EnvironmentOption,
    default=8787,
    type=click.IntRange(1, 65535),
    metavar="N",
    help="The port to listen on.",
)
@click.option(
    "--allow-host",
    cls=EnvironmentOption,
    multiple=True,
    metavar="NAME",
    help="Another Host header to accept, or '*'. Repeatable.",
)
@click.option(
    "--workers",
    cls=EnvironmentOption,
    default=1,
    type=click.IntRange(1),
    metavar="N",
    help="The number of worker processes.",
)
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
