"""One run of an agent against the strict mock, and hand-made answers for it to be given."""

import json

from capgraph import Session, events
from tests.support.models import Raw
from tests.support.runs import running


async def talk(project, script, format="anthropic", **options):
    """The finished run. `options` go to `Agent.run`."""
    async with running(project, script, format=format) as run:
        run.end = await run(**options)
    run.replies = [event.reply for event in run.of(events.Replied)]
    run.texts = [event.text for event in run.of(events.TextDelta)]
    run.warnings = " ".join(event.message for event in run.of(events.Warned))
    return run


async def last_event(project, **options):
    async with Session.from_project(project, trust=True) as session:
        return [event async for event in (await session.agent()).run("Go.", **options)][-1]


def stream(*items):
    return Raw("".join(f"data: {json.dumps(item)}\n\n" for item in items).encode())


def delta(finish=None, **fields):
    """An event of Chat Completions."""
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def failure(status, body):
    return Raw(json.dumps(body).encode(), "application/json", status)
