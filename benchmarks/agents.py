"""Many agents against the strict mock: 200 at once, then 2,000 in turn while memory and handles are watched.

python -m benchmarks.agents [AT_ONCE [IN_TURN]]
"""

import asyncio
import gc
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from capgraph import Session, events
from tests.support.models import MODELS, MockModel, call
from tests.support.project import Project
from tests.support.runs import delegate
from tests.support.servers import entry

BATCH = 250
OWN_SERVER_EVERY = 10


def serve(pipe, at_once):
    """In a process of its own, so that its memory and its sockets are not counted."""
    all_there = threading.Barrier(at_once, timeout=120)

    def answer(request):
        model.requests.clear()
        if request.prompt == "At once.":
            return "Over." if request.turn else [delegate("Meet.") for _ in range(at_once)]
        if request.prompt == "In turn.":
            kind = "owner" if request.turn % OWN_SERVER_EVERY == 0 else None
            return "Over." if request.turn == BATCH else delegate("Look.", kind)
        if request.prompt == "Meet." and not request.turn:
            all_there.wait()  # passes only if every agent is live at the same time
        return "Seen." if request.turn else call("Read", file_path="a.txt")

    with MockModel(answer) as model:
        pipe.send(model.url())
        pipe.recv()


async def children_of(session, prompt, url):
    """How many children finished their job."""
    async with await session.agent() as agent:
        stream = agent.run(prompt, model=MODELS["anthropic"], base_url=url)
        return sum([isinstance(event, events.AgentFinished) and event.text == "Seen." async for event in stream])


def holdings():
    gc.collect()
    me = psutil.Process()
    return f"{me.memory_info().rss / 2**20:8.1f} {me.num_fds():12} {len(asyncio.all_tasks()):6} {len(me.children(True)):10}"


async def measure(root, url, at_once, in_turn):
    async with Session.from_project(root, trust=True) as session:
        wall, cpu = time.perf_counter(), time.process_time()
        done = await children_of(session, "At once.", url)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        print(f"{done} of {at_once} at once, two turns each: {wall:.1f} s, {cpu / at_once * 1e3:.1f} ms CPU each\n")

    async with Session.from_project(root, trust=True) as session:
        print(f"In turn; every {OWN_SERVER_EVERY}th has an inline server that forks a child.")
        print("  agents  RSS MiB  descriptors  tasks  processes (the mock is one)")
        done = 0
        for _ in range(in_turn // BATCH):
            done += await children_of(session, "In turn.", url)
            print(f"{done:8} {holdings()}", flush=True)


def main(at_once=200, in_turn=2000):
    ours, theirs = multiprocessing.Pipe()
    mock = multiprocessing.Process(target=serve, args=(theirs, at_once), daemon=True)
    mock.start()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(HOME=folder, XDG_STATE_HOME=f"{folder}/state")
        project = Project(Path(folder, "project"))
        project.write("a.txt", "hello")
        project.agent("owner", mcpServers=[{"db": entry(child=True)}])
        asyncio.run(measure(project.root, ours.recv(), at_once, in_turn))
    ours.send("stop")
    mock.join()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
