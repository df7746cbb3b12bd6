"""Prometheus metrics, for one replica. A label holds a configured server's name or a fixed word, and nothing else."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate
from math import inf
from types import SimpleNamespace

from capgraph.core.calls import Done, Outcome, Refused
from capgraph.core.diagnostics import MissingExtra

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 300, inf)


class Metrics:
    """Calls are tallied in plain numbers, since the library's own counters take a lock for each addition."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, str, str], int] = defaultdict(int)
        self._errors: Counter[str] = Counter()
        self._seconds: dict[str, float] = defaultdict(float)
        self._buckets: dict[str, list[int]] = defaultdict(lambda: [0] * len(_BUCKETS))

    def count(self, server: str, method: str, outcome: Outcome, seconds: float) -> None:
        if isinstance(outcome, Done):
            self._calls[server, method, "allow"] += 1
            self._seconds[server] += seconds
            self._buckets[server][bisect_left(_BUCKETS, seconds)] += 1
            if outcome.result.is_error:
                self._errors[server] += 1
        elif isinstance(outcome, Refused):
            self._calls[server, method, "deny" if outcome.decision else "invalid"] += 1
        else:
            self._calls[server, method, "ask"] += 1

    def render(
        self,
        gauges: Iterable[tuple[str, str, float]],
        servers: Mapping[str, tuple[str, int]],
        visible: Collection[str] | None,
    ) -> bytes:
        """A gauge is a name, a help text and a value. `servers` gives each server's state and its open requests.

        With `visible`, the series of all other servers are left out.
        """
        try:
            from prometheus_client import PROCESS_COLLECTOR, generate_latest
            from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
            from prometheus_client.utils import floatToGoString
        except ImportError:
            raise MissingExtra("metrics", "/metrics") from None

        calls = CounterMetricFamily(
            "capgraph_calls", "Calls, reads and prompts.", labels=["server", "method", "verdict"]
        )
        errors = CounterMetricFamily("capgraph_call_errors", "Allowed calls that failed.", labels=["server"])
        seconds = HistogramMetricFamily("capgraph_call_seconds", "Allowed calls.", labels=["server"])
        states = GaugeMetricFamily("capgraph_upstream_state", "1 for a server's state.", labels=["server", "state"])
        waiting = GaugeMetricFamily("capgraph_upstream_requests", "Requests that wait for it.", labels=["server"])
        for labels, count in self._calls.items():
            calls.add_metric(labels, count)
        for server, count in self._errors.items():
            errors.add_metric([server], count)
        for server, counts in self._buckets.items():
            buckets = zip(map(floatToGoString, _BUCKETS), accumulate(counts), strict=True)
            seconds.add_metric([server], [*buckets], self._seconds[server])
        for server, (state, count) in servers.items():
            states.add_metric([server, state], 1)
            waiting.add_metric([server], count)
        families = [calls, errors, seconds, states, waiting]
        if visible is not None:
            shown = {"", *visible}  # a call of a built-in, or of an unknown tool, has no server
            for family in families:
                family.samples = [sample for sample in family.samples if sample.labels["server"] in shown]
        families += PROCESS_COLLECTOR.collect()
        families += (GaugeMetricFamily(f"capgraph_{name}", help, value) for name, help, value in gauges)
        return generate_latest(SimpleNamespace(collect=lambda: families))
