"""Prometheus metrics, for one replica. A label holds a configured server's name or a fixed word, and nothing else."""

from collections.abc import Mapping
from functools import cache

from capgraph.core.diagnostics import MissingExtra

try:
    from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
except ImportError:
    raise MissingExtra("metrics", "/metrics") from None

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 300)
_GAUGES = {
    "requests": "Requests in progress.",
    "streams": "Open notification streams.",
    "clients": "Clients that this replica holds.",
    "pending_approvals": "Approvals that wait in the store, which every replica reports alike.",
    "store_up": "Whether the store answers.",
    "policy_stale": "Whether a broken edit keeps an older configuration in force.",
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        calls = Counter(
            "capgraph_calls", "Calls, reads and prompts.", ("server", "method", "verdict"), registry=registry
        )
        errors = Counter("capgraph_call_errors", "Allowed calls that failed.", ("server",), registry=registry)
        seconds = Histogram("capgraph_call_seconds", "Allowed calls.", ("server",), buckets=_BUCKETS, registry=registry)
        self._calls, self._errors, self._seconds = cache(calls.labels), cache(errors.labels), cache(seconds.labels)
        self._gauges = {name: Gauge(f"capgraph_{name}", help, registry=registry) for name, help in _GAUGES.items()}
        self._state = Gauge(
            "capgraph_upstream_state", "1 for a server's state.", ("server", "state"), registry=registry
        )
        self._open = Gauge("capgraph_upstream_requests", "Requests that wait for it.", ("server",), registry=registry)

    def count(self, server: str, method: str, verdict: str, seconds: float, *, failed: bool) -> None:
        self._calls(server, method, verdict).inc()
        if verdict == "allow":
            self._seconds(server).observe(seconds)
            if failed:
                self._errors(server).inc()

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
