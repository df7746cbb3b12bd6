"""Prometheus metrics, for one replica. A label holds a configured server's name or a fixed word, and nothing else."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate

from capgraph.core.diagnostics import MissingExtra

try:
    from prometheus_client import CollectorRegistry, Gauge, Metric, ProcessCollector, generate_latest
    from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
    from prometheus_client.registry import Collector
    from prometheus_client.utils import INF, floatToGoString
except ImportError:
    raise MissingExtra("metrics", "/metrics") from None

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 300, INF)
_GAUGES = {
    "requests": "Requests in progress.",
    "streams": "Open notification streams.",
    "clients": "Clients that this replica holds.",
    "pending_approvals": "Approvals that wait in the store, which every replica reports alike.",
    "store_up": "Whether the store answers.",
    "policy_stale": "Whether a broken edit keeps an older configuration in force.",
}


class Metrics(Collector):
    """Calls are tallied in plain numbers, since the library's own counters take a lock for each addition."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._calls: dict[tuple[str, str, str], int] = defaultdict(int)
        self._errors: dict[str, int] = defaultdict(int)
        self._seconds: dict[str, float] = defaultdict(float)
        self._buckets: dict[str, list[int]] = defaultdict(lambda: [0] * len(_BUCKETS))
        registry.register(self)
        self._gauges = {name: Gauge(f"capgraph_{name}", help, registry=registry) for name, help in _GAUGES.items()}
        self._state = Gauge(
            "capgraph_upstream_state", "1 for a server's state.", ("server", "state"), registry=registry
        )
        self._open = Gauge("capgraph_upstream_requests", "Requests that wait for it.", ("server",), registry=registry)

    def count(self, server: str, method: str, verdict: str, seconds: float, *, failed: bool) -> None:
        self._calls[server, method, verdict] += 1
        if verdict == "allow":
            self._seconds[server] += seconds
            self._buckets[server][bisect_left(_BUCKETS, seconds)] += 1
            if failed:
                self._errors[server] += 1

    def collect(self) -> Iterator[Metric]:
        labels = "server", "method", "verdict"
        calls = CounterMetricFamily("capgraph_calls", "Calls, reads and prompts.", labels=labels)
        errors = CounterMetricFamily("capgraph_call_errors", "Allowed calls that failed.", labels=["server"])
        seconds = HistogramMetricFamily("capgraph_call_seconds", "Allowed calls.", labels=["server"])
        for values, count in self._calls.items():
            calls.add_metric(values, count)
        for server, count in self._errors.items():
            errors.add_metric([server], count)
        for server, counts in self._buckets.items():
            buckets = zip(map(floatToGoString, _BUCKETS), accumulate(counts), strict=True)
            seconds.add_metric([server], [*buckets], self._seconds[server])
        yield from (calls, errors, seconds)

    def render(self, gauges: Mapping[str, float], servers: Mapping[str, tuple[str, int]]) -> bytes:
        """`servers` gives each one's state and its open requests."""
        for name, value in gauges.items():
            self._gauges[name].set(value)
        self._state.clear()
        self._open.clear()
        for server, (state, waiting) in servers.items():
            self._state.labels(server, state).set(1)
            self._open.labels(server).set(waiting)
        return generate_latest(self._registry)
