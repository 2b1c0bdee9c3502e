"""Chooses a policy from the sources that are available. It does no I/O."""

from copy import replace
from typing import TYPE_CHECKING

from ..core.repairs import LOSSY_REPAIR_NAMES
from ..policy import Policy
from .backend import FailureKind, ModelKey
from .model_families import apply_model_family, find_model_family
from .policy_config import PolicyConfig
from .providers import get_provider_placement
from .resolution import PolicySource, Resolution

if TYPE_CHECKING:
    from .probing import ModelProfile, ProbeFailure

_MAX_ERROR_LENGTH = 300


def choose_policy(
    key: ModelKey,
    url: str,
    policy_config: PolicyConfig,
    *,
    fit: bool,
    has_sender: bool,
    profile: ModelProfile | None = None,
    failure: ProbeFailure | None = None,
    learned_policy: Policy | None = None,
) -> Resolution:
    """Rank the sources of `PolicySource`. The operator's fields override each.

    Args:
        url: The URL of the request; empty if unknown.
        has_sender: The entry point can send requests to the upstream.
        profile: The last successful search, which stands if a later one failed.
        failure: The requesting client's last failed probe.
    """
    if policy_config.is_final:
        policy = policy_config.policy
        source = PolicySource.OPERATOR
        return Resolution(policy, source, policy_config.reason, key, policy_config)

    server = profile.detected_server.server if profile else failure and failure.server
    has_no_endpoint = failure is not None and failure.kind is FailureKind.NO_ENDPOINT
    can_learn = fit and has_sender and (server is None or has_no_endpoint)
    if can_learn and learned_policy:
        reason = "learned from a rejection"
        source = PolicySource.LEARNED
        return Resolution(
            learned_policy, source, reason, key, policy_config, can_learn=True
        )
    if profile:
        resolution = _resolve_from_profile(key, policy_config, profile)
        return replace(resolution, can_learn=can_learn)

    base_policy = server.base_policy if server else Policy()
    resolution = _resolve_from_names(key, url, policy_config, base_policy, fit=fit)
    reason = resolution.reason
    if failure and not has_no_endpoint:
        reason += f"; probing failed: {failure.reason}"
    return replace(
        resolution,
        reason=reason,
        server=None if has_no_endpoint else server,
        can_learn=can_learn,
    )


def _resolve_from_profile(
    key: ModelKey, policy_config: PolicyConfig, profile: ModelProfile
) -> Resolution:
    server, path_prefix = profile.detected_server
    result = profile.result
    policy = policy_config.apply_overrides(result.policy)
    reason = f"{server.name} renders every probe under it"
    if policy != replace(result.policy, note=policy.note):
        reason = f"fitted to {server.name}, with the configured fields untested"
    if result.error:
        error = result.error[:_MAX_ERROR_LENGTH]
        reason = f"no policy fits what {server.name} renders: {error!a}"
    limitations = tuple(sorted(result.limitations))
    if limitations:
        reason += f"; the model cannot render {', or '.join(limitations)}"
    if lossy_repairs := sorted(policy.repairs & LOSSY_REPAIR_NAMES):
        reason += f"; repairs that discard content: {', '.join(lossy_repairs)}"
    return Resolution(
        policy,
        PolicySource.RENDER_ENDPOINT,
        reason,
        key,
        policy_config,
        server=server,
        path_prefix=path_prefix,
        is_verified=not result.error,
        limitations=limitations,
    )


def _resolve_from_names(
    key: ModelKey, url: str, policy_config: PolicyConfig, policy: Policy, *, fit: bool
) -> Resolution:
    """Adjust `policy` to the provider at `url` and to the model's family."""
    source, reason = PolicySource.DEFAULT, "the default"
    if url:
        placement = get_provider_placement(url, key.model, key.api)
        policy = replace(policy, placement=placement)
        source, reason = PolicySource.URL, "chosen by URL"
    if "placement" in policy_config.explicit_fields:
        reason = "as configured"

    family = find_model_family(url, key.model) if fit else None
    if family:
        policy = apply_model_family(policy, url, key.model, key.api)
        source, reason = PolicySource.MODEL_NAME, f"the name matches {family.name}"
    policy = policy_config.apply_to_default(policy)
    return Resolution(policy, source, reason, key, policy_config)
