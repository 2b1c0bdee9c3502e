"""Builds a resolution from the best source that is available. It does no I/O."""

from copy import replace
from typing import TYPE_CHECKING

from ..policy import Policy
from ..repairs import LOSSY_FEATURES, LOSSY_REPAIR_NAMES
from .backend import FailureKind, ModelKey
from .model_families import apply_model_family, find_model_family
from .policy_config import PolicyConfig
from .policy_search import TOOL_TEMPLATE_ADVICE, Limitation
from .providers import get_provider_placement
from .resolution import PolicySource, Resolution

if TYPE_CHECKING:
    from .probing import ModelProfile, ProbeFailure

_MAX_ERROR_LENGTH = 300


def resolve_from_profile(
    key: ModelKey, policy_config: PolicyConfig, profile: ModelProfile
) -> Resolution:
    """Return the probed policy, with the operator's fields in place of its own."""
    server, path_prefix, served_model = profile.detected_server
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
    if Limitation.TOOL_RESULTS in limitations:
        reason += f" ({TOOL_TEMPLATE_ADVICE})"
    lossy_repairs = [
        *sorted(policy.repairs & LOSSY_REPAIR_NAMES),
        *sorted(policy.unsupported_features & LOSSY_FEATURES),
    ]
    if lossy_repairs:
        reason += f"; repairs that discard content: {', '.join(lossy_repairs)}"
    return Resolution(
        policy,
        PolicySource.RENDER_ENDPOINT,
        reason,
        key,
        policy_config,
        server=server,
        path_prefix=path_prefix,
        served_model=served_model,
        is_verified=not result.error,
        limitations=limitations,
        learning_key=hash((key, policy_config, profile.fingerprint)),
    )


def resolve_from_names(
    key: ModelKey,
    url: str,
    policy_config: PolicyConfig,
    failure: ProbeFailure | None,
    *,
    fit: bool,
) -> Resolution:
    """Guess the policy from the provider at `url` and from the model's family.

    Args:
        url: The URL of the request; empty if unknown.
        failure: The requesting client's last failed probe.
        fit: False to ignore the model's name, and to allow no correction.
    """
    server = failure.server if failure else None
    policy = server.base_policy if server else Policy()
    source, reason = PolicySource.DEFAULT, "the default"
    if url:
        placement = get_provider_placement(url, key.model, key.api)
        policy = replace(policy, placement=placement)
        source, reason = PolicySource.URL, "chosen by URL"
    if "placement" in policy_config.explicit_fields:
        reason = "as configured"
    unnamed_policy = policy_config.apply_to_default(policy)

    family = find_model_family(url, key.model) if fit else None
    if family:
        policy = apply_model_family(policy, url, key.model, key.api)
        source, reason = PolicySource.MODEL_NAME, f"the name matches {family.name}"
    policy = policy_config.apply_to_default(policy)

    if failure and failure.kind is FailureKind.NO_ENDPOINT:
        server = None
    elif failure:
        reason += f"; probing failed: {failure.reason}"
    can_learn = fit and policy.placement != "off"
    return Resolution(
        policy,
        source,
        reason,
        key,
        policy_config,
        server=server,
        unnamed_policy=None if unnamed_policy == policy else unnamed_policy,
        learning_key=hash((key, policy_config, policy)) if can_learn else None,
    )
