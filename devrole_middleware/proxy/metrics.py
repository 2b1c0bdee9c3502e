"""Prometheus metrics. No label contains a value that a client chose."""

import os
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.samples import Sample

from ..fitting.learning.learner import LearningEvent
from ..request import RewriteResult

_COUNTER_BY_LEARNING_EVENT = {
    LearningEvent.SYNTHETIC_REQUEST: (
        "synthetic_requests",
        "Generation requests sent to find the cause of a rejection.",
    ),
    LearningEvent.RETRY: ("retries", "Requests sent again after a rejection."),
    LearningEvent.POLICY_LEARNED: (
        "learned_policies",
        "Policies learned from rejections.",
    ),
}


@dataclass(frozen=True)
class RequestCounts:
    """The totals of one process. `request_count` covers only the four APIs' routes."""

    request_count: int
    rewritten_count: int
    rejected_count: int
    upstream_failure_count: int


class Metrics:
    """The counters of one worker."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._requests = self._create_counter(
            "requests", "Responses from the upstream.", "api", "status"
        )
        self._rewrites = self._create_counter(
            "rewrites", "Requests rewritten.", "api", "placement"
        )
        self._instructions = self._create_counter(
            "instructions", "Instructions moved or renamed.", "action"
        )
        self._failures = self._create_counter(
            "upstream_failures", "Upstream connection failures and timeouts.", "status"
        )
        self._learning_counters = {
            event: self._create_counter(name, description)
            for event, (name, description) in _COUNTER_BY_LEARNING_EVENT.items()
        }
        self._rejected_count = 0
        self._rewrite_seconds = Histogram(
            "devrole_rewrite_seconds",
            "Time to parse and rewrite a request.",
            buckets=(1e-4, 1e-3, 1e-2, 0.1, 1),
            registry=self._registry,
        )

    def count_request(self, api: str, status: int) -> None:
        self._requests.labels(api, status).inc()

    def count_rewrite(self, result: RewriteResult) -> None:
        api = result.request.dialect.api
        self._rewrites.labels(api, result.policy.placement).inc()
        self._rewrite_seconds.observe(result.report.seconds)
        for action in ("folded", "hoisted", "noted", "renamed"):
            count = getattr(result.report, action)
            if count:
                self._instructions.labels(action).inc(count)

    def count_failure(self, status: int) -> None:
        self._failures.labels(status).inc()

    def count_learning_event(self, event: LearningEvent) -> None:
        self._learning_counters[event].inc()

    def count_rejection(self) -> None:
        self._rejected_count += 1

    def get_counts(self) -> RequestCounts:
        request_count = 0
        for sample in _list_totals(self._requests):
            if sample.labels["api"] != "other":
                request_count += int(sample.value)
        return RequestCounts(
            request_count=request_count,
            rewritten_count=_sum_totals(self._rewrites),
            rejected_count=self._rejected_count,
            upstream_failure_count=_sum_totals(self._failures),
        )

    def format_exposition(self) -> bytes:
        """Return the metrics of all workers in Prometheus's text format."""
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self._registry)
        registry = CollectorRegistry()
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)

    def _create_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"devrole_{name}", description, labels, registry=self._registry)


def _list_totals(counter: Counter) -> list[Sample]:
    """Return the total of `counter` for each combination of label values."""
    [metric] = counter.collect()
    return [sample for sample in metric.samples if sample.name.endswith("_total")]


def _sum_totals(counter: Counter) -> int:
    return sum(int(sample.value) for sample in _list_totals(counter))
