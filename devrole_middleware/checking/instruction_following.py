"""Tests whether a model follows the instruction in a developer message."""

import re
from collections.abc import AsyncIterator
from itertools import cycle, islice

from ..conversion import Completion
from ..core.dialects import DIALECTS
from ..fitting.probes import Probe, Rejection, build_probe_request
from .client import ProviderClient
from .verdicts import FAIL, PASS, UNKNOWN, Verdict

type _Response = Completion | Rejection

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


async def check_instruction_following(
    client: ProviderClient, trial_count: int, max_tokens: int
) -> AsyncIterator[tuple[str, Verdict]]:
    """Yield the name and the verdict of each test as soon as it is known."""

    async def run_trials(*, system: str = "", developer: str = "") -> list[_Response]:
        responses = []
        for question in islice(cycle(_QUESTIONS), trial_count):
            probe = _build_trial(client.api, question, system, developer)
            request = build_probe_request(probe, client.api)
            responses.append(await client.send_request(request, max_tokens))
        return responses

    developer_responses = await run_trials(developer=_EXPECTED_WORD)
    system_responses = await run_trials(system=_EXPECTED_WORD)
    yield "accepted", _check_acceptance(developer_responses[0], system_responses)

    developer_count = sum(map(_has_expected_word, developer_responses))
    system_count = sum(map(_has_expected_word, system_responses))
    is_rejected = isinstance(developer_responses[0], Rejection)
    if not (developer_count or system_count or is_rejected):
        detail = "the model does not follow the instruction as system either"
        yield "steered", Verdict(UNKNOWN, detail)
        yield "precedence", Verdict(UNKNOWN, detail)
        return
    has_passed = 2 * developer_count > trial_count
    detail = f"answered {_EXPECTED_WORD} {developer_count}/{trial_count} times"
    yield "steered", Verdict(PASS if has_passed else FAIL, detail)

    responses = await run_trials(system=_CONFLICTING_WORD, developer=_EXPECTED_WORD)
    conflict_count = sum(map(_has_expected_word, responses))
    has_passed = developer_count >= system_count and 2 * conflict_count > trial_count
    detail = (
        f"followed {developer_count}/{trial_count} as developer, "
        f"{system_count}/{trial_count} as system, "
        f"{conflict_count}/{trial_count} as developer against system"
    )
    yield "precedence", Verdict(PASS if has_passed else FAIL, detail)


def _build_trial(api: str, question: str, system: str, developer: str) -> Probe:
    """Build a conversation that demands the word `system`, `developer`, or both."""
    messages = [{"role": "user", "content": question}]
    if developer:
        content = _INSTRUCTION_TEMPLATE.format(developer)
        if DIALECTS[api].has_developer_role:
            messages.insert(0, {"role": "developer", "content": content})
        else:  # a system entry after the user's turn has the same purpose
            messages.append({"role": "system", "content": content})
    if system:
        content = _INSTRUCTION_TEMPLATE.format(system)
        messages.insert(0, {"role": "system", "content": content})
    return Probe(messages)


def _check_acceptance(
    response: _Response, system_responses: list[_Response]
) -> Verdict:
    if isinstance(response, Rejection):
        return Verdict(FAIL, response.message)
    if _has_complete_text(response):
        return Verdict(PASS)
    detail = "no completed output"
    if not any(map(_has_complete_text, system_responses)):
        detail += ", even for a system message: try a higher --max-tokens"
    return Verdict(FAIL, detail)


def _has_complete_text(response: _Response) -> bool:
    if isinstance(response, Rejection):
        return False
    return response.is_complete and bool(response.text.strip())


def _has_expected_word(response: _Response) -> bool:
    if isinstance(response, Rejection):
        return False
    answer = response.text.rpartition("</think>")[2]
    return re.sub(r"[\W_]", "", answer).upper() == _EXPECTED_WORD
