import inspect
import json
from contextlib import asynccontextmanager
from itertools import count

import pytest

from capgraph import Session, tool
from capgraph.events import CallFinished


class Bench:
    """A project whose agent gets its calls as a model's reply. Set the fields, then `run` or `call`."""

    def __init__(self, project, home):
        self.project, self.root, self._home = project, project.root, home
        self.policy = self.approver = self.mode = None
        self.tools, self.servers, self.events = {}, [], []
        self._ids = count()

    def add(self, name, work=lambda arguments: "ok", *, schema=None, read_only=True, concurrent=True, defer=False):
        """Add a tool, and give the list of the inputs that it runs with."""
        received = []

        async def function(**arguments):
            received.append(arguments)
            result = work(arguments)
            return await result if inspect.isawaitable(result) else result

        schema = schema or {"type": "object"}
        self.tools[name] = tool(
            function, name=name, schema=schema, read_only=read_only, concurrent=concurrent, defer=defer
        )
        return received

    def hooks(self, *hooks):
        events = {}
        for event, group in hooks:
            events.setdefault(event, []).append(group)
        self.project.write(".claude/settings.json", {"hooks": events})

    @asynccontextmanager
    async def agent(self, name=None, role="main", **options):
        given = {
            "tools": self.tools.values(),
            "servers": self.servers,
            "policy": self.policy,
            "approver": self.approver,
        }
        async with Session.from_project(self.project, trust=True, **given | options) as session:
            session.listen(self.events.append)
            yield await session.agent(name, role=role, mode=self.mode)

    def reply(self, *calls):
        blocks = [
            {"type": "tool_use", "id": f"c{next(self._ids)}", "name": name, "input": given} for name, given in calls
        ]
        return {"role": "assistant", "content": blocks, "stop_reason": "tool_use"}

    async def run(self, *calls, agent=None):
        """The `CallFinished` event of each call, in call order. Without `agent`, in a session of its own."""
        if agent is None:
            async with self.agent() as agent:
                return await self.run(*calls, agent=agent)
        reply = self.reply(*calls)
        await agent.execute(reply)
        finished = {event.call.id: event for event in self.of(CallFinished)}
        return [finished[block["id"]] for block in reply["content"]]

    async def call(self, name, /, **arguments):
        return (await self.run((name, arguments)))[0]

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def stored(self, name):
        return next(self._home.rglob(name))

    def audit(self):
        return [json.loads(line) for line in self.stored("audit.jsonl").read_text().splitlines()]

    def written(self):
        return [path.name for path in self.root.iterdir() if path.name != ".claude"]


@pytest.fixture
def bench(project, home):
    return Bench(project, home)
