"""The policy chosen for a request, built from the best source that is available."""

from collections.abc import Hashable
from copy import replace
from enum import StrEnum, auto
from typing import TYPE_CHECKING

from msgspec import Struct

from ..policy import Policy
from ..repairs import LOSSY_FEATURES, LOSSY_REPAIR_NAMES
from .backend import FailureKind, ModelKey
from .model_families import find_model_family
from .policy_config import PolicyConfig
from .providers import get_provider_placement

if TYPE_CHECKING:
    from .probing import ModelProfile, ProbeFailure
    from .servers.base import InferenceServer

TOOL_TEMPLATE_ADVICE = "for tools, serve a model or a chat template that supports them"
_MAX_ERROR_LENGTH = 300


class Limitation(StrEnum):
    """What a model cannot render under any policy."""

    TOOL_RESULTS = "tool calls and results"
    IMAGES = "images"


class PolicySource(StrEnum):
    """The sources of a policy, in order of precedence."""

    OPERATOR = auto()  # includes a configured template
    LEARNED = auto()  # a correction of one of the sources below
    RENDER_ENDPOINT = auto()
    MODEL_NAME = auto()
    URL = auto()
    DEFAULT = auto()


class Resolution(Struct, frozen=True, gc=False):
    """The result of resolving one model's policy on one API.

    Attributes:
        reason: Why `policy` was chosen, for the log.
        server: The inference server, if one was identified.
        is_verified: `server` rendered every probe under the policy that was found.
        limitations: What the model cannot render under any policy.
        unnamed_policy: `policy` without the changes that the model's name made. None
            if it has no such changes.
        learning_key: Identifies the evidence for `policy`. A correction applies while
            this is unchanged. None if no rejection may correct `policy`.
    """

    policy: Policy
    source: PolicySource
    reason: str
    key: ModelKey
    policy_config: PolicyConfig
    server: InferenceServer | None = None
    is_verified: bool = False
    limitations: tuple[Limitation, ...] = ()
    unnamed_policy: Policy | None = None
    learning_key: Hashable = None

    def with_learned_policy(self, policy: Policy) -> Resolution:
        """Return this resolution as corrected by a search that found `policy`."""
        unnamed_policy = None
        if self.unnamed_policy:
            name_repairs = self.policy.repairs - self.unnamed_policy.repairs
            unnamed_policy = replace(policy, repairs=policy.repairs - name_repairs)
            if self.policy.alternate and not self.unnamed_policy.alternate:
                unnamed_policy = replace(unnamed_policy, alternate=False)
            if self.unnamed_policy.system_role and not self.policy.system_role:
                unnamed_policy = replace(unnamed_policy, system_role=True)
        return replace(
            self,
            policy=policy,
            source=PolicySource.LEARNED,
            reason="learned from a rejection",
            unnamed_policy=None if unnamed_policy == policy else unnamed_policy,
        )


def resolve_from_profile(
    key: ModelKey, policy_config: PolicyConfig, profile: ModelProfile
) -> Resolution:
    """Return the probed policy, with the operator's fields in place of its own."""
    server = profile.server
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
        policy = family.add_requirements(policy)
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
