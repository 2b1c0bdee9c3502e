"""Finds the least invasive policy under which a backend renders every text.

The caller supplies the function that renders request bodies, so one search
serves Jinja templates, render endpoints and token counts.

A search has two phases:

1. Probes with no instructions select the repairs. A repair is enabled only if one of
   its probes fails without it and passes with it.
2. Probes with instructions are rendered under each placement, least invasive first,
   until one passes them all.

A change is the name of a repair, of one feature of a repair that has several, of a
metadata field to remove, or of the field `placement`, `system_role` or `alternate`.
"""

import re
from collections.abc import Iterable, Iterator, Set
from copy import replace
from itertools import zip_longest
from typing import NamedTuple

from ..apis import DIALECTS
from ..policy import (
    FEATURES_BY_REPAIR,
    METADATA_FIELDS,
    OUTPUT_LIMIT_FIELDS,
    REPAIR_NAMES,
    Policy,
)
from ..repairs import LOSSY_FEATURES, LOSSY_REPAIR_NAMES
from .probe_runner import ProbeRunner, RenderRequests
from .probes import (
    INSTRUCTION_CODES,
    Probe,
    Rejection,
    build_probe,
    describe_roles,
)
from .repair_probes import REPAIR_PROBES
from .resolution import Limitation
from .tool_probes import build_probe_groups

type _ProbesByChange = dict[str, list[Probe]]

FIELD_CHANGES = ("system_role", "alternate", "placement")

# Each group rules out most of the placements that remain, so these are rendered first.
_SCREENING_GROUPS = (["SUASU"], ["SSU", "SUAD", "SUCTD"])
_OTHER_SEQUENCES = [
    *("DU", "LU", "SD", "US", "UDU", "SLUSUALUAUDAUADSUASAUS"),
    *("SUCSTCTSCTADU", "SUCTSU"),
]
# Each of these adds a field that some backends reject, so no policy is the strictest.
_REASONING_CHANGES = ("reasoning-fields", "missing-reasoning", "reasoning-rename")
_REASONING_VARIANTS = (
    (),
    ("reasoning-fields",),
    ("reasoning-rename",),
    ("reasoning-fields", "missing-reasoning"),
)


class ProbeResult(NamedTuple):
    """The result of a search.

    Attributes:
        error: Why no policy renders every text. Empty if `policy` does.
    """

    policy: Policy
    error: str = ""
    limitations: frozenset[Limitation] = frozenset()


async def search_policy(
    render: RenderRequests,
    base_policy: Policy,
    api: str = "chat",
    *,
    allow_lossy: bool = True,
    supports_developer_role: bool | None = None,
    has_prompts: bool = True,
) -> ProbeResult:
    """Return the least invasive policy under which `render` shows every text.

    Args:
        render: Gets batches of bodies for `api`, less `model`, and no body twice.
        base_policy: The preferred placement, and what the backend always needs.
        allow_lossy: Repairs that discard content may be enabled.
        supports_developer_role: None to infer it from the prompts.
        has_prompts: False if the caller answers with only the markers that it found.
    """
    changes = list_changes(allow_lossy=allow_lossy, fixed_fields=frozenset())
    if not has_prompts:  # only a prompt shows whether it makes the tools repeat
        changes.remove("call-text")
    runner = ProbeRunner(render, api, has_prompts=has_prompts)
    policy = replace(base_policy, placement="rename")
    await runner.measure_tool_loop(policy)
    errors = await runner.find_sequence_errors(["U", "UCT", "UCTAU"], policy)
    error = errors.pop("U", "")
    if error:
        runner.requires_tools = True
        if not await runner.is_rendered(build_probe("U"), policy):
            error = f"it cannot render a single user message: it {error}"
            return ProbeResult(base_policy, error)
    if errors:  # some backends accept a call only with a repair
        any_change = {name: [build_probe("UCT")] for name in changes}
        policy = await _select_changes(runner, any_change, policy)
        await runner.measure_tool_loop(policy)
        errors = await runner.find_sequence_errors(["UCT", "UCTAU"], policy)
    runner.supports_tools = not errors

    policy = await _select_repairs(runner, changes, policy)
    # A server that always needs repairs renames `developer` itself, or drops it.
    if base_policy.repairs or policy.alternate:
        supports_developer_role = False
    elif supports_developer_role is None:
        supports_developer_role = await _detect_developer_role(runner)
    return await _select_placement(
        runner,
        changes,
        replace(policy, placement=base_policy.placement),
        supports_developer_role=supports_developer_role,
    )


def list_changes(*, allow_lossy: bool, fixed_fields: Set[str]) -> list[str]:
    """List the changes that a search may make, the most invasive first."""
    changes = [name for name in FIELD_CHANGES if name not in fixed_fields]
    if "repairs" in fixed_fields:
        return changes
    for name in reversed(REPAIR_NAMES):
        if name in LOSSY_REPAIR_NAMES and not allow_lossy:
            continue
        if name in FEATURES_BY_REPAIR:
            changes += [
                feature
                for feature in reversed(FEATURES_BY_REPAIR[name])
                if allow_lossy or feature not in LOSSY_FEATURES
            ]
        elif name != "reasoning-effort" or "effort_levels" not in fixed_fields:
            changes.append(name)
    # Token counts do not show that its blank turns make a template repeat the tools.
    changes.sort(key=lambda name: name not in (*FIELD_CHANGES, "call-text"))
    return changes


def list_change_sets(changes: list[str]) -> list[list[str]]:
    """List the largest compatible subsets of `changes`, the most portable first."""
    return [
        [name for name in changes if name not in _REASONING_CHANGES or name in variant]
        for variant in _REASONING_VARIANTS
    ]


def apply_changes(policy: Policy, changes: Iterable[str]) -> Policy:
    """Return `policy` with `changes`. `reasoning-effort` leaves no accepted level."""
    changes = set(changes)
    placement = policy.placement
    if "placement" in changes and placement in ("off", "keep", "rename"):
        placement = "hoist"
    elif changes and placement == "off":
        placement = "keep"
    repairs = {*policy.repairs, *(name for name in REPAIR_NAMES if name in changes)}
    features = set(policy.unsupported_features)
    for name, choices in FEATURES_BY_REPAIR.items():
        if not changes.isdisjoint(choices):
            repairs.add(name)
            features |= changes.intersection(choices)
    metadata_fields = set(policy.metadata_fields)
    if not changes.isdisjoint(OUTPUT_LIMIT_FIELDS):  # a policy may have only one
        metadata_fields.difference_update(OUTPUT_LIMIT_FIELDS)
    metadata_fields |= changes.intersection(METADATA_FIELDS)
    return replace(
        policy,
        placement=placement,
        system_role=policy.system_role and "system_role" not in changes,
        alternate=policy.alternate or "alternate" in changes,
        repairs=repairs,
        unsupported_features=features,
        metadata_fields=metadata_fields,
        effort_levels=set() if "reasoning-effort" in changes else policy.effort_levels,
    )


async def _select_repairs(
    runner: ProbeRunner, changes: list[str], policy: Policy
) -> Policy:
    """Return `policy` with the `changes` that probes with no instructions need."""
    # A lossy repair is the last resort.
    lossless_changes = [name for name in changes if name not in LOSSY_REPAIR_NAMES]
    lossy_changes = [name for name in changes if name in LOSSY_REPAIR_NAMES]
    for names in (lossless_changes, lossy_changes):
        turn_probes = _get_repair_probes(runner, names, has_system=False)
        policy = await _select_changes(runner, turn_probes, policy)
    policy = await _select_tool_changes(runner, changes, policy)
    return await _select_effort_levels(runner, policy)


async def _select_placement(
    runner: ProbeRunner,
    changes: list[str],
    policy: Policy,
    *,
    supports_developer_role: bool,
) -> ProbeResult:
    """Find the least invasive placement that fits, up to that of `policy`."""
    limitations = set()
    if not runner.supports_tools:
        limitations.add(Limitation.TOOL_RESULTS)
    if "unsupported-images" in policy.repairs:
        limitations.add(Limitation.IMAGES)
    opening_probes = _get_repair_probes(runner, changes, has_system=True)
    for candidate in _generate_candidate_policies(
        policy, supports_developer_role=supports_developer_role
    ):
        for role_sequences in _SCREENING_GROUPS:
            errors = await runner.find_sequence_errors(role_sequences, candidate)
            if errors:
                break
        else:
            repaired = await _select_changes(runner, opening_probes, candidate)
            errors = await _find_placement_errors(runner, repaired)
            if not errors:
                return ProbeResult(repaired, "", frozenset(limitations))

    role_sequence, error = next(iter(errors.items()))
    roles = describe_roles(role_sequence)
    error = f"given {roles} under {policy.placement!r}, it {error}"
    return ProbeResult(policy, error, frozenset(limitations))


def _get_repair_probes(
    runner: ProbeRunner, changes: list[str], *, has_system: bool
) -> _ProbesByChange:
    """Return the probes of `changes` that start with a system message, or the rest."""
    probes_by_change = {}
    for change, probes in REPAIR_PROBES.items():
        if change in changes:
            probes_by_change[change] = [
                probe
                for probe in probes
                if runner.is_applicable(probe)
                and (probe.messages[0]["role"] == "system") == has_system
            ]
    return probes_by_change


async def _select_changes(
    runner: ProbeRunner, probes_by_change: _ProbesByChange, base_policy: Policy
) -> Policy:
    """Return `base_policy` with each change that one of its probes needs."""
    policy = base_policy
    changes: list[str] = []
    previous_policy = None
    while policy != previous_policy:  # one change can depend on another
        previous_policy = policy
        trials_by_change = [
            [(change, probe) for probe in probes]
            for change, probes in probes_by_change.items()
            if apply_changes(policy, [change]) != policy
        ]
        all_probes = [probe for trials in trials_by_change for _, probe in trials]
        await runner.render_combined(all_probes, policy)
        # One probe for each change at a time: once it is selected, skip the rest.
        for row in zip_longest(*trials_by_change):
            trials = [trial for trial in row if trial and trial[0] not in changes]
            errors = await runner.find_errors([probe for _, probe in trials], policy)
            trials = [
                trial for trial, error in zip(trials, errors, strict=True) if error
            ]
            # One batch is faster than the same renders in turn, in the loop below.
            await runner.find_body_errors(
                [
                    runner.encode_probe(probe, apply_changes(policy, [change]))
                    for change, probe in trials
                ]
            )
            for change, probe in trials:
                candidate = apply_changes(policy, [change])
                if await runner.is_rendered(probe, policy):
                    continue  # an earlier change of this row suffices
                if await runner.is_rendered(probe, candidate):
                    policy = candidate
                    changes.append(change)

    # A later change, such as `alternate`, can include an earlier one.
    for change in changes.copy():
        candidate = apply_changes(base_policy, set(changes) - {change})
        if all(
            runner.encode_probe(probe, candidate) == runner.encode_probe(probe, policy)
            for probe in probes_by_change[change]
        ):
            changes.remove(change)
    return apply_changes(base_policy, changes)


async def _select_tool_changes(
    runner: ProbeRunner, changes: list[str], policy: Policy
) -> Policy:
    """Return `policy` with the changes to tools and attachments that are needed."""
    prints_tools = await runner.detect_tool_definitions(policy)
    failing_probes = {}
    for group in build_probe_groups(runner.api):
        probes = {
            change: probe
            for change, probe in group.items()
            if change in changes
            and apply_changes(policy, [change]) != policy
            and (prints_tools or not probe.tools)
            and (not probe.apis or runner.api in probe.apis)
        }
        for change in await runner.find_failing_probes(probes, policy):
            failing_probes[change] = probes[change]

    candidate = apply_changes(policy, failing_probes)
    useless_changes = []
    combinable_probes = {}
    for change, probe in failing_probes.items():
        if probe.is_combinable:
            combinable_probes[change] = probe
        elif not await runner.is_rendered(probe, candidate):
            useless_changes.append(change)
    useless_changes += await runner.find_failing_probes(combinable_probes, candidate)
    return apply_changes(policy, failing_probes.keys() - useless_changes)


async def _select_effort_levels(runner: ProbeRunner, policy: Policy) -> Policy:
    """Return `policy` with the accepted levels, if the backend rejects any other."""
    dialect = DIALECTS[runner.api]
    probes = [
        build_probe("U")._replace(request_fields=dialect.build_effort_fields(level))
        for level in dialect.effort_levels
    ]
    errors = await runner.find_errors(probes, policy)
    if not any(errors):
        return policy
    pairs = zip(dialect.effort_levels, errors, strict=True)
    levels = {level for level, error in pairs if not error}
    return replace(apply_changes(policy, ["reasoning-effort"]), effort_levels=levels)


async def _find_placement_errors(runner: ProbeRunner, policy: Policy) -> dict[str, str]:
    """Return the errors of the sequences that pass with no instructions in them."""
    errors = await runner.find_sequence_errors(_OTHER_SEQUENCES, policy)
    for role_sequence in list(errors):
        turn_codes = re.sub(f"[{INSTRUCTION_CODES}]", "", role_sequence) or "U"
        if await runner.find_sequence_errors([turn_codes], policy):
            del errors[role_sequence]
    return errors


def _generate_candidate_policies(
    policy: Policy, *, supports_developer_role: bool
) -> Iterator[Policy]:
    """Yield `policy` with each placement up to its own, the least invasive first."""
    if policy.placement in ("off", "keep"):
        yield policy
        return
    if supports_developer_role:
        yield replace(policy, placement="keep" if policy.repairs else "off")
    yield replace(policy, placement="rename")
    if policy.placement in ("hoist", "hoist-only", "hoist-all"):
        yield replace(policy, placement="hoist-only")
    if policy.placement in ("hoist", "inline", "hoist-all"):
        yield policy
        yield replace(policy, system_role=False)


async def _detect_developer_role(runner: ProbeRunner) -> bool:
    """Return False if `developer` is rejected, or printed as any unknown role is."""
    if not DIALECTS[runner.api].has_developer_role:
        return False
    user_message = {"role": "user", "content": "Hello."}
    bodies = []
    for role in ("developer", "bystander"):
        instruction = {"role": role, "content": "Be brief."}
        bodies.append(runner.encode_probe(Probe([instruction, user_message])))
        bodies.append(runner.encode_probe(Probe([user_message, instruction])))
    prompts = await runner.render_bodies(bodies)
    for prompt, control_prompt in zip(prompts[:2], prompts[2:], strict=True):
        if isinstance(prompt, Rejection):
            return False
        if isinstance(control_prompt, str) and (
            control_prompt.lower().replace("bystander", "developer") == prompt.lower()
        ):
            return False
    return True
