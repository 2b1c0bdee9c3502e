"""Prometheus metrics. No label contains a value that a client chose."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from ..fitting.learning.learner import LearningEvent
from ..request.rewriting import RewriteResult

_COUNTER_BY_LEARNING_EVENT = {
    LearningEvent.SYNTHETIC_REQUEST: (
        "synthetic_requests",
        "Generation requests sent to find the cause of a rejection.",
    ),
    LearningEvent.RETRY: ("retries", "Requests sent again under a learned policy."),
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
            event: Counter(f"devrole_{name}", description, registry=self._registry)
            for event, (name, description) in _COUNTER_BY_LEARNING_EVENT.items()
        }
        self._rejections_in_body = 0
        self._rewrite_seconds = Histogram(
            "devrole_rewrite_seconds",
            "Time to parse and rewrite a request.",
            buckets=(1e-4, 1e-3, 1e-2, 0.1, 1),
            registry=self._registry,
        )

    def count_request(self, api: str, status: int) -> None:
        self._requests(api, status).inc()

    def count_rewrite(self, result: RewriteResult) -> None:
        self._rewrites(result.request.dialect.api, result.policy.placement).inc()
        self._rewrite_seconds.observe(result.seconds)
        for action, count in result.count_actions().items():
            if count and action != "removed":
                self._instructions(action).inc(count)

    def count_failure(self, status: int) -> None:
        self._failures(status).inc()

    def count_learning_event(self, event: LearningEvent) -> None:
        self._learning_counters[event].inc()

    def count_rejection_in_body(self) -> None:
        """Count a 200 response whose body or first event is an error."""
        self._rejections_in_body += 1

    def get_counts(self) -> RequestCounts:
        responses = [
            (int(labels["status"]), count)
            for labels, count in self._list_samples("requests")
            if labels["api"] != "other"
        ]
        error_count = sum(count for status, count in responses if status >= 400)
        return RequestCounts(
            request_count=sum(count for _, count in responses),
            rewritten_count=self._sum_samples("rewrites"),
            rejected_count=error_count + self._rejections_in_body,
            upstream_failure_count=self._sum_samples("upstream_failures"),
        )

    def format_exposition(self) -> bytes:
        """Return the metrics of all workers in Prometheus's text format."""
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self._registry)
        registry = CollectorRegistry()
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)

    def _create_counter(
        self, name: str, description: str, *label_names: str
    ) -> Callable[..., Counter]:
        """Register a counter, and return a function from label values to its child."""
        counter = Counter(
            f"devrole_{name}", description, label_names, registry=self._registry
        )
        return cache(counter.labels)  # `labels` costs more than `inc`

    def _list_samples(self, name: str) -> list[tuple[dict[str, str], int]]:
        return [
            (sample.labels, int(sample.value))
            for metric in self._registry.collect()
            for sample in metric.samples
            if sample.name == f"devrole_{name}_total"
        ]

    def _sum_samples(self, name: str) -> int:
        return sum(count for _, count in self._list_samples(name))
