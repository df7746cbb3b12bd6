"""Many calls while servers and the model misbehave. CHAOS_CALLS scales a run, and `-s` prints its figures."""

import asyncio
import gc
import itertools
import json
import os
from collections import Counter
from contextlib import contextmanager

import psutil
import pytest

from capgraph import Session
from capgraph.core.events import CallFinished, Retrying
from tests.endurance.chaos import Chaos
from tests.support.gateway import LEGACY, Posting, over_http, over_stdio, text_of
from tests.support.models import FORMATS, Cut, Fault, MockModel, call
from tests.support.runs import Run
from tests.support.servers import entry

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600 if "CHAOS_CALLS" in os.environ else 120)]


@contextmanager
def nothing_left():
    me = psutil.Process()
    gc.collect()
    children, descriptors = set(me.children()), me.num_fds()
    yield me
    gc.collect()
    assert set(me.children()) <= children
    assert me.num_fds() <= descriptors


async def test_through_the_library(project, home):
    chaos, finished = Chaos(project), Counter()

    async def make(tool, arguments):
        result = await agent.call(tool, arguments)
        return result.is_error, result.text

    with nothing_left() as me:
        async with Session.from_project(project, trust=True) as session:
            session.listen(lambda event: finished.update([type(event)]))
            agent = await session.agent()
            await chaos.drive(make, me)
    assert finished[CallFinished] == chaos.kinds.total()
    assert asyncio.all_tasks() == {asyncio.current_task()}
    await chaos.settle(home)


async def test_a_server_that_died_is_not_kept_in_memory(project):
    def sessions():
        gc.collect()
        return sum(type(each).__name__ == "ServerSession" for each in gc.get_objects())

    project.write(".mcp.json", {"mcpServers": {"a": entry(["die", "echo"])}})
    project.permissions(allow=["mcp__a"])
    async with Session.from_project(project, trust=True) as session:
        agent, before = await session.agent(), sessions()
        for _ in range(6):
            assert not (await agent.call("mcp__a__echo", {"text": "hi"})).is_error
            assert (await agent.call("mcp__a__die", {})).is_error
        assert sessions() - before <= 2


def served_as(tool):
    return tool.removeprefix("mcp__")


def outcome(reply):
    return (True, str(reply)) if "error" in reply else (reply["result"].get("isError"), text_of(reply["result"]))


async def test_through_the_gateway_on_stdio(project, home):
    project.write("capgraph.toml", '[tool_search]\nmode = "off"')
    chaos, waiting, ids = Chaos(project), {}, itertools.count(100)

    async def read():
        async for line in client.served.process.stdout:
            if "method" not in (message := json.loads(line)):
                waiting.pop(message["id"]).set_result(message)  # fails on a second reply

    async def make(tool, arguments):
        client.send(id=(id := next(ids)), method="tools/call", params={"name": served_as(tool), "arguments": arguments})
        waiting[id] = reply = asyncio.Future()
        return outcome(await reply)

    async with over_stdio(project) as client, asyncio.TaskGroup() as group:
        await client.tools()
        group.create_task(read())
        await chaos.drive(make, psutil.Process(client.served.process.pid))
        client.served.process.stdin.close()
    await chaos.settle(home)


async def test_through_the_gateway_on_http(project, home):
    """One client keeps a session, and the other is of the generation that has none."""
    project.write("capgraph.toml", '[tool_search]\nmode = "off"')
    chaos = Chaos(project)

    async def make(tool, arguments):
        client = next(clients)
        client.heard.clear()
        return outcome(await client.request("tools/call", name=served_as(tool), arguments=arguments))

    async with over_http(project) as served, Posting(served.url) as one, Posting(served.url, version=LEGACY) as other:
        clients = itertools.cycle([one, other])
        await one.tools()
        await chaos.drive(make, psutil.Process(served.process.pid))
    await chaos.settle(home)


class Script:
    """A model that makes the planned calls, 25 to a turn and 4 turns to a conversation, on a failing API."""

    FAULTS = (Fault(429), Fault(529), Cut([call("mcp__legacy__purge")] * 2), Cut(error="overloaded_error"))

    def __init__(self, chaos, plan):
        self.chaos, self.plan, self.faults = chaos, plan, 0
        self._asked, self._turns, self._in_a_row = [], 0, 0
        self.exhausted = False

    def __call__(self, request):
        if self._in_a_row < 3 and self.chaos.random.random() < 0.3:
            self._in_a_row, self.faults = self._in_a_row + 1, self.faults + 1
            return self.chaos.random.choice(self.FAULTS)
        self._in_a_row = 0
        for (number, planned), result in zip(self._asked, request.results if self._asked else (), strict=True):
            self.chaos.answered(number, planned, result.is_error, result.text)
        self._turns = (self._turns + 1) % 5
        self._asked = list(itertools.islice(self.plan, 25 if self._turns else 0))
        self.exhausted = bool(self._turns) and not self._asked
        return [call(planned.tool, planned.arguments) for _, planned in self._asked] or "Done."


async def test_through_the_loop_while_the_model_api_fails(project, home, monkeypatch):
    monkeypatch.setattr("capgraph.providers.client.FIRST_DELAY", 0.001)
    project.write("capgraph.toml", '[tool_search]\nmode = "off"')
    chaos, formats, faults, retries = Chaos(project), itertools.cycle(FORMATS), 0, 0
    with nothing_left() as me, MockModel() as model:
        async with Session.from_project(project, trust=True) as session:
            for plan in chaos.rounds():
                model.script = script = Script(chaos, plan)
                while not script.exhausted:
                    async with await session.agent() as agent:
                        run = Run(session, agent, model, next(formats))
                        assert (await run()).outcome == "done", model.problems
                    retries += len(run.of(Retrying))
                    model.forget()
                faults += script.faults
                chaos.sample(me)
    print(f"\nfaults of the model API: {faults}")
    assert retries == faults > 0
    await chaos.settle(home)
