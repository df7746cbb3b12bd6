"""The benchmarks' own machinery. Nothing here is timed."""

import importlib

import pytest

from benchmarks import run
from benchmarks.conversation import USE, drive
from benchmarks.measure import Row
from benchmarks.turns import SEARCHES, finding
from tests.support.models import call


@pytest.mark.parametrize("name", run.BENCHMARKS)
def test_each_benchmark_imports(name):
    assert callable(importlib.import_module(f"benchmarks.{name}").rows)


def test_the_table_holds_each_ratio_against_its_target():
    rows = [
        Row("time", "ms", 2, "peer", 90, at_most=1 / 20),
        Row("memory", "MiB", 41.25, "peer", 79, at_most=1 / 2),
        Row("rate", "calls/s", 450, "peer", 300, at_least=2),
        Row("noise", "ms", 14, "a difference", -28, at_most=1),
        Row("untargeted", "", 1200, "peer", 100),
    ]
    assert [run.cells("b", row)[-2:] for row in rows] == [
        ("1/45", "≤ 1/20, met"),
        ("0.52", "≤ 1/2, MISSED"),
        ("1.50", "≥ 2, MISSED"),
        ("-0.50", "≤ 1, MISSED"),
        ("12", ""),
    ]


def test_the_driver_finds_and_runs_its_tools():
    readings = drive("capgraph", 100, "deferred", [USE, *finding("capgraph", 100)], runs=1 + SEARCHES)
    assert 0 < readings[0].cpu < readings[-1].cpu


def test_a_refused_call_is_not_taken_for_a_fast_one():
    with pytest.raises(RuntimeError, match="ran 0 tools of 1"):
        drive("capgraph", 2, "loaded", [call("no_such_tool")])
