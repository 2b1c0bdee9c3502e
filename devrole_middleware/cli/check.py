"""`devrole check`."""

import asyncio
import shlex
import sys
from dataclasses import asdict

import click
from msgspec import json

from ..apis import DIALECTS
from ..checking.acceptance import UNKNOWN, CheckResults, Section, Verdict, run_checks
from ..checking.client import CheckError, ProviderClient, find_key_variable
from ..fitting.backend import ProbeError
from ..fitting.learning.advice import format_config_entry, format_policy_flags
from ..policy import FEATURES_BY_REPAIR, Policy, RepairName
from ..proxy.client import open_client_session
from ..proxy.upstream import Upstream
from .terminal import CommandError, escape_control_characters, format_single_line

_TITLE_BY_SECTION = {
    "tests": "Developer role",
    "shapes": "Role sequences "
    "(S system, D developer, U user, A assistant, C tool call, T result)",
}
_TOOL_REPAIR_NAMES: tuple[RepairName, ...] = (
    *("tool-schemas", "tool-choice", "tool-declarations"),
    *("attachments", "hosted-calls"),
)


@click.command(short_help="Test whether a provider supports the developer role.")
@click.argument("url")
@click.option("--model", required=True, help="The model to test.")
@click.option(
    "--api",
    type=click.Choice(list(DIALECTS)),
    default="chat",
    show_default=True,
    help="The API to test.",
)
@click.option(
    "--trials",
    "trial_count",
    default=3,
    show_default=True,
    type=click.IntRange(1),
    help="Requests for each instruction-following test.",
)
@click.option(
    "--max-tokens",
    default=512,
    show_default=True,
    type=click.IntRange(16),
    help="The output limit of each request, reasoning included.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def check(
    *, url: str, model: str, api: str, trial_count: int, max_tokens: int, as_json: bool
) -> None:
    """Test whether the provider at URL supports developer and late system messages.

    The model answers about 60 to 200 short requests. The key comes from
    DEVROLE_API_KEY. OPENAI_API_KEY and ANTHROPIC_API_KEY are sent only to their vendor
    or to this machine.

    Exit status: 0 if nothing failed, 1 if something did, 2 if there is no verdict
    (such as with an invalid key or no network).
    """
    upstream = Upstream(url)
    dialect = DIALECTS[api]
    variable_name = find_key_variable(upstream, dialect)
    key_description = f"the key in {variable_name}" if variable_name else "no key"
    click.echo(f"Checking {upstream.base_url} with {key_description}", err=True)

    async def check_provider() -> CheckResults:
        async with open_client_session(upstream) as session:
            return await run_checks(
                ProviderClient(session, upstream, dialect, model),
                trial_count=trial_count,
                max_tokens=max_tokens,
                on_verdict=_VerdictPrinter(use_stderr=as_json).print_verdict,
            )

    try:
        results = asyncio.run(check_provider())
    except (CheckError, ProbeError) as error:
        if as_json:
            _print_json({"passed": None, "error": str(error)})
        message = format_single_line(str(error), 400)
        raise CommandError(f"no verdict: {message}") from None
    if as_json:
        target = {"url": upstream.base_url, "model": model, "api": api}
        _print_json(target | _convert_results(results, model))
    else:
        _print_tool_repairs(results.policy)
        _print_recommendation(results, upstream, model)
    sys.exit(0 if results.passed else 1)


class _VerdictPrinter:
    """Prints each verdict as a row, under the title of its section."""

    def __init__(self, *, use_stderr: bool) -> None:
        self._use_stderr = use_stderr
        self._section: Section | None = None

    def print_verdict(self, section: Section, name: str, verdict: Verdict) -> None:
        if section != self._section:
            self._section = section
            title = _TITLE_BY_SECTION[section]
            click.secho(f"\n{title}", bold=True, err=self._use_stderr)
        if verdict.verdict == UNKNOWN:
            color = "yellow"
        elif verdict.is_failure:
            color = "red"
        else:
            color = "green"
        label = click.style(verdict.verdict, fg=color)
        padding = " " * (18 - len(verdict.verdict))
        detail = format_single_line(verdict.detail, 160)
        row = f"  {name:12}{label}{padding}{detail}"
        click.echo(row.rstrip(), err=self._use_stderr)


def _convert_results(results: CheckResults, model: str) -> dict[str, object]:
    """Return the fields of `results` as `--json` prints them."""
    policy_fields = asdict(results.policy)
    for name, value in policy_fields.items():
        if isinstance(value, frozenset):
            policy_fields[name] = sorted(value)
    return results._asdict() | {
        "tests": {name: verdict._asdict() for name, verdict in results.tests.items()},
        "shapes": {name: verdict._asdict() for name, verdict in results.shapes.items()},
        "policy": policy_fields,
        "config_entry": format_config_entry(model, results.policy),
    }


def _print_json(value: object) -> None:
    click.echo(escape_control_characters(json.format(json.encode(value).decode())))


def _print_tool_repairs(policy: Policy) -> None:
    """Print whether `policy` has each repair of tools, and for which features."""
    click.secho("\nRepairs of tools and attachments", bold=True)
    for name in _TOOL_REPAIR_NAMES:
        features = [
            feature
            for feature in FEATURES_BY_REPAIR.get(name, ())
            if feature in policy.unsupported_features
        ]
        verdict = "needed" if name in policy.repairs else "not enabled"
        click.echo(f"  {name:20}{verdict:13}{', '.join(features)}".rstrip())


def _print_recommendation(
    results: CheckResults, upstream: Upstream, model: str
) -> None:
    policy = results.policy
    click.echo(f"\nPolicy to use: {click.style(str(policy), bold=True)}")
    if results.policy_warning:
        warning = format_single_line(results.policy_warning, 400)
        click.secho(f"  Not verified: {warning}", fg="yellow")
    command = f"devrole serve --upstream {shlex.quote(upstream.base_url)}"
    if policy.placement == "off":
        click.echo("  This provider needs no rewriting.")
    elif results.fits_itself:
        click.echo(f"  Chosen automatically by: {command}")
    else:
        click.echo(f"  {command} {' '.join(format_policy_flags(policy))}")
    click.echo(f"\n# Config file entry\n{format_config_entry(model, policy)}")
