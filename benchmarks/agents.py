"""Many agents against the tests' strict mock: 200 at once, then 2,000 in turn while memory and handles are watched."""

import gc
import multiprocessing
import threading
import time
from contextlib import contextmanager

import psutil

from benchmarks.drivers import job
from benchmarks.measure import Row, new_folder
from capgraph import Session, events, tool
from capgraph.providers.catalog import look_up
from tests.support.models import MODELS, MockModel, call
from tests.support.project import Project
from tests.support.runs import delegate
from tests.support.servers import entry

AT_ONCE = 200
BATCH, BATCHES = 250, 8
OWN_SERVER_EVERY = 10


def serve(pipe):
    """In a process of its own, so that its memory and its sockets are not counted."""
    all_there = threading.Barrier(AT_ONCE, timeout=120)

    def answer(request):
        model.requests.clear()
        if request.prompt == "At once.":
            return "Over." if request.turn else [delegate("Meet.") for _ in range(AT_ONCE)]
        if request.prompt == "In turn.":
            kind = "owner" if request.turn % OWN_SERVER_EVERY == 0 else None
            return "Over." if request.turn == BATCH else delegate("Look.", kind)
        if request.prompt == "Meet." and not request.turn:
            all_there.wait()  # passes only if every agent is live at the same time
        return "Seen." if request.turn else call("Read", file_path="a.txt")

    with MockModel(answer) as model:
        look_up(MODELS["anthropic"], model.url())  # only a day's first run loads the table of models, of 13 MiB
        pipe.send(model.url())
        pipe.recv()


@contextmanager
def mock_model():
    ours, theirs = multiprocessing.Pipe()
    mock = multiprocessing.Process(target=serve, args=(theirs,), daemon=True)
    mock.start()
    try:
        yield ours.recv()
    finally:
        ours.send("stop")
        mock.join()


async def run_children(session, prompt, url, count):
    async with await session.agent() as agent:
        stream = agent.run(prompt, model=MODELS["anthropic"], base_url=url)
        done = sum([isinstance(event, events.AgentFinished) and event.text == "Seen." async for event in stream])
    assert done == count, f"{done} of {count} agents finished their job"


async def at_once(root, url, tool_count):
    """The milliseconds of CPU for each agent, once the session is in use."""
    tools = [
        tool(job.work, name=name, description=description, schema=schema, defer=True)
        for name, description, schema in map(job.definition, range(tool_count))
    ]
    async with Session.from_project(root, trust=True, tools=tools) as session:
        await (await session.agent()).call("ToolSearch", "invoice")  # waits for the index
        started = time.process_time()
        await run_children(session, "At once.", url, AT_ONCE)
        return (time.process_time() - started) / AT_ONCE * 1e3


async def in_turn(root, url):
    """What the process holds after each batch."""
    async with Session.from_project(root, trust=True) as session:
        for _ in range(BATCHES):
            await run_children(session, "In turn.", url, BATCH)
            gc.collect()
            me = psutil.Process()
            yield me.memory_info().rss / 2**20, me.num_fds() + len(me.children(recursive=True))


async def rows():
    project = Project(new_folder())
    project.write("a.txt", "hello")
    project.agent("owner", mcpServers=[{"db": entry(child=True)}])
    with mock_model() as url:
        first, *_, last = [held async for held in in_turn(project.root, url)]
        after, against = f"after {BATCH * BATCHES:,} agents in turn", f"after {BATCH}"
        yield Row(f"Memory {after}", "MiB", last[0], against, first[0], at_most=1.1)
        yield Row(f"Descriptors and processes {after}", "", last[1], against, first[1], at_most=1)
        few, many = [await at_once(project.root, url, count) for count in (10, 10_000)]
        yield Row(f"CPU an agent, {AT_ONCE} at once, 10,000 tools", "ms", many, "10 tools", few, at_most=2)
