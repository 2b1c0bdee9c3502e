"""`devrole launch`."""

import asyncio
import copy
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import click

from ..errors import ConfigError
from ..launch.agents import AGENTS, Agent, Endpoint, list_codex_mcp_servers
from ..launch.launcher import (
    LaunchResult,
    build_added_variables,
    exit_with_status,
    find_executable,
    launch_agent,
)
from ..launch.models import Model, discover_model
from ..launch.prompt_cache import (
    PRESERVE_REASONING_ARGUMENTS,
    has_large_context,
    probe_reasoning_switch,
    should_preload_tools,
)
from ..launch.upstream_client import UpstreamClient
from ..proxy.client import open_client_session
from ..proxy.config import ProxyConfig
from ..proxy.diagnostics import format_ignored_tools, format_mcp_server
from ..proxy.logs import configure_logging, logger
from ..proxy.metrics import RequestCounts
from .flags import add_proxy_flags, build_proxy_config
from .terminal import escape_control_characters, format_single_line

# The instructions and tools of Codex or Claude Code take about 10,000 tokens.
_MIN_USEFUL_CONTEXT_SIZE = 16_384
_PROGRESS_DELAY_SECONDS = 2
_MAX_REASON_LENGTH = 300
_SERVE_URL = "http://127.0.0.1:8787"


@add_proxy_flags
@click.command(short_help="Run a coding agent against a backend.")
@click.argument("agent_name", type=click.Choice(list(AGENTS)))
@click.argument("arguments", nargs=-1, metavar="[-- AGENT ARGUMENTS]")
@click.option(
    "--model",
    "model_name",
    metavar="NAME",
    help="The model. Required if the upstream has more than one.",
)
@click.option(
    "--context-size",
    type=click.IntRange(1, 1 << 31),
    metavar="TOKENS",
    help="The context size, in place of the one that the upstream reports.",
)
@click.option(
    "--web-search/--no-web-search",
    "supports_web_search",
    default=None,
    show_default="detected",
    help="The upstream runs the hosted web search tool of Codex or Claude Code.",
)
@click.option(
    "--preserve-reasoning/--no-preserve-reasoning",
    "should_preserve_reasoning",
    default=None,
    show_default="on if the context is large",
    help="Have the chat template keep old reasoning, which keeps the prompt cache.",
)
@click.option(
    "--log-file",
    "log_path",
    metavar="FILE",
    help="Append the proxy's log to FILE instead of a new temporary file.",
)
@click.option(
    "--print",
    "should_print",
    is_flag=True,
    help="Print the agent's environment and arguments instead of running it.",
)
def launch(
    *,
    agent_name: str,
    arguments: tuple[str, ...],
    model_name: str | None,
    context_size: int | None,
    supports_web_search: bool | None,
    should_preserve_reasoning: bool | None,
    log_path: str | None,
    should_print: bool,
    **flags: Any,
) -> None:
    """Run a coding agent against a backend, through a proxy on a free loopback port.

    The agent's config files are not edited, and their other settings still apply.
    The placement defaults to inline. DEVROLE_API_KEY is the upstream's key.

    \b
    Examples:
      devrole launch codex --upstream http://localhost:8080
      devrole launch claude --upstream localhost:11434 --model qwen3.8 -- --continue
    """
    if sys.platform == "win32":
        raise ConfigError(
            "launch needs POSIX job control. Run it in WSL, or use `devrole serve`."
        )
    agent = AGENTS[agent_name]
    config = _build_config(flags)
    if not should_print:
        find_executable(agent)  # Fail before the upstream loads a model.
    model = asyncio.run(_resolve_model(config, model_name, context_size))
    if supports_web_search is not None:
        model = copy.replace(model, supports_web_search=supports_web_search)
    elif config.settings.dry_run:  # The agent's requests must stay as they are.
        model = copy.replace(model, supports_web_search=True)
    elif agent.uses_hosted_search and not model.supports_web_search:
        _print_message(
            "Web search is off by default. If this upstream runs it, pass --web-search."
        )
    if agent.name == "codex" and model.ignores_namespace_tools:
        _warn_about_namespace_tools(config)
    if should_preload_tools(model) and not config.settings.dry_run:
        model = copy.replace(model, should_preload_tools=True)
    if should_print:
        click.echo(_format_shell_command(agent, arguments, model, config))
        return

    if should_preserve_reasoning is None:
        should_preserve_reasoning = config.settings.fit and has_large_context(model)
    if should_preserve_reasoning and not config.settings.dry_run:
        config = asyncio.run(_enable_reasoning_switch(config, model))

    log_path = log_path or _create_log_file(agent)
    _start_logging(config, log_path)
    message = f"Running {agent.name} on {_describe_model(model, config)}"
    logger.info("%s", message)
    _print_message(f"{message}. Log: {log_path}")
    if config.settings.dry_run:
        _print_message("Dry run: every request is forwarded unchanged")
    result = asyncio.run(launch_agent(agent, arguments, model, config))
    with suppress(OSError):  # The terminal is gone after SIGHUP.
        _print_problems(result, config)
        _print_message(f"{_format_counts(result.counts)}. Log: {log_path}")
    exit_with_status(result.exit_status)


def _build_config(flags: dict[str, Any]) -> ProxyConfig:
    config = build_proxy_config(flags, default_placement="inline")
    # The empty key removes the agent's credentials without adding any.
    api_key = config.settings.upstream_api_key or ""
    if not isinstance(api_key, str):
        raise ConfigError("launch takes one upstream_api_key, not a table")
    if not (api_key.isascii() and api_key.isprintable()):
        raise ConfigError(
            "DEVROLE_API_KEY must contain only printable ASCII characters"
        )
    return copy.replace(config, upstream_api_key=api_key)


async def _resolve_model(
    config: ProxyConfig, name: str | None, context_size: int | None
) -> Model:
    asyncio.get_running_loop().call_later(
        _PROGRESS_DELAY_SECONDS,
        _print_message,
        "Waiting for the upstream, which may be loading the model",
    )
    async with open_client_session(config.upstream) as session:
        client = UpstreamClient(session, config.upstream, config.upstream_api_key or "")
        model = await discover_model(client, name, warn=_print_warning)
    if context_size:
        return copy.replace(model, context_size=context_size)
    if model.context_size is None:
        _print_warning(
            "the upstream reports no context size, so the agent will assume its own "
            "default. Set it with --context-size."
        )
    elif model.context_size < _MIN_USEFUL_CONTEXT_SIZE:
        _print_warning(
            f"a context of {model.context_size:,} tokens is too small for most agents. "
            "Raise it in the server: -c for llama.cpp, OLLAMA_CONTEXT_LENGTH for "
            "Ollama, --max-model-len for vLLM."
        )
    return model


async def _enable_reasoning_switch(config: ProxyConfig, model: Model) -> ProxyConfig:
    """Return `config` with the template's switch for old reasoning, if it has one."""
    async with open_client_session(config.upstream) as session:
        client = UpstreamClient(session, config.upstream, config.upstream_api_key or "")
        if not await probe_reasoning_switch(client, model):
            return config
    _print_message(
        "Old reasoning stays in the prompt, to keep the prompt cache. "
        "To leave that to the server, pass --no-preserve-reasoning."
    )
    return copy.replace(config, template_arguments=PRESERVE_REASONING_ARGUMENTS)


def _warn_about_namespace_tools(config: ProxyConfig) -> None:
    """Warn before Codex owns the terminal. Only its requests show the exact list."""
    if not config.should_flatten_tools:
        labels = [format_mcp_server(name) for name in list_codex_mcp_servers()]
        labels += ["subagents", "goals", "questions to the user"]
        _print_warning(
            "the model will not see these tools on this upstream: "
            f"{', '.join(labels)}. To use them, pass --flatten-tools."
        )


def _format_shell_command(
    agent: Agent, arguments: Sequence[str], model: Model, config: ProxyConfig
) -> str:
    """Return a shell command that runs `agent` against `devrole serve`."""
    command = agent.build_command(Endpoint(_SERVE_URL, "dummy", model), arguments)
    serve_flags = ["--upstream", config.upstream.base_url, "--policy", "inline"]
    if config.settings.dry_run:
        serve_flags.append("--dry-run")
    if config.should_flatten_tools:
        serve_flags.append("--flatten-tools")
    lines = [
        f"{name}={shlex.quote(value)}"
        for name, value in build_added_variables(command).items()
    ]
    lines.append(shlex.join([agent.name, *command.arguments]))
    return escape_control_characters(
        f"# Needs: devrole serve {shlex.join(serve_flags)}\n" + " \\\n".join(lines)
    )


def _create_log_file(agent: Agent) -> str:
    descriptor, path = tempfile.mkstemp(prefix=f"devrole-{agent.name}-", suffix=".log")
    os.close(descriptor)
    return path


def _start_logging(config: ProxyConfig, log_path: str) -> None:
    try:
        configure_logging(log_format=config.log_format, path=log_path)
    except OSError as error:
        raise ConfigError(f"cannot write to {log_path}: {error.strerror}") from None
    for line in config.settings.describe_final_policies():
        logger.info("%s", line)


def _describe_model(model: Model, config: ProxyConfig) -> str:
    description = f"{model.name} at {config.upstream.base_url}"
    if model.context_size:
        description += f", with a context of {model.context_size:,} tokens"
    return description


def _print_problems(result: LaunchResult, config: ProxyConfig) -> None:
    if result.diagnostics.ignored_tools:
        tools = format_ignored_tools(result.diagnostics.ignored_tools)
        _print_message(f"The model did not see these tools: {tools}.")
    rejection = result.diagnostics.get_most_frequent_rejection()
    if rejection:
        (status, message), count = rejection
        if config.upstream_api_key:
            message = message.replace(config.upstream_api_key, "(key)")
        _print_message(
            f"Most frequent rejection ({count} of {result.counts.rejected_count}): "
            f"HTTP {status}: {format_single_line(message, _MAX_REASON_LENGTH)}"
        )


def _format_counts(counts: RequestCounts) -> str:
    return (
        f"Requests: {counts.request_count}, rewritten: {counts.rewritten_count}, "
        f"rejected: {counts.rejected_count}, "
        f"upstream failures: {counts.upstream_failure_count}"
    )


def _print_warning(message: str) -> None:
    _print_message(f"Warning: {message}")


def _print_message(message: str) -> None:
    click.echo(escape_control_characters(f"devrole: {message}"), err=True)
