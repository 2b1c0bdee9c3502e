"""A model-based test of the policy cache, driven through the resolver."""

from math import inf

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)

from devrole_middleware.fitting import probing
from devrole_middleware.fitting.backend import HTTPResponse
from devrole_middleware.fitting.policy_search import ProbeResult
from devrole_middleware.fitting.probes import Rejection, build_probe_request
from devrole_middleware.fitting.resolver import PROFILE_TTL_SECONDS
from devrole_middleware.policy import Policy

from ..support.resolver import URL, ResolverHarness, summarize_policy

# None equals the unfitted default.
CORRECT_POLICIES = {
    "gemma": ("rename", False, True),
    "gemma3": ("rename", True, True),
    "qwen3": ("rename", True, False),
}
VALID_HEADERS = {"authorization": "key", "user-agent": "agent"}
MAX_BACKOFF_SECONDS = 3600

KINDS = st.sampled_from(["llama.cpp", "ollama", "vllm"])
TEMPLATE_NAMES = st.sampled_from(list(CORRECT_POLICIES))
# A status, or None for a timeout; and the number of requests that succeed before it.
FAULTS = st.tuples(
    st.sampled_from([302, 400, 401, 403, 404, 429, 500, 502, 503, None]),
    st.just(0) | st.integers(1, 8),
)


async def search_two_probes(render, base_policy, api):
    """Replace the policy search with a short one, so that many examples can run."""
    results = await render(
        [build_probe_request(sequence, api) for sequence in ("SU", "UU")]
    )
    rejects_system, rejects_run = (isinstance(each, Rejection) for each in results)
    policy = Policy("rename", system_role=not rejects_system, alternate=rejects_run)
    return ProbeResult(policy)


def create_fault_injector(harness, fault):
    status, success_count = fault or (None, inf)
    last_success_index = harness.request_count + success_count

    def inject_fault(request):
        if harness.request_count <= last_success_index:
            return None
        if status is None:
            raise TimeoutError
        return HTTPResponse(status, b"{}")

    return inject_fault


class CacheMachine(RuleBasedStateMachine):
    """Sends a valid client's requests to two resolvers, and other clients' to one.

    Their servers restart and fail in the same way. After each rule, the valid client
    may send a request. It must get the policy that it gets alone, or the correct one.
    """

    @initialize(kind=KINDS, template=TEMPLATE_NAMES)
    def create_resolvers(self, kind, template):
        self.shared = ResolverHarness(kind, {"m": template})
        self.isolated = ResolverHarness(kind, {"m": template})
        self.policy_history = [CORRECT_POLICIES[template]]
        self.server_fault = None
        self.change_time = -inf

    # No sum of these steps reaches the refresh margin, whose background thread would
    # race with the rules. test_resolver.py covers it.
    @rule(
        seconds=st.sampled_from([1 / 32, PROFILE_TTL_SECONDS, 10, MAX_BACKOFF_SECONDS]),
        is_checked=st.booleans(),
    )
    def advance_clock(self, seconds, is_checked):
        self.shared.now += seconds
        self.isolated.now += seconds
        if is_checked:
            self.check_valid_request()

    @rule(
        kind=KINDS,
        template=TEMPLATE_NAMES,
        is_invalidated=st.booleans(),
        is_checked=st.booleans(),
    )
    def restart_server(self, kind, template, is_invalidated, is_checked):
        self.policy_history.append(CORRECT_POLICIES[template])
        self.server_fault = None
        self.change_time = -inf if is_invalidated else self.shared.now
        for harness in (self.shared, self.isolated):
            harness.server.kind = kind
            harness.server.templates = {"m": template}
            if is_invalidated:
                harness.resolver.invalidate_upstream(URL)
        if is_checked:
            self.check_valid_request()

    @rule(fault=st.none() | FAULTS, is_checked=st.booleans())
    def set_server_fault(self, fault, is_checked):
        self.server_fault = fault
        self.change_time = self.shared.now
        if is_checked:
            self.check_valid_request()

    @rule(
        field=st.sampled_from(
            ["authorization", "cookie", "origin", "num_ctx", "model"]
        ),
        values=st.lists(st.integers(0, 3), min_size=1, max_size=5),
        fault=FAULTS,
        is_checked=st.booleans(),
    )
    def send_bad_requests(self, field, values, fault, is_checked):
        for value in values:
            self.send_bad_request(field, value, fault)
        if is_checked:
            self.check_valid_request()

    def send_bad_request(self, field, value, fault):
        """Resolve for a client whose `value` of `field` causes `fault`."""
        model = f"absent{value}" if field == "model" else "m"
        headers = dict(VALID_HEADERS)
        load_options = None
        if field == "num_ctx":
            load_options = {"options": {"num_ctx": value}}
        elif field != "model":
            headers[field] = f"bad{value}"

        inject_client_fault = create_fault_injector(self.shared, fault)
        inject_server_fault = create_fault_injector(self.shared, self.server_fault)

        def inject_faults(request):
            is_header_omitted = field in headers and field not in request.headers
            client_fault = None if is_header_omitted else inject_client_fault(request)
            return client_fault or inject_server_fault(request)

        self.shared.server.intercept = inject_faults
        self.shared.resolve_policy(model, headers, load_options=load_options)

    def check_valid_request(self):
        for harness in (self.shared, self.isolated):
            harness.server.intercept = create_fault_injector(harness, self.server_fault)
        actual = self.shared.resolve_policy(headers=VALID_HEADERS)
        alone = self.isolated.resolve_policy(headers=VALID_HEADERS)
        correct_policy = self.policy_history[-1]

        assert actual.is_verified or not alone.is_verified
        if actual.is_verified:
            assert summarize_policy(actual) in self.policy_history
        stable_seconds = 0 if self.server_fault else self.shared.now - self.change_time
        if stable_seconds >= PROFILE_TTL_SECONDS:
            assert summarize_policy(actual) in (summarize_policy(alone), correct_policy)
        if stable_seconds >= MAX_BACKOFF_SECONDS:
            assert summarize_policy(actual) == correct_policy


def test_no_client_makes_another_clients_policy_worse(monkeypatch):
    monkeypatch.setattr(probing, "search_policy", search_two_probes)
    run_state_machine_as_test(CacheMachine, settings=settings(stateful_step_count=10))
