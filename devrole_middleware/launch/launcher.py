"""Runs an agent as a child process, with a proxy that lasts as long as it does.

The agent owns the terminal and the signals. It stays in the launcher's process group,
so a shell treats both as one job.
"""

import asyncio
import copy
import os
import secrets
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from tempfile import NamedTemporaryFile
from typing import NamedTuple, NoReturn
from urllib.request import getproxies_environment

from ..errors import ConfigError
from ..proxy.config import ProxyConfig
from ..proxy.diagnostics import Diagnostics
from ..proxy.metrics import RequestCounts
from ..proxy.server import open_listeners, open_proxy
from .agents import Agent, AgentCommand, Endpoint, PrivateArgument
from .models import Model

_HOST = "127.0.0.1"


class LaunchResult(NamedTuple):
    """`exit_status` is negative if a signal terminated the agent."""

    exit_status: int
    counts: RequestCounts
    diagnostics: Diagnostics


def find_executable(agent: Agent) -> str:
    """Return the path of `agent` on PATH, or raise ConfigError."""
    path = shutil.which(agent.name)
    if path:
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
        prefetch = asyncio.create_task(proxy.prefetch_policy(model.name, agent.api))
        try:
            exit_status = await _run_command(executable, command)
        finally:
            prefetch.cancel()
    return LaunchResult(exit_status, proxy.get_counts(), proxy.diagnostics)


def build_added_variables(command: AgentCommand) -> dict[str, str]:
    """Return the variables of `command`, and those that bypass a forward proxy.

    Claude Code applies HTTPS_PROXY to http URLs too, and may read it from its settings.
    """
    exempt_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if not exempt_hosts:
        exempt_hosts = _HOST
    elif exempt_hosts != "*":
        exempt_hosts += f",{_HOST}"
    variables = {**command.environment, "NO_PROXY": exempt_hosts}
    # The lower-case name takes precedence, so it would hide a NO_PROXY in the settings.
    if getproxies_environment():
        variables["no_proxy"] = exempt_hosts
    return variables


def exit_with_status(status: int) -> NoReturn:
    """Exit with `status`. A negative one is the number of a signal, negated."""
    if status >= 0:
        sys.exit(status)
    # A shell script stops at Ctrl-C only if its command was terminated by the signal.
    if -status in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(128 - status)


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
            return await _run_child_process(arguments, environment)
        except OSError as error:
            raise ConfigError(f"cannot run {executable}: {error.strerror}") from None


async def _run_child_process(
    arguments: list[str], environment: Mapping[str, str]
) -> int:
    """Run the executable `arguments[0]`, and forward signals to it until it exits.

    SIGINT is ignored afterwards, because the caller is expected to exit.

    Returns:
        The exit status, or the negated number of the signal that terminated it.
    """
    loop = asyncio.get_running_loop()
    keyboard_signals = {signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP}
    other_signals = {signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
    # The child inherits an ignored signal, as under nohup, only if it gets no handler.
    handled_signals = [
        signal_number
        for signal_number in keyboard_signals | other_signals
        if signal.getsignal(signal_number) != signal.SIG_IGN
    ]

    def forward_signal(signal_number: int) -> None:
        # The terminal has already signalled the whole foreground process group, and
        # most agents exit on a second Ctrl-C.
        if signal_number not in keyboard_signals or not _is_in_foreground():
            _send_signal(pid, signal_number)

    for signal_number in handled_signals:
        loop.add_signal_handler(signal_number, forward_signal, signal_number)
    try:
        pid = os.posix_spawn(
            arguments[0],
            arguments,
            environment,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these.
        )
        return await _wait_for_exit(pid)
    finally:
        for signal_number in handled_signals:
            loop.remove_signal_handler(signal_number)
        # One Ctrl-C too many must not replace the child's exit status.
        signal.signal(signal.SIGINT, signal.SIG_IGN)


async def _wait_for_exit(pid: int) -> int:
    while True:
        _, wait_status = await asyncio.to_thread(os.waitpid, pid, os.WUNTRACED)
        if not os.WIFSTOPPED(wait_status):
            return os.waitstatus_to_exitcode(wait_status)
        # The shell takes the terminal back only when its own child stops.
        signal.raise_signal(signal.SIGSTOP)
        _send_signal(pid, signal.SIGCONT)


def _send_signal(pid: int, signal_number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal_number)


def _is_in_foreground() -> bool:
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:  # There is no controlling terminal.
        return False
