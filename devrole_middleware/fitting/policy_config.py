"""What the operator configured, as opposed to what a backend is found to need."""

from copy import replace
from dataclasses import dataclass

from ..policy import Policy


@dataclass(frozen=True, slots=True, eq=False)
class PolicyConfig:
    """One configured policy. It is hashed by identity, so cache lookups are cheap.

    Attributes:
        policy: The policy that applies if nothing is known about the backend.
        explicit_fields: The fields of `policy` that the operator set.
        is_final: The backend is not probed, because the operator gave a template, a
            whole `Policy` or `off`.
        reason: The origin of a final policy, for the log.
    """

    policy: Policy
    explicit_fields: frozenset[str] = frozenset()
    is_final: bool = False
    reason: str = "as configured"

    def apply_overrides(self, fitted_policy: Policy) -> Policy:
        """Set the explicit fields but `placement`, which was an input of the search."""
        fields = {
            name: getattr(self.policy, name)
            for name in self.explicit_fields - {"placement"}
        }
        if "repairs" in fields:  # fitted levels would enable `reasoning-effort` again
            fields["effort_levels"] = self.policy.effort_levels
            fields["unsupported_features"] = self.policy.unsupported_features
        policy = replace(fitted_policy, **fields)
        if policy.placement == "off" and (
            policy.alternate or policy.repairs or not policy.system_role
        ):
            return replace(policy, placement="keep")  # `off` would ignore them
        return policy

    def apply_to_default(self, default_policy: Policy) -> Policy:
        """Set every explicit field of `default_policy`, `placement` included."""
        if self.is_final:
            return self.policy
        if "placement" in self.explicit_fields:
            default_policy = replace(default_policy, placement=self.policy.placement)
        return self.apply_overrides(default_policy)
