"""Servers that misbehave, a seeded plan of calls to them, and the accounts that must add up afterwards."""

import asyncio
import gc
import json
import os
import random
import time
from collections import Counter
from dataclasses import dataclass
from statistics import median_low

from tests.support.servers import ServerLog, definition, entry, is_alive, until

CALLS = int(os.environ.get("CHAOS_CALLS", 400))
SEED = int(os.environ.get("CHAOS_SEED", 1))
ROUNDS = 10 if CALLS >= 5_000 else 4
MEGABYTE = 2**20

_TOOLS = ["work", "purge", "deploy", definition("count", schema={"type": "object", "required": ["items"]})]
_WILD = [*_TOOLS, "die", "flood", "big", "change"]
_CALM = ("legacy", "modern", "chatty", "mumbling")


@dataclass
class Planned:
    kind: str
    tool: str
    arguments: dict
    expect: str
    """`echo` must succeed, `error` must fail, `either` is for a server that may die, and `any` is not looked at."""


class Chaos:
    """What it keeps for each call is one byte, so that it does not grow beside the process that it measures."""

    def __init__(self, project, calls=CALLS):
        self.calls, self.random = calls, random.Random(SEED)
        self.log = ServerLog(project.root.parent / "servers.log")
        self.kinds, self.samples = Counter(), []
        self._results, self._echoed = bytearray(calls), bytearray(calls)
        self._started = time.monotonic()
        servers = {
            "legacy": entry(_TOOLS, log=self.log),
            "modern": entry(_TOOLS, log=self.log, protocol="modern"),
            "chatty": entry(_TOOLS, log=self.log, junk="a line of junk {\n"),
            "mumbling": entry(_TOOLS, log=self.log, junk='junk with no newline {"id": '),
            "wild": entry(_WILD, log=self.log, child=True),
            "stuck": entry(["hang"], log=self.log) | {"call_timeout": 0.05},
        }
        project.write(".mcp.json", {"mcpServers": servers})
        project.permissions(
            allow=[f"mcp__{name}" for name in servers],
            ask=["mcp__*__deploy"],
            deny=["mcp__*__purge", "mcp__*__work(to:forbidden)"],
        )

    def rounds(self):
        """Each is an iterator of (serial number, call), with every fault in it at least once."""
        size = self.calls // ROUNDS
        for first in range(0, size * ROUNDS, size):
            faults = ["die", "hang", "flood", "change"] * max(1, size // 500)
            faults += ["big"] * (size // 2_500 or first == 0)
            at = dict(zip(self.random.sample(range(first, first + size), len(faults)), faults, strict=True))
            yield ((number, self._plan(number, at.get(number))) for number in range(first, first + size))

    def _plan(self, number, fault):
        if fault == "hang":
            return Planned(fault, "mcp__stuck__hang", {}, "error")
        if fault:
            passing = [f"passing_{self.random.randrange(200)}" for _ in range(5)]
            arguments = {"change": {"tools": [*_WILD, *set(passing)]}, "flood": {"count": 2_000}}.get(fault, {})
            return Planned(fault, f"mcp__wild__{fault}", arguments, "error" if fault == "die" else "any")
        server = self.random.choice([*_CALM, "wild"])
        kind, tool, more = self.random.choices(
            [
                ("allowed", "work", {}),
                ("denied by name", "purge", {}),
                ("denied by argument", "work", {"to": "forbidden"}),
                ("unapproved", "deploy", {}),
                ("invalid", "count", {}),
                ("unknown", "nothing", {}),
            ],
            weights=[80, 5, 5, 4, 3, 3],
        )[0]
        expect = "error" if kind != "allowed" else "echo" if server in _CALM else "either"
        return Planned(kind, f"mcp__{server}__{tool}", {"n": number, **more}, expect)

    def answered(self, number, planned, is_error, text):
        self._results[number] += 1
        self.kinds[planned.kind] += 1
        assert len(text) < 60_000, planned
        if planned.expect == "error":
            assert is_error, (planned, text)
        elif planned.expect == "echo" or (planned.expect == "either" and not is_error):
            assert not is_error, (planned, text)
            assert json.loads(text)["arguments"] == planned.arguments, "it got the result of another call"
            self._echoed[number] = True

    async def drive(self, call, process, workers=8):
        """`call` takes a tool and its arguments, and gives whether it failed and its text."""

        async def work(plan):
            for number, planned in plan:
                async with asyncio.timeout(90):
                    self.answered(number, planned, *await call(planned.tool, planned.arguments))

        for plan in self.rounds():
            await asyncio.gather(*(work(plan) for _ in range(workers)))
            self.sample(process)

    def sample(self, process):
        gc.collect()
        self.samples.append((process.memory_info().rss / MEGABYTE, process.num_fds(), len(process.children())))

    async def settle(self, home):
        """Check the accounts once capgraph has ended, and print the figures."""
        made = self.calls // ROUNDS * ROUNDS
        assert self._results[:made] == b"\1" * made, "a call had no result, or two"
        ran = Counter()
        for event in self.log.events("call"):
            assert event["tool"] not in ("purge", "deploy", "count", "nothing"), event
            assert "to" not in event["arguments"], event
            ran[event["arguments"].get("n")] += 1
        del ran[None]
        assert max(ran.values()) == 1, "a call ran twice"
        assert all(number in ran for number in range(made) if self._echoed[number])
        pids = [event["pid"] for event in self.log.events("start", "child")]
        await until(lambda: not any(map(is_alive, pids)))

        # The median of each half, since a sample may catch a restart, or a large result that is not freed yet.
        halves = self.samples[1 : len(self.samples) // 2], self.samples[len(self.samples) // 2 :]
        early, late = ([median_low(column) for column in zip(*half, strict=True)] for half in halves)
        stored = Counter()
        for path in home.glob(".local/state/capgraph/projects/*/**/*"):
            stored[path.relative_to(home).parts[5]] += path.stat().st_size
        print(
            f"\n{made:,} calls in {time.monotonic() - self._started:.0f} s: {dict(self.kinds)}",
            f"server starts: {self.log.starts}",
            f"MiB after each round: {[round(sample[0]) for sample in self.samples]}",
            f"descriptors: {[sample[1] for sample in self.samples]}",
            f"MiB on disk: { ({name: round(size / MEGABYTE, 1) for name, size in stored.items()}) }",
            sep="\n",
        )
        for what, before, after, slack in zip(("MiB", "descriptors", "children"), early, late, (16, 6, 1), strict=True):
            assert after <= before + slack, f"{what} grew: {self.samples}"
        assert stored["results"] + stored["principal-results"] <= 1_100 * MEGABYTE
