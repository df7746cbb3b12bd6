"""capgraph against itself on a job a tenth the size. What must be done once may grow tenfold, and a turn not at all."""

import json

from benchmarks.conversation import USE, drive, each
from benchmarks.decide import many_rules
from benchmarks.measure import Row, new_folder
from tests.support.models import call

TURNS = 100
LINEAR = 10
FLAT = 1.5
"""The same, but for noise."""


def of_tools():
    script = [call("ToolSearch", query="invoice"), *[USE] * TURNS]  # the search waits for the index to be built
    drive("capgraph", 2, "deferred", script, runs=TURNS)  # a first run loads the table of models, which takes memory
    base, small, large = (drive("capgraph", count, "deferred", script, runs=TURNS) for count in (2, 1_000, 10_000))
    against = "1,000 tools"
    yield Row("CPU a turn, 10,000 tools deferred", "ms", each(large), against, each(small), at_most=FLAT)
    yield Row("CPU to the first request, 10,000 tools", "ms", large[0].cpu, against, small[0].cpu, at_most=LINEAR)
    yield Row("CPU of the run, with indexing", "ms", large[-1].cpu, against, small[-1].cpu, at_most=LINEAR)
    yield Row("Peak memory, 10,000 tools", "MiB", large[-1].memory, against, small[-1].memory, at_most=LINEAR)
    added = [readings[-1].memory - base[-1].memory for readings in (large, small)]
    yield Row("Of which the tools and their index", "MiB", added[0], against, added[1])


def of_turns():
    run = drive("capgraph", 10, "loaded", [USE] * 1_000)
    yield Row("CPU a turn, about turn 1,000", "ms", each(run[-100:]), "turn 100", each(run[50:150]), at_most=FLAT)
    yield Row("CPU of 1,000 turns", "ms", run[1_000].cpu, "100 turns", run[100].cpu, at_most=LINEAR)
    yield Row("Peak memory, 1,000 turns", "MiB", run[1_000].memory, "100 turns", run[100].memory, at_most=FLAT)


def of_rules():
    def run(count):
        root = new_folder()
        (root / "a.txt").write_text("hello")
        (root / ".claude").mkdir()
        (root / ".claude/settings.json").write_text(json.dumps({"permissions": many_rules(count)}))
        script = [USE, call("Read", file_path="a.txt")] * TURNS
        return drive("capgraph", 100, "loaded", script, runs=TURNS, root=root)

    small, large, against = run(100), run(1_000), "100 rules"
    turn = [each(readings, turns=2) / 2 for readings in (large, small)]
    yield Row("CPU a turn, 1,000 rules", "ms", turn[0], against, turn[1], at_most=FLAT)
    yield Row("CPU to the first request, 1,000 rules", "ms", large[0].cpu, against, small[0].cpu, at_most=LINEAR)
    yield Row("Peak memory, 1,000 rules", "MiB", large[-1].memory, against, small[-1].memory, at_most=FLAT)


def rows():
    for family in (of_tools, of_turns, of_rules):
        yield from family()
