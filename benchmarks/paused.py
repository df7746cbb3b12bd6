"""10,000 paused conversations: what the process holds for them, and what it costs to resume one."""

import asyncio
import gc
import time
from statistics import median

import psutil

from benchmarks.measure import Row, new_folder
from capgraph import Paused, Session, tool

FEW, MANY = 10, 10_000
WARM_UP = 300
REPLY = {
    "role": "assistant",
    "content": [{"type": "tool_use", "id": "call_1", "name": "refund", "input": {"order": "A7"}}],
    "stop_reason": "tool_use",
}


@tool
async def refund(order: str) -> str:
    return "refunded"


async def pause(session):
    agent = await session.agent(principal="shopper")
    try:
        await agent.execute(REPLY)
    except Paused as paused:
        return paused.approvals[0]
    raise AssertionError("the call did not pause")


async def resuming(session, rounds):
    """The median milliseconds to answer one approval and finish its call. The number that wait stays the same."""
    times = []
    for _ in range(rounds):
        approval = await pause(session)
        started = time.perf_counter()
        await session.approvals.allow(approval.id)
        async with await session.resume(approval.conversation, principal="shopper") as agent:
            assert "refunded" in str(await agent.execute(REPLY))
        times.append((time.perf_counter() - started) * 1e3)
    return median(times)


def held():
    gc.collect()
    me = psutil.Process()
    return me.memory_info().rss / 2**20, len(asyncio.all_tasks()) + me.num_fds()


async def rows():
    async with Session(new_folder(), tools=[refund], builtins=False, on_ask="pause") as session:
        for _ in range(FEW):
            await pause(session)
        few, (memory, handles) = await resuming(session, WARM_UP), held()
        for _ in range(MANY - FEW):
            await pause(session)
        many, (memory_then, handles_then) = await resuming(session, WARM_UP), held()
        assert len(await session.approvals.pending()) == MANY
    among, against = f"{MANY:,} paused conversations", f"with {FEW}"
    yield Row(f"Memory with {among}", "MiB", memory_then, against, memory, at_most=1.1)
    yield Row(f"Tasks and descriptors with {among}", "", handles_then, against, handles, at_most=1)
    yield Row(f"Resuming one of {among}", "ms", many, against, few, at_most=1.25)
