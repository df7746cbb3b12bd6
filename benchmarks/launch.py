"""From starting the interpreter to the first request, and the peak memory of a run of one call. No MCP."""

from functools import partial
from statistics import median

from benchmarks.conversation import FRAMEWORKS, USE, converse, drive
from benchmarks.measure import CAPGRAPH, Row, new_folder
from tests.support.models import call

ROUNDS = 5


def command_line():
    root = new_folder()
    (root / "a.txt").write_text("hello")
    command = [*CAPGRAPH, "run", "Go.", "--model", "claude-opus-5", "--base-url"]
    return converse(lambda url: [*command, url], [call("Read", file_path="a.txt")], root)[0]


def rows():
    ours = {"library": partial(drive, "capgraph", 10, "loaded", [USE]), "`capgraph run`": command_line}
    programs = ours | {who: partial(drive, who, 10, "loaded", [USE]) for who in FRAMEWORKS}
    _warming, *rounds = [{who: program() for who, program in programs.items()} for _ in range(1 + ROUNDS)]
    for title, unit, pick, target in (
        ("Launch to first request", "ms", lambda readings: readings[0].wall, 1 / 5),
        ("CPU to first request", "ms", lambda readings: readings[0].cpu, None),
        ("Peak memory", "MiB", lambda readings: readings[-1].memory, 1 / 2),
    ):
        figures = {who: median(pick(round[who]) for round in rounds) for who in programs}
        best = min(FRAMEWORKS, key=figures.get)
        for who in ours:
            yield Row(f"{title}, {who}", unit, figures[who], best, figures[best], at_most=target)
