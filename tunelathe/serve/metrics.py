"""What /metrics shows to Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"tunelathe_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"tunelathe_{name}", text, ["version"], registry=registry, buckets=_SECONDS)

        self.requests = counter("requests", "Requests; 499 is a client that left.", "version", "route", "status")
        self.tokens = counter("tokens", "Tokens of prompts and of completions.", "version", "kind")
        self.feedback = counter("feedback", "Replies marked as good, bad or corrected.", "version", "kind")
        self.load_failures = counter("load_failures", "Tries at loading a version that failed.", "version")
        self.unlogged = counter("unlogged_requests", "Requests that the log had no room for.")
        self.seconds = histogram("request_seconds", "Time to the end of a completion.")
        self.first_token = histogram("first_token_seconds", "Time to a completion's first token.")
        self.in_flight = Gauge("tunelathe_requests_in_flight", "Running or waiting.", ["version"], registry=registry)
        self.serving = Gauge(
            "tunelathe_serving", "1 for the version that gets requests.", ["version"], registry=registry
        )
