"""A resolver in front of a FakeInferenceServer, with a clock that tests advance."""

from devrole_middleware.fitting.backend import Backend
from devrole_middleware.fitting.blocking import run_blocking
from devrole_middleware.fitting.policy_config import PolicyConfig
from devrole_middleware.fitting.resolver import PolicyResolver
from devrole_middleware.fitting.senders import AsyncSender, BlockingSender
from devrole_middleware.policy import Policy

from .fake_inference_server import FakeInferenceServer

URL = "http://upstream.test:8080/v1/chat/completions"
DEFAULT_CONFIG = PolicyConfig(Policy())
# What `summarize_policy` returns for each template, and with no probe.
GEMMA = "hoist", False, True
QWEN3 = "rename", True, False
UNFITTED = "hoist", True, False


def summarize_policy(resolution):
    """Return the placement, `system_role` and `alternate` of `resolution`."""
    policy = resolution.policy
    return policy.placement, policy.system_role, policy.alternate


class ResolverHarness:
    def __init__(self, kind, templates, key=None, *, url=URL, fit=True):
        self.now = 1000.0
        self.log_lines = []
        self.url = url
        self.server = FakeInferenceServer(kind, templates, key)
        self.resolver = PolicyResolver(
            fit=fit, log=self.log_lines.append, clock=lambda: self.now
        )

    @property
    def request_count(self):
        return len(self.server.received_requests)

    def resolve_policy(
        self, model="m", headers=None, *, api="chat", config=DEFAULT_CONFIG, **options
    ):
        backend = Backend(
            self.url, BlockingSender(self.server.send), (headers or {}).items()
        )
        return run_blocking(
            self.resolver.resolve_policy(model, api, config, backend, **options)
        )

    async def resolve_policy_async(self, model="m", headers=None):
        backend = Backend(
            self.url, AsyncSender(self.server.send_async), (headers or {}).items()
        )
        return await self.resolver.resolve_policy(
            model, "chat", DEFAULT_CONFIG, backend
        )
