"""Count the prompt tokens that a prefix cache cannot serve in an agent's session.

Each session is rendered by a real server: directly, through `devrole serve` with its
default placement, and through it with `inline`, as `devrole launch` runs it. The cache
holds the previous prompt. The goal for `inline` is the sum of three columns:

  baseline  the count for the same session without late instructions
  own       the tokens that the instructions add to the last prompt
  repeated  their tokens inside spans that the baseline recomputes too

The exit status is 1 if `inline` exceeds its goal by more than 1% or exceeds the direct
count, or if a request through the proxy is rejected or loses text.
"""

import argparse
import sys
from functools import cache
from itertools import product
from pathlib import Path

import httpx

from tests.support.conversations import PATHS
from tests.support.processes import run_proxy

from .conversations import (
    CLIENTS,
    generate_steps,
    remove_instructions,
)
from .measurement import Cell, replay_session
from .relay import run_relay
from .servers import FAMILIES, SERVERS, RejectedError

ROW_FORMAT = "{:9} {:8} {:6} {:>10} {:>10} {:>10} {:>10} {:>6} {:>8} {:>7}  {}"
HEADINGS = ("server", "model", "client", *Cell._fields, "own", "repeated", "excess")


def measure_cells(server_name, family, arguments):
    """Yield each client's name and Cell for `family` on the server `server_name`."""
    system_prompt, steps = generate_steps(
        arguments.turns,
        seed=arguments.seed,
        has_reasoning=family.has_reasoning,
        has_call_text=family.has_call_text,
    )
    with (
        SERVERS[server_name](family) as renderer,
        run_relay(renderer.server.url) as relay,
        run_proxy(relay.url) as default_proxy,
        run_proxy(relay.url, "--policy", "inline") as inline_proxy,
        httpx.Client(headers={"content-type": "application/json"}, timeout=300) as http,
    ):
        render_request = cache(renderer.render_request)

        def replay_steps(client, steps, proxy=None):
            def send_request(body):
                if proxy:
                    response = http.post(proxy.url + PATHS[client.api], content=body)
                    if response.is_error:
                        raise RejectedError(response.text)
                    body = relay.bodies.get_nowait()
                return render_request(client.api, body)

            requests = client.build_session("m", system_prompt, steps)
            return replay_session(requests, send_request)

        for client_name in arguments.clients:
            client = CLIENTS[client_name]
            cell = Cell(
                direct=replay_steps(client, steps),
                default=replay_steps(client, steps, default_proxy),
                inline=replay_steps(client, steps, inline_proxy),
                baseline=replay_steps(client, remove_instructions(steps), inline_proxy),
            )
            if cell.list_failures():
                print(inline_proxy.log[:2000], file=sys.stderr)
            yield client_name, cell


def format_row(labels, cell):
    goal_columns = ["", "", ""]
    if cell.is_measured:
        goal_columns = [f"{count:,}" for count in cell.count_instruction_tokens()]
        goal_columns.append(f"{cell.compute_excess():+.1%}")
    counts = [replay.format_count() for replay in cell]
    failures = "; ".join(cell.list_failures())
    return ROW_FORMAT.format(*labels, *counts, *goal_columns, failures).rstrip()


def write_prompts(cell, output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, replay in cell._asdict().items():
        for index, prompt in enumerate(replay.prompts):
            (output_directory / f"{name}-{index:02}.txt").write_text(prompt.text)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, choices in (
        ("--servers", SERVERS),
        ("--families", FAMILIES),
        ("--clients", CLIENTS),
    ):
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--turns", type=int, default=30, help="requests per session")
    parser.add_argument("--seed", type=int, default=1, help="selects the texts")
    parser.add_argument("--output-directory", type=Path, help="saves each prompt")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    print(ROW_FORMAT.format(*HEADINGS, "").rstrip(), flush=True)
    failure_count = 0
    for server_name, family_name in product(arguments.servers, arguments.families):
        cells = measure_cells(server_name, FAMILIES[family_name], arguments)
        for client_name, cell in cells:
            labels = (server_name, family_name, client_name)
            print(format_row(labels, cell), flush=True)
            failure_count += bool(cell.list_failures())
            if arguments.output_directory:
                write_prompts(cell, arguments.output_directory / "-".join(labels))
    if failure_count:
        sys.exit(f"{failure_count} cells failed")


if __name__ == "__main__":
    main()
