"""The policy chosen for a request, and where it came from."""

from collections.abc import Hashable
from copy import replace
from enum import StrEnum, auto
from typing import TYPE_CHECKING

from msgspec import Struct

from ..policy import Policy
from .backend import ModelKey
from .policy_config import PolicyConfig

if TYPE_CHECKING:
    from .policy_search import Limitation
    from .servers.base import InferenceServer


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
        path_prefix: The path of `server` below `key.upstream`.
        served_model: The name that `server` has for the model, if not `key.model`.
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
    path_prefix: str = ""
    served_model: str = ""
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
