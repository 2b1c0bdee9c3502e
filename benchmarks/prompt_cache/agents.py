"""Count the prompt tokens that the cache settings of `devrole launch` save.

The real Codex and Claude Code each run a session of 20 requests against scripted
responses, which all have reasoning. Claude Code loads two tools on demand, if it can.
The recorded requests are replayed through `devrole launch`, and a real server renders
them for Qwen3.6. The cache holds the previous prompt.

  neither  with --no-preserve-reasoning and ENABLE_TOOL_SEARCH=true
  tools    with --no-preserve-reasoning, so that only tools are preloaded
  default  with both settings

The exit status is 1 if `default` exceeds another column, has a request that is rejected
or loses text, or recomputes tokens on a server that can keep old reasoning.
"""

import argparse
import json
import sys
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.agents import UserAccount, build_launch_command, build_task_arguments
from tests.support.conversations import PATHS
from tests.support.scripted_server import (
    NamedCall,
    Rendering,
    ShellCall,
    run_scripted_server,
)

from .conversations import CLIENTS, TextGenerator
from .measurement import TOLERANCE, replay_session
from .relay import run_relay
from .servers import SERVERS, Family, open_llama_renderer

FAMILY = Family("qwen3_6", ollama_renderer="qwen3.5")
AGENT_SERVERS = SERVERS | {
    "llama.cpp-old": partial(open_llama_renderer, build="llama-old")
}
ROW_FORMAT = "{:13} {:6} {:>9} {:>9} {:>9} {:>11}  {}"
COLUMNS = ("neither", "tools", "default")

_TASK_COUNT = 4
_CALLS_PER_TASK = 4
_DEFERRED_TOOL_BY_TASK = {1: "WebFetch", 2: "NotebookEdit"}
_MODEL_FLAGS = ("--model", "m", "--context-size", "131072")
# Stands in for the agent: posts each line of a file to the proxy that it is given.
_REPLAY_SCRIPT = """
import os, re, sys
from urllib.request import Request, urlopen

key = os.environ.get("DEVROLE_PROXY_KEY") or os.environ["ANTHROPIC_AUTH_TOKEN"]
url = os.environ.get("ANTHROPIC_BASE_URL")
url = url or re.search(r"http://[0-9.:]+", " ".join(sys.argv))[0]
headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
for body in open(sys.argv[-1], "rb"):
    urlopen(Request(url + sys.argv[-2], body, headers)).read()
"""


class AcceptingRenderer:
    """Accepts every request, so that a session is recorded without a server."""

    def render_request(self, path, body):
        return Rendering("accepted", len(json.dumps(body)) // 4)


@contextmanager
def create_user():
    with TemporaryDirectory() as root:
        yield UserAccount(Path(root))


@cache
def record_session(agent_name, *, has_tool_search):
    """Run the real agent, and return its requests with an output limit of one token."""
    generator = TextGenerator(seed=1)
    variables = {"ENABLE_TOOL_SEARCH": "true"} if has_tool_search else {}
    flags = [*_MODEL_FLAGS, "--policy", "off"]
    with (
        create_user() as user,
        run_scripted_server(AcceptingRenderer(), is_opaque=True) as server,
    ):
        server.reasoning = generator.generate_text(600)
        for task_index in range(_TASK_COUNT):
            calls = []
            for call_index in range(_CALLS_PER_TASK):
                path = user.project / f"notes_{task_index}_{call_index}.txt"
                path.write_text(generator.generate_text(1200))
                calls.append(ShellCall(f"cat {path.name}"))
            if has_tool_search and task_index in _DEFERRED_TOOL_BY_TASK:
                query = f"select:{_DEFERRED_TOOL_BY_TASK[task_index]}"
                calls[0] = NamedCall("ToolSearch", {"query": query, "max_results": 1})
            server.script.extend([call] for call in calls)
            task = generator.generate_marked_text("user", 150)
            arguments = build_task_arguments(
                agent_name, task, should_resume=task_index > 0
            )
            command = build_launch_command(
                agent_name, server.url, arguments, flags=flags
            )
            user.run_command(command, **variables)
    limit_field = "max_output_tokens" if agent_name == "codex" else "max_tokens"
    requests = [
        exchange.body | {"stream": False, limit_field: 1}
        for exchange in server.exchanges
        if exchange.shell_tool_name
    ]
    assert len(requests) == _TASK_COUNT * (_CALLS_PER_TASK + 1)
    return requests


def forward_requests(agent_name, requests, relay, flags):
    """Return `requests` as `devrole launch` with `flags` sends them to `relay`."""
    with create_user() as user:
        executable = user.root / "bin" / agent_name
        executable.unlink()
        executable.write_text(f"#!{sys.executable} -IS\n{_REPLAY_SCRIPT}")
        executable.chmod(0o755)
        requests_path = user.root / "requests.jsonl"
        requests_path.write_text("\n".join(json.dumps(body) for body in requests))
        arguments = [PATHS[CLIENTS[agent_name].api], requests_path]
        flags = [*_MODEL_FLAGS, *flags]
        user.run_command(
            build_launch_command(agent_name, relay.url, arguments, flags=flags)
        )
    return [json.loads(relay.bodies.get_nowait()) for _ in requests]


def measure_agent(agent_name, renderer, relay):
    """Return the Replay of each column."""
    render_request = cache(partial(renderer.render_request, CLIENTS[agent_name].api))

    @cache
    def replay_requests(has_tool_search, *flags):
        requests = record_session(agent_name, has_tool_search=has_tool_search)
        requests = forward_requests(agent_name, requests, relay, flags)
        return replay_session(requests, render_request)

    has_tool_search = agent_name == "claude"
    return {
        "neither": replay_requests(has_tool_search, "--no-preserve-reasoning"),
        "tools": replay_requests(False, "--no-preserve-reasoning"),
        "default": replay_requests(False),
    }


def find_failure(server_name, replays):
    """Return why the `default` replay misses its goal, or "" if it meets it."""
    default = replays["default"]
    if default.error:
        return f"{default.error}: {default.detail}"
    token_count = default.count_uncached_tokens()
    for column, replay in replays.items():
        if not replay.error and token_count > replay.count_uncached_tokens():
            return f"default exceeds {column}"
    last_size = len(default.prompts[-1].tokens)
    if server_name != "ollama" and token_count > last_size * (1 + TOLERANCE):
        return "default recomputes tokens"
    return ""


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--servers", nargs="+", choices=AGENT_SERVERS, default=list(SERVERS)
    )
    arguments = parser.parse_args()
    headings = ("server", "agent", *COLUMNS, "last prompt", "")
    print(ROW_FORMAT.format(*headings).rstrip(), flush=True)
    failure_count = 0
    for server_name in arguments.servers:
        with (
            AGENT_SERVERS[server_name](FAMILY) as renderer,
            run_relay(renderer.server.url) as relay,
        ):
            for agent_name in CLIENTS:
                replays = measure_agent(agent_name, renderer, relay)
                failure = find_failure(server_name, replays)
                failure_count += bool(failure)
                counts = [replays[column].format_count() for column in COLUMNS]
                prompts = replays["default"].prompts
                last_size = f"{len(prompts[-1].tokens):,}" if prompts else ""
                row = (server_name, agent_name, *counts, last_size, failure)
                print(ROW_FORMAT.format(*row).rstrip(), flush=True)
    if failure_count:
        sys.exit(f"{failure_count} rows failed")


if __name__ == "__main__":
    main()
