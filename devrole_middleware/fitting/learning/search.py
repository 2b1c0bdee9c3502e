"""Finds the policy that a backend needs for a rejected structure, by experiment.

A search sends synthetic requests, in these steps:

1. The rejected structure. If it is accepted, it was not the cause.
2. One user message with the request's top-level fields, such as its effort level.
   Then one with its tools and its tool choice, if a repair could change them.
3. The structure without the changes that the model's name made.
4. A plain conversation with a system prompt. Only this step can give up the system
   role, and only step 2 can change a field, because those changes alter every request.
5. The structure.
6. Conversations that templates are known to drop silently, which no later rejection
   would reveal.

A step starts from the strictest policy that is accepted, and removes each change that
its request does not need. It then confirms the remaining ones in interleaved trials.
"""

from collections.abc import Sequence, Set
from contextlib import suppress
from copy import replace
from enum import Enum
from math import ceil

from msgspec import json

from ...apis import DIALECTS, Completion, Json
from ...policy import (
    DROPPED_SCHEMA_FEATURES,
    EFFORT_LEVELS,
    FEATURES_BY_REPAIR,
    METADATA_FIELDS,
    OUTPUT_LIMIT_FIELDS,
    REJECTED_SCHEMA_FEATURES,
    Policy,
)
from ..backend import ProbeError
from ..policy_search import FIELD_CHANGES, apply_changes, list_change_sets, list_changes
from ..probes import (
    Rejection,
    build_marker,
    build_probe,
    build_probe_request,
    rewrite_body,
)
from .synthetic import SyntheticRequest
from .token_counts import GenerateCompletion, Outcome, TokenCountRenderer

# The check for an outage may follow, and the learner may send the first request twice.
_MAX_REQUEST_COUNT = 38
# The rejections that must follow those which led to a change, before it is learned.
_CONFIRMATION_COUNT = 2
_FIELD_REPAIRS = frozenset({"reasoning-effort", "metadata-fields"})
_TOOL_REPAIRS = frozenset({"tool-choice", "tool-schemas"})
_TOOL_CHANGES = ("tool-choice", *FEATURES_BY_REPAIR["tool-schemas"])


class NoPolicy(Enum):
    """Why a search returned no policy. The values are for the log."""

    STRUCTURE_ACCEPTED = "the structure of the request is accepted"
    NOTHING_FITS = "under every policy the request is rejected or loses text"
    NO_TOKEN_COUNTS = "the backend reports no usage, so dropped text is undetectable"
    SIGNATURES_VALIDATED = "the backend rejects reasoning that it has not signed"


class _RequestLimitError(Exception):
    """The search has sent `_MAX_REQUEST_COUNT` requests."""


def list_strictest_policies(policy: Policy, fixed_fields: Set[str]) -> list[Policy]:
    """List policies that between them make every change that a search could make."""
    changes = list_changes(allow_lossy=False, fixed_fields=fixed_fields)
    changes = [name for name in changes if name not in DROPPED_SCHEMA_FEATURES]
    change_sets = list_change_sets(changes) + _list_field_change_sets(fixed_fields)
    return [apply_changes(policy, change_set) for change_set in change_sets]


def _list_field_change_sets(fixed_fields: Set[str]) -> list[list[str]]:
    """List the largest compatible sets of changes to a request's top-level fields."""
    if "repairs" in fixed_fields:
        return []
    changes = [] if "effort_levels" in fixed_fields else ["reasoning-effort"]
    if "metadata_fields" in fixed_fields:
        return [changes]
    changes += [name for name in METADATA_FIELDS if name not in OUTPUT_LIMIT_FIELDS]
    # A backend may reject either name of the limit.
    return [changes] + [[*changes, name] for name in OUTPUT_LIMIT_FIELDS]


class PolicySearch:
    """One search, for one rejected request.

    Args:
        policy: The policy under which the request was rejected.
        fixed_fields: The fields of `policy` that the operator set.
        extra_trial_count: Further rejections that must confirm each change.
    """

    def __init__(
        self,
        generate: GenerateCompletion,
        request: SyntheticRequest,
        policy: Policy,
        fixed_fields: Set[str],
        extra_trial_count: int = 0,
    ) -> None:
        self._generate = generate
        self._request = request
        self._api = request.api
        self._policy = policy  # with each change that has been confirmed
        self._changes = list_changes(allow_lossy=False, fixed_fields=fixed_fields)
        self._field_change_sets = _list_field_change_sets(fixed_fields)
        self._extra_trial_count = extra_trial_count
        self._renderer = TokenCountRenderer(self._api, self._generate_completion)
        self._outcomes: dict[bytes, Outcome] = {}
        self._remaining_request_count = _MAX_REQUEST_COUNT
        self._was_last_request_rejected = False

    async def find_policy(self, unnamed_policy: Policy | None) -> Policy | NoPolicy:
        """Return a corrected policy, or the reason why there is none.

        Args:
            unnamed_policy: The policy without the changes that the model's name made.

        Raises:
            ProbeError: The backend failed in a way that the structure cannot explain.
        """
        initial_policy = self._policy
        if await self._is_accepted(self._request.body, initial_policy):
            return NoPolicy.STRUCTURE_ACCEPTED
        signed_request = self._request.signed_request
        if signed_request and not await self._is_accepted(signed_request, self._policy):
            return NoPolicy.SIGNATURES_VALIDATED

        reason = NoPolicy.NOTHING_FITS
        with suppress(_RequestLimitError):
            reason = await self._run_steps(unnamed_policy)
        if self._was_last_request_rejected:
            self._remaining_request_count = 1
            if not await self._is_accepted(self._build_request("U"), self._policy):
                raise ProbeError("the backend began to reject every request")
        return reason if self._policy == initial_policy else self._policy

    async def _run_steps(self, unnamed_policy: Policy | None) -> NoPolicy:
        """Run steps 2 to 6. The result applies if they leave the policy unchanged."""
        structure = self._request.body
        await self._fit_fields()
        await self._fit_tools()
        if await self._is_accepted(structure, self._policy):
            return NoPolicy.STRUCTURE_ACCEPTED
        plain_body = self._rewrite_request(self._build_request("U"), self._policy)
        if await self._renderer.calibrate_padding(json.decode(plain_body)):
            raise ProbeError("the backend rejects requests at random")
        if unnamed_policy:
            await self._remove_name_changes(unnamed_policy)
        if not self._renderer.has_token_counts:
            return NoPolicy.NO_TOKEN_COUNTS

        changes = [name for name in self._changes if name not in _FIELD_REPAIRS]
        changes = [name for name in changes if name not in _TOOL_CHANGES]
        repairs = [name for name in changes if name not in FIELD_CHANGES]
        system_changes = [name for name in changes if name == "system_role"] + repairs
        # Gemma 3 drops a system prompt's second block, and Mistral Nemo drops all of
        # it in a tool loop.
        for role_sequence in ("KU", "KUCT"):
            if self._policy.system_role:
                request = self._build_request(role_sequence)
                await self._fit_request(request, list_change_sets(system_changes))

        changes = [name for name in changes if name != "system_role"]
        change_sets = list_change_sets(changes)
        # A backend may reject what one change makes, such as a blank turn.
        single_changes = [[name] for name in reversed(changes)]
        if not await self._fit_request(structure, change_sets + single_changes):
            return NoPolicy.NOTHING_FITS

        # Text beside a call, an orphan result, and parallel calls.
        request = self._build_request("UXTAUOAUPTT")
        await self._fit_request(request, change_sets, confirmation_count=1)
        if not (self._policy.alternate or "user-first" in self._policy.repairs):
            request = self._build_request("S")
            await self._fit_request(request, [repairs], confirmation_count=1)
        return NoPolicy.NOTHING_FITS

    async def _fit_fields(self) -> None:
        """Change the top-level fields that are rejected even with one user message."""
        request = self._build_request("U") | self._request.fields
        base_policy = self._policy
        # Fewer rejections have preceded this step than the later ones.
        confirmation_count = _CONFIRMATION_COUNT + 1
        if not await self._fit_request(
            request, self._field_change_sets, confirmation_count
        ):
            raise ProbeError("a single user message is rejected too")
        rejected_level = self._get_effort_level(request, base_policy)
        if rejected_level and not self._get_effort_level(request, self._policy):
            levels = {*(base_policy.effort_levels or EFFORT_LEVELS)}
            levels.add(DIALECTS[self._api].get_effort_level(request))
            await self._select_effort_levels(request, levels - {rejected_level})

    async def _fit_tools(self) -> None:
        """Repair the tools that are rejected even with one user message."""
        if self._request.tool_fields:
            request = self._build_request("U") | self._request.tool_fields
            names = ("tool-choice", *REJECTED_SCHEMA_FEATURES)
            changes = [name for name in self._changes if name in names]
            # With `tool-choice`, the other tools and their defects would disappear.
            schema_changes = [name for name in changes if name != "tool-choice"]
            await self._fit_request(
                request, [schema_changes, changes], _CONFIRMATION_COUNT + 1
            )

    async def _select_effort_levels(self, request: Json, levels: set[str]) -> None:
        """Replace the removal of the effort level by the nearest accepted one."""
        removing_policy = self._policy
        while levels - {"none"}:
            policy = replace(removing_policy, effort_levels=levels)
            for _ in range(_CONFIRMATION_COUNT):
                if await self._is_accepted(request, policy):
                    self._policy = policy
                    return
            levels = levels - {self._get_effort_level(request, policy)}

    async def _remove_name_changes(self, unnamed_policy: Policy) -> None:
        """Undo the changes of the model's name, if they cause the rejection."""
        structure = self._request.body
        field_repairs = self._policy.repairs & (_FIELD_REPAIRS | _TOOL_REPAIRS)
        policy = replace(
            self._policy,
            system_role=unnamed_policy.system_role,
            alternate=unnamed_policy.alternate,
            repairs=unnamed_policy.repairs | field_repairs,
        )
        if await self._is_rendered(structure, policy):
            await self._confirm_changes(structure, policy, [self._policy])
            self._policy = policy

    async def _fit_request(
        self,
        request: Json,
        change_sets: Sequence[list[str]],
        confirmation_count: int = _CONFIRMATION_COUNT,
    ) -> bool:
        """Add the changes that `request` needs to the policy; False if none suffice.

        Args:
            change_sets: The candidates, each with its most invasive change first.
        """
        base_policy = self._policy
        for changes in [[], *change_sets]:
            if await self._is_rendered(request, apply_changes(base_policy, changes)):
                break
        else:
            return False
        previous_changes = None
        while changes != previous_changes:  # one change may be needed only by another
            previous_changes = changes
            for change in previous_changes:
                fewer_changes = [name for name in changes if name != change]
                policy = apply_changes(base_policy, fewer_changes)
                if await self._is_rendered(request, policy):
                    changes = fewer_changes

        policy = apply_changes(base_policy, changes)
        weaker_policies = [
            apply_changes(base_policy, set(changes) - {change}) for change in changes
        ]
        await self._confirm_changes(
            request, policy, weaker_policies, confirmation_count
        )
        self._policy = policy
        return True

    async def _confirm_changes(
        self,
        request: Json,
        policy: Policy,
        failing_policies: list[Policy],
        confirmation_count: int = _CONFIRMATION_COUNT,
    ) -> None:
        """Raise ProbeError unless `policy` keeps passing, and the others failing."""
        error = ProbeError("the backend rejects requests at random")
        trials = []
        for failing_policy in failing_policies:
            body = self._rewrite_request(request, failing_policy)
            if self._outcomes[body] is Outcome.REJECTED:
                trials.append((failing_policy, False))
            elif failing_policy.system_role != policy.system_role:
                # A gateway's providers may count the same prompt differently.
                del self._outcomes[body]
                if await self._is_rendered(request, failing_policy):
                    raise error
        if not trials:
            return
        rejection_count = confirmation_count + self._extra_trial_count
        round_count = ceil(rejection_count / len(trials))
        trials.append((policy, True))
        for _ in range(round_count):
            for trial_policy, is_acceptance_expected in trials:
                is_accepted = await self._is_accepted(request, trial_policy)
                if is_accepted != is_acceptance_expected:
                    raise error

    async def _is_accepted(self, request: Json, policy: Policy) -> bool:
        """Send `request` under `policy`, even if it has been sent before."""
        body = self._rewrite_request(request, policy)
        response = await self._renderer.send_request(json.decode(body))
        if isinstance(response, Rejection):
            self._outcomes[body] = Outcome.REJECTED
            return False
        return True

    async def _is_rendered(self, request: Json, policy: Policy) -> bool:
        """Return whether `request` is accepted with no text known to be dropped."""
        body = self._rewrite_request(request, policy)
        if body not in self._outcomes:
            if self._renderer.has_token_counts:
                measurement = await self._renderer.classify_request(json.decode(body))
                self._outcomes[body] = measurement.outcome
            elif await self._is_accepted(request, policy):
                self._outcomes[body] = Outcome.UNKNOWN
        return self._outcomes[body] in (Outcome.ACCEPTED, Outcome.UNKNOWN)

    async def _generate_completion(self, body: Json) -> Completion | Rejection:
        if not self._remaining_request_count:
            raise _RequestLimitError
        self._remaining_request_count -= 1
        response = await self._generate(body)
        self._was_last_request_rejected = isinstance(response, Rejection)
        return response

    def _rewrite_request(self, request: Json, policy: Policy) -> bytes:
        body = self._request.add_output_limit(request)
        return rewrite_body(json.encode(body), self._api, policy)

    def _get_effort_level(self, request: Json, policy: Policy) -> str:
        body = json.decode(self._rewrite_request(request, policy))
        return DIALECTS[self._api].get_effort_level(body)

    def _build_request(self, role_sequence: str) -> Json:
        """Build a request for `role_sequence`, with a marker in each parallel call."""
        probe = build_probe(role_sequence)
        if "P" in role_sequence:
            index = role_sequence.index("P")
            for part, call in enumerate(probe.messages[index]["tool_calls"], 1):
                marker = build_marker(index, "T", part)
                arguments = json.encode({"city": marker}).decode()
                call["function"] = call["function"] | {"arguments": arguments}
        return build_probe_request(probe, self._api)
