"""Runs an agent with a proxy that lasts as long as the agent does."""

import copy
import os
import secrets
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from tempfile import NamedTemporaryFile
from typing import NamedTuple
from urllib.request import getproxies_environment

from ..errors import ConfigError
from ..proxy.config import ProxyConfig
from ..proxy.metrics import RequestCounts
from ..proxy.server import open_listeners, open_proxy
from .agents.base import Agent, AgentCommand, Endpoint, PrivateArgument
from .models import Model
from .process import run_child_process

_HOST = "127.0.0.1"


class LaunchResult(NamedTuple):
    """`exit_status` is negative if a signal terminated the agent."""

    exit_status: int
    counts: RequestCounts


def find_executable(agent: Agent) -> str:
    """Return the path of `agent` on PATH, or raise ConfigError."""
    if path := shutil.which(agent.name):
        return path
    raise ConfigError(
        f"{agent.name} is not on PATH. Install it with: "
        f"npm install -g {agent.npm_package}"
    )


async def launch_agent(
    agent: Agent, arguments: Sequence[str], model: Model, config: ProxyConfig
) -> LaunchResult:
    """Run `agent` with the user's `arguments`, through a proxy on a free port."""
    executable = find_executable(agent)
    # The proxy adds the upstream's key, so other local users must not reach it.
    proxy_key = secrets.token_hex()
    sockets = open_listeners(_HOST, 0)
    base_url = f"http://{_HOST}:{sockets[0].getsockname()[1]}"
    config = copy.replace(config, client_api_key=proxy_key)
    async with open_proxy(config, sockets) as proxy:
        command = agent.build_command(Endpoint(base_url, proxy_key, model), arguments)
        exit_status = await _run_command(executable, command)
    return LaunchResult(exit_status, proxy.get_counts())


def build_added_variables(command: AgentCommand) -> dict[str, str]:
    """Return the variables of `command`, and those that bypass a forward proxy.

    Claude Code applies HTTPS_PROXY to http URLs too, and may read it from its settings.
    """
    exempt_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt_hosts != "*":
        exempt_hosts = f"{exempt_hosts},{_HOST}" if exempt_hosts else _HOST
    variables = {**command.environment, "NO_PROXY": exempt_hosts}
    # The lower-case name takes precedence, so it would hide a NO_PROXY in the settings.
    if getproxies_environment():
        variables["no_proxy"] = exempt_hosts
    return variables


async def _run_command(executable: str, command: AgentCommand) -> int:
    environment = os.environ | build_added_variables(command)
    # The commands that the model runs can read the agent's environment.
    environment.pop("DEVROLE_API_KEY", None)
    environment.pop("DEVROLE_UPSTREAM", None)  # Its query may contain a key.
    with ExitStack() as stack:
        arguments = [executable]
        for argument in command.arguments:
            if isinstance(argument, PrivateArgument):
                file = stack.enter_context(NamedTemporaryFile(prefix="devrole-"))
                file.write(argument.encode())
                file.flush()
                arguments.append(file.name)
            else:
                arguments.append(argument)
        try:
            return await run_child_process(arguments, environment)
        except OSError as error:
            raise ConfigError(f"cannot run {executable}: {error.strerror}") from None
