"""The policy chosen for a request, and where it came from."""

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
    RENDER_ENDPOINT = auto()
    LEARNED = auto()
    MODEL_NAME = auto()
    URL = auto()
    DEFAULT = auto()


class Resolution(Struct, frozen=True, gc=False):
    """The result of resolving one model's policy on one API.

    Attributes:
        reason: Why `policy` was chosen, for the log.
        server: The inference server, if one was identified.
        path_prefix: The path of `server` below `key.upstream`.
        is_verified: `server` rendered every probe under the policy that was found.
        limitations: What the model cannot render under any policy.
        can_learn: Fitting is on and the backend has no known render endpoint.
    """

    policy: Policy
    source: PolicySource
    reason: str
    key: ModelKey
    policy_config: PolicyConfig
    server: InferenceServer | None = None
    path_prefix: str = ""
    is_verified: bool = False
    limitations: tuple[Limitation, ...] = ()
    can_learn: bool = False
