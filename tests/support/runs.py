"""An agent of a project, run through the public API against the strict mock."""

import re
from contextlib import asynccontextmanager

from capgraph import Session
from tests.support.models import MODELS, PROVIDERS, MockModel, call


class Run:
    def __init__(self, session, agent, model, format):
        self.session, self.agent, self.model, self.format = session, agent, model, format
        self.events = []

    def stream(self, prompt="Start.", **options):
        where = {
            "model": MODELS[self.format],
            "provider": PROVIDERS[self.format],
            "base_url": self.model.url(self.format),
        }
        return self.agent.run(prompt, **where | options)

    async def __call__(self, prompt="Start.", **options):
        """Gives the last event."""
        async for event in self.stream(prompt, **options):
            self.events.append(event)
        return self.events[-1]

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def requests(self, prompt="Start."):
        """Those of the agent whose newest prompt holds this text."""
        return [request for request in self.model.requests if prompt in request.prompt]

    def results(self, prompt="Start."):
        return self.requests(prompt)[-1].all_results


@asynccontextmanager
async def running(project, script, *, format="anthropic", agent=None, mode=None, trust=True, window=None, **options):
    with MockModel(script, context_window=window) as model:
        async with Session.from_project(project, trust=trust, **options) as session:
            yield Run(session, await session.agent(agent, mode=mode), model, format)


def delegate(prompt, agent_type=None, **more):
    return call(
        "Agent", description="a job", prompt=prompt, **({"subagent_type": agent_type} if agent_type else {}), **more
    )


def then_idle(*replies):
    """A script that ends each later turn at once, however many notices come."""
    waiting = list(replies)
    return lambda request: waiting.pop(0) if waiting else "Nothing more."


def task_id(result):
    return re.search(r"\b[\w-]+-[0-9a-f]{8}\b", result.text)[0]
