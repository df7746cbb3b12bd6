"""What a turn costs with many tools: building the request, sending it, reading the reply and running its call."""

from benchmarks.conversation import FRAMEWORKS, USE, drive, each
from benchmarks.drivers.job import definition
from benchmarks.measure import Row
from tests.support.models import call

TURNS = 20
SEARCHES = 10


def finding(who, tools):
    """A script that searches for a tool by three words and then calls it, again and again."""
    script = []
    for number in range(1, tools, tools // SEARCHES):
        name = definition(number)[0]
        query = "{} {} w{}".format(*name.split("_"))
        if who == "capgraph":
            script += [call("ToolSearch", query=query), call(name, id="1")]
        else:
            script += [call("tool_search", query=query), call("call_tool", name=name, arguments={"id": "1"})]
    return script


def rows():
    ours, *_ = loaded = [drive(who, 1_000, "loaded", [USE] * TURNS) for who in ("capgraph", *FRAMEWORKS)]
    for clock, title in (("cpu", "CPU"), ("wall", "Time")):
        best, peer = min((each(readings, clock), who) for who, readings in zip(FRAMEWORKS, loaded[1:], strict=True))
        yield Row(f"{title} a turn, 1,000 tools loaded", "ms", each(ours, clock), peer, best, at_most=1 / 20)

    ours, theirs = (drive(who, 10_000, "deferred", [USE] * TURNS) for who in ("capgraph", "langchain"))
    for clock, title in (("cpu", "CPU"), ("wall", "Time")):
        measure = f"{title} a turn, 10,000 tools deferred"
        yield Row(measure, "ms", each(ours, clock), "langchain", each(theirs, clock), at_most=1 / 4)

    ours, theirs = (
        drive(who, 10_000, "deferred", finding(who, 10_000), runs=SEARCHES) for who in ("capgraph", "langchain")
    )
    mine, peer = (each(readings, turns=2) / 2 for readings in (ours, theirs))
    yield Row("CPU a turn, searching and loading among 10,000", "ms", mine, "langchain", peer, at_most=1 / 4)
    yield Row("CPU of that whole run, with launch and indexing", "ms", ours[-1].cpu, "langchain", theirs[-1].cpu)
    yield Row("Peak memory of that run", "MiB", ours[-1].memory, "langchain", theirs[-1].memory)
