"""What /metrics shows to Prometheus."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tunelathe.serve.savings import Savings

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.savings = Savings()
        registry.register(_SavingsCollector(self.savings))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"tunelathe_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"tunelathe_{name}", text, ["version"], registry=registry, buckets=_SECONDS)

        self.requests = counter("requests", "Requests; 499 is a client that left.", "version", "route", "status")
        self.tokens = counter("tokens", "Tokens of prompts and of completions.", "version", "kind")
        self.feedback = counter("feedback", "Replies marked as good, bad or corrected.", "version", "kind")
        self.load_failures = counter("load_failures", "Tries at loading a version that failed.", "version")
        self.unlogged = counter("unlogged_requests", "Requests that the log had no room for.")
        self.fallback_failures = counter("fallback_failures", "Requests that the fallback did not answer.")
        self.drift = Gauge("tunelathe_drift", "1 while the drift alarm defers everything.", registry=registry)
        self.seconds = histogram("request_seconds", "Time to the end of a completion.")
        self.first_token = histogram("first_token_seconds", "Time to a completion's first token.")
        self.in_flight = Gauge("tunelathe_requests_in_flight", "Running or waiting.", ["version"], registry=registry)
        self.serving = Gauge(
            "tunelathe_serving", "1 for the version that gets requests.", ["version"], registry=registry
        )


class _SavingsCollector(Collector):
    def __init__(self, savings: Savings) -> None:
        self._savings = savings

    def collect(self) -> Iterator[Metric]:
        savings = self._savings
        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        yield _family(counter, "traffic", "Chat requests, by what became of them.", "kind", savings.counts)
        yield _family(counter, "traffic_tokens", "Their tokens at the fallback, estimated.", "kind", savings.tokens)
        yield _family(gauge, "answered_share", "What is answered here.", "of", savings.shares)
        yield _family(gauge, "disagreement", "In the audit, with its 95% interval.", "figure", savings.disagreement)


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily], name: str, text: str, label: str, values: Mapping[str, float]
) -> Metric:
    family = kind(f"tunelathe_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
