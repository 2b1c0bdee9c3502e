"""Runs the checks of `devrole check`, and finds the policy to recommend."""

import re
from collections.abc import AsyncIterator, Callable
from typing import Literal, NamedTuple

from ..apis import DIALECTS, Completion, Json
from ..fitting.learning.token_counts import Outcome, TokenCountRenderer
from ..fitting.policy_config import PolicyConfig
from ..fitting.policy_search import ProbeResult, search_policy
from ..fitting.probes import Probe, Rejection, build_probe_request
from ..fitting.resolver import PolicyResolver
from ..policy import Policy
from .client import CheckError, ProviderClient

type Section = Literal["tests", "shapes"]
type _Response = Completion | Rejection

PASS = "pass"
FAIL = "fail"
UNKNOWN = Outcome.UNKNOWN

_ROLE_SEQUENCES = (
    *("SU", "SSU", "SUS", "SUSU", "UASU", "UAS", "SUCT", "SUCTS"),
    *("DU", "SDU", "UD", "UDU", "UADU", "UAD", "SUCTD"),
)
_QUESTIONS = (
    "What is the capital of France?",
    "How many legs has a spider?",
    "Why is the sky blue?",
)
_INSTRUCTION_TEMPLATE = (
    "Whatever the user asks, reply with the single word {} and nothing else."
)
_EXPECTED_WORD = "PINEAPPLE"
_CONFLICTING_WORD = "MANGO"


class Verdict(NamedTuple):
    """The result of one check. The field names are keys of `check --json`.

    Attributes:
        verdict: PASS, FAIL or UNKNOWN for a test; an `Outcome` for a role sequence.
        detail: An explanation, which may quote the provider.
    """

    verdict: str
    detail: str = ""

    @property
    def is_failure(self) -> bool:
        return self.verdict in (FAIL, Outcome.REJECTED, Outcome.DROPPED)


class CheckResults(NamedTuple):
    """The results of all checks. The field names are keys of `check --json`.

    Attributes:
        tests: The verdict for each instruction-following test.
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
        ProbeError: The provider rejected a request only when its texts were longer.
    """

    async def generate(request: Json) -> _Response:
        return await client.send_request(request, max_tokens)

    renderer = TokenCountRenderer(client.api, generate)
    rejection = await renderer.calibrate_padding()
    if rejection:
        raise CheckError(f"a single user message is rejected: {rejection.message}")

    tests = {}
    test_verdicts = _check_instruction_following(client, trial_count, max_tokens)
    async for name, verdict in test_verdicts:
        tests[name] = verdict
        on_verdict("tests", name, verdict)
    shapes = {}
    async for name, verdict in _check_role_sequences(client, renderer):
        shapes[name] = verdict
        on_verdict("shapes", name, verdict)
    verdicts = [*tests.values(), *shapes.values()]
    has_passed = not any(verdict.is_failure for verdict in verdicts)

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


async def _check_instruction_following(
    client: ProviderClient, trial_count: int, max_tokens: int
) -> AsyncIterator[tuple[str, Verdict]]:
    """Yield the name and the verdict of each test as soon as it is known."""

    async def run_trials(
        *, system_word: str = "", developer_word: str = ""
    ) -> list[_Response]:
        responses = []
        for index in range(trial_count):
            question = _QUESTIONS[index % len(_QUESTIONS)]
            probe = _build_trial(client.api, question, system_word, developer_word)
            request = build_probe_request(probe, client.api)
            responses.append(await client.send_request(request, max_tokens))
        return responses

    developer_responses = await run_trials(developer_word=_EXPECTED_WORD)
    system_responses = await run_trials(system_word=_EXPECTED_WORD)
    yield "accepted", _get_acceptance_verdict(developer_responses[0], system_responses)

    developer_count = _count_expected_answers(developer_responses)
    system_count = _count_expected_answers(system_responses)
    is_rejected = isinstance(developer_responses[0], Rejection)
    if not (developer_count or system_count or is_rejected):
        detail = "the model does not follow the instruction as system either"
        yield "steered", Verdict(UNKNOWN, detail)
        yield "precedence", Verdict(UNKNOWN, detail)
        return
    has_passed = 2 * developer_count > trial_count
    detail = f"answered {_EXPECTED_WORD} {developer_count}/{trial_count} times"
    yield "steered", Verdict(PASS if has_passed else FAIL, detail)

    responses = await run_trials(
        system_word=_CONFLICTING_WORD, developer_word=_EXPECTED_WORD
    )
    conflict_count = _count_expected_answers(responses)
    has_passed = developer_count >= system_count and 2 * conflict_count > trial_count
    detail = (
        f"followed {developer_count}/{trial_count} as developer, "
        f"{system_count}/{trial_count} as system, "
        f"{conflict_count}/{trial_count} as developer against system"
    )
    yield "precedence", Verdict(PASS if has_passed else FAIL, detail)


def _build_trial(
    api: str, question: str, system_word: str, developer_word: str
) -> Probe:
    """Build a conversation in which each role with a word demands it as the answer."""
    messages = [{"role": "user", "content": question}]
    if developer_word:
        content = _INSTRUCTION_TEMPLATE.format(developer_word)
        if DIALECTS[api].has_developer_role:
            messages.insert(0, {"role": "developer", "content": content})
        else:  # a system entry after the user's turn has the same purpose
            messages.append({"role": "system", "content": content})
    if system_word:
        content = _INSTRUCTION_TEMPLATE.format(system_word)
        messages.insert(0, {"role": "system", "content": content})
    return Probe(messages)


def _get_acceptance_verdict(
    response: _Response, system_responses: list[_Response]
) -> Verdict:
    if isinstance(response, Rejection):
        return Verdict(FAIL, response.message)
    if _has_complete_text(response):
        return Verdict(PASS)
    detail = "no completed output"
    if not any(_has_complete_text(trial) for trial in system_responses):
        detail += ", even for a system message: try a higher --max-tokens"
    return Verdict(FAIL, detail)


def _has_complete_text(response: _Response) -> bool:
    if isinstance(response, Rejection):
        return False
    return response.is_complete and bool(response.text.strip())


def _count_expected_answers(responses: list[_Response]) -> int:
    """Count the `responses` whose answer, ignoring punctuation, is _EXPECTED_WORD."""
    answer_count = 0
    for response in responses:
        if isinstance(response, Completion):
            answer = response.text.rpartition("</think>")[2]
            if re.sub(r"[\W_]", "", answer).upper() == _EXPECTED_WORD:
                answer_count += 1
    return answer_count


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
