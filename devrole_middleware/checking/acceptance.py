"""Runs the checks of `devrole check`, and finds the policy to recommend."""

from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Literal, NamedTuple

from ..core.dialects import DIALECTS
from ..fitting.learning.token_counts import Outcome, TokenCountRenderer
from ..fitting.policy_config import PolicyConfig
from ..fitting.policy_search import ProbeResult, search_policy
from ..fitting.probes import build_probe_request
from ..fitting.resolver import PolicyResolver
from ..policy import Policy
from .client import CheckError, ProviderClient
from .instruction_following import check_instruction_following
from .verdicts import UNKNOWN, Verdict

type Section = Literal["tests", "shapes"]

_ROLE_SEQUENCES = (
    *("SU", "SSU", "SUS", "SUSU", "UASU", "UAS", "SUCT", "SUCTS"),
    *("DU", "SDU", "UD", "UDU", "UADU", "UAD", "SUCTD"),
)


class CheckResults(NamedTuple):
    """The field names are keys of `check --json`.

    Attributes:
        shapes: The verdict for each role sequence.
        fits_itself: `devrole serve` chooses `policy` with no configuration.
        policy_warning: Why `policy` is not verified. Empty if it is.
    """

    passed: bool
    tests: dict[str, Verdict]
    shapes: dict[str, Verdict]
    policy: Policy
    fits_itself: bool
    policy_warning: str


async def run_checks(
    client: ProviderClient,
    *,
    trial_count: int,
    max_tokens: int,
    on_verdict: Callable[[Section, str, Verdict], object],
) -> CheckResults:
    """Run every check, and call `on_verdict` as soon as each verdict is known.

    Raises:
        CheckError: The provider failed in a way that allows no verdict.
        ProbeError: It rejected a request only when its texts were longer.
    """
    generate = partial(client.send_request, max_tokens=max_tokens)
    renderer = TokenCountRenderer(client.api, generate)
    if rejection := await renderer.calibrate_padding():
        raise CheckError(f"a single user message is rejected: {rejection.message}")

    tests = {}
    async for name, verdict in check_instruction_following(
        client, trial_count, max_tokens
    ):
        tests[name] = verdict
        on_verdict("tests", name, verdict)
    shapes = {}
    async for name, verdict in _check_role_sequences(client, renderer):
        shapes[name] = verdict
        on_verdict("shapes", name, verdict)
    has_passed = not any(
        each.is_failure for each in [*tests.values(), *shapes.values()]
    )

    resolution = await PolicyResolver(log=lambda _: None).resolve_policy(
        client.model, client.api, PolicyConfig(Policy()), client.create_backend()
    )
    if resolution.is_verified:
        return CheckResults(has_passed, tests, shapes, resolution.policy, True, "")
    result = await search_policy(
        renderer.render_requests,
        Policy(),
        client.api,
        allow_lossy=False,
        supports_developer_role=has_passed,
        has_prompts=False,
    )
    return CheckResults(
        has_passed,
        tests,
        shapes,
        result.policy,
        fits_itself=result.policy == resolution.policy,
        policy_warning=_format_policy_warning(result, renderer),
    )


async def _check_role_sequences(
    client: ProviderClient, renderer: TokenCountRenderer
) -> AsyncIterator[tuple[str, Verdict]]:
    """Yield each role sequence that the API allows, and its verdict."""

    async def measure_sequence(role_sequence: str) -> Verdict:
        request = build_probe_request(role_sequence, client.api)
        return Verdict(*await renderer.measure_request(request))

    tool_verdict = await measure_sequence("UCT")
    supports_tools = tool_verdict.verdict in (Outcome.ACCEPTED, Outcome.UNKNOWN)
    for role_sequence in _ROLE_SEQUENCES:
        if "D" in role_sequence and not DIALECTS[client.api].has_developer_role:
            continue
        if "C" in role_sequence and not supports_tools:
            verdict = Verdict(UNKNOWN, "a tool call fails even with no instruction")
        else:
            verdict = await measure_sequence(role_sequence)
        yield " ".join(role_sequence), verdict


def _format_policy_warning(result: ProbeResult, renderer: TokenCountRenderer) -> str:
    if result.error:
        return f"no policy fits: {result.error}"
    if not renderer.has_token_counts:
        return "the provider reports no usage, so dropped text cannot be detected"
    return ""
