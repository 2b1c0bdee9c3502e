"""The configuration of a proxy."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..settings import Settings
from .logs import LogFormat
from .recorder import Recorder
from .upstream import Upstream
from .validation import RequestValidator

DEFAULT_IDLE_TIMEOUT_SECONDS = 600.0


@dataclass(frozen=True, kw_only=True)
class ProxyConfig:
    """Everything that a worker needs. It is pickled for each worker process.

    Attributes:
        idle_timeout_seconds: The longest wait for the upstream to send or accept
            data. During shutdown, also the longest wait for a client.
        is_verbose: Log accepted requests as well as rejected ones.
        recorder: Saves the bodies of rejected requests.
        should_flatten_tools: Present the tools of each namespace as plain tools.
        template_arguments: Added to the `chat_template_kwargs` of each request that
            has none of them.
        upstream_api_key: Replaces the client's credentials. The empty string only
            removes them, and None forwards them.
        client_api_key: If set, a request without this key gets 401.
    """

    settings: Settings
    upstream: Upstream
    validator: RequestValidator = field(default_factory=RequestValidator)
    idle_timeout_seconds: float = DEFAULT_IDLE_TIMEOUT_SECONDS
    is_verbose: bool = False
    log_format: LogFormat = LogFormat.TEXT
    recorder: Recorder | None = None
    should_flatten_tools: bool = False
    template_arguments: Mapping[str, bool] = field(default_factory=dict)
    upstream_api_key: str | None = field(default=None, repr=False)
    client_api_key: str | None = field(default=None, repr=False)
